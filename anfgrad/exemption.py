"""`never_convert`: a way out of conversion, for a package."""

from anfgrad.ir.errors import refuse
from anfgrad.ir.source import add_library


def never_convert(*packages: str) -> None:
    """Treat these top-level packages as JAX's own libraries are. Call it before any trace.

    Their source is not read and their code is not rewritten. Errors name the line that calls them.
    """
    for package in packages:
        if not (isinstance(package, str) and package.isidentifier()):
            refuse(
                f"{package!r} is not the name of a top-level package.",
                'Give what follows `import`, up to the first dot, as in ag.never_convert("haiku").',
            )
        add_library(package)
