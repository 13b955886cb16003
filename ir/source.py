"""Where in the user's code a node came from."""

import enum
import functools
import inspect
import os
import sys
import sysconfig
from traceback import walk_stack
from types import FrameType, FunctionType
from typing import NamedTuple, TypeAlias

from jax.extend import source_info_util

from anfgrad.ir import jax_compat


class Phase(enum.StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"
    RECOMPUTED = "recomputed"


# Array code that is traced again keeps its phase by running under one of these scopes, which
# profiles show too.
_SCOPES = {f"anfgrad_{phase}": phase for phase in (Phase.BACKWARD, Phase.RECOMPUTED)}
_JAX_PASSES = {None: None, False: Phase.FORWARD, True: Phase.BACKWARD}


class SourceInfo(NamedTuple):
    traceback: jax_compat.Traceback | None = None
    name_stack: source_info_util.NameStack = source_info_util.NameStack()
    phase: Phase = Phase.FORWARD
    jax_pass: Phase | None = None  # FORWARD or BACKWARD, within one of JAX's own derivatives.
    expectation: object = None  # The planner's, of the memory that the node's segment takes.

    @classmethod
    def of(
        cls, traceback: jax_compat.Traceback | None, stack: source_info_util.NameStack
    ) -> "SourceInfo":
        if not len(stack):
            return cls(traceback)
        scopes, names = jax_compat.take_scopes(stack, _SCOPES)
        phase = Phase.RECOMPUTED if jax_compat.is_rematerialised(names) else Phase.FORWARD
        jax_pass = _JAX_PASSES[jax_compat.is_transposed(names)]
        return cls(traceback, names, _SCOPES[scopes[-1]] if scopes else phase, jax_pass)

    @property
    def jax_name_stack(self) -> source_info_util.NameStack:
        is_forward = self.phase is Phase.FORWARD
        return self.name_stack if is_forward else self.name_stack.extend(f"anfgrad_{self.phase}")


Source: TypeAlias = SourceInfo | None

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_FOLDER = sysconfig.get_path("stdlib")
# These are written for tracing already, so they are not converted, and no error names their lines.
# fmt: off
LIBRARIES = {
    "anfgrad", "chex", "diffrax", "einops", "equinox", "flax", "jax", "jaxlib", "jaxtyping",
    "keras", "lineax", "ml_dtypes", "numpy", "optax", "optimistix", "orbax", "scipy",
    # These never compute with tracers.
    "IPython", "_pytest", "absl", "beartype", "matplotlib", "pandas", "pytest", "torch", "tqdm",
    "treescope", "typeguard", "typing_extensions",
}
# fmt: on

source_info_util.register_exclusion(_OUR_FOLDER)


@functools.cache
def library_of(module: str | None) -> str | None:
    """The library that a module belongs to: "python" for the standard one, None for the user's.

    This is the one definition of the user's code. Functions, frames, classes and files are each
    judged by their module.
    """
    package = (module or "").partition(".")[0]
    if package in LIBRARIES:
        return package
    if package in sys.stdlib_module_names:
        # A user's code.py or statistics.py may shadow the standard one.
        file = getattr(sys.modules.get(package), "__file__", None)
        if file is None or file.startswith(_STANDARD_FOLDER):
            return "python"
    return None


def add_library(package: str) -> None:
    LIBRARIES.add(package)
    library_of.cache_clear()
    is_users_file.cache_clear()


def is_users_function(function: FunctionType) -> bool:
    # __module__ is no guide, because functools.wraps copies it.
    return library_of(function.__globals__.get("__name__")) is None


def is_users_frame(frame: FrameType) -> bool:
    return library_of(frame.f_globals.get("__name__")) is None


def users_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if library_of(base.__module__) is None]


@functools.lru_cache(maxsize=4096)
def is_users_file(path: str) -> bool:
    """Whether a message may name a line of this file. Generated code has no line to look up."""
    return not path.startswith("<string>") and library_of(_package_of(path)) is None


def _package_of(path: str) -> str | None:
    """The package that a file is part of. JAX's tracebacks give files, and no modules."""
    if path.startswith(_OUR_FOLDER):
        return "anfgrad"
    folders = path.split(os.sep)
    for installed in ("site-packages", "dist-packages"):
        if installed in folders:
            return folders[folders.index(installed) + 1].removesuffix(".py")
    if path.startswith((_STANDARD_FOLDER, "<frozen")):
        return "builtins"  # Any module of the standard library will do.
    for name in tuple(LIBRARIES):  # An editable install may be anywhere.
        module = sys.modules.get(name)
        roots, file = getattr(module, "__path__", ()), getattr(module, "__file__", None)
        if path == file or any(path.startswith(root + os.sep) for root in roots):
            return name
    return None


def where(source: Source) -> str | None:
    """The user's `file:line` that is nearest to the traced operation."""
    if source is None or source.traceback is None:
        return None
    frames = jax_compat.frames(source.traceback, is_users_file)
    return next((f"{code.co_filename}:{line}" for code, line in frames), None)


def here() -> str | None:
    """The user's line that is running now."""
    frames = ((f.f_code.co_filename, line) for f, line in walk_stack(inspect.currentframe()))
    return next((f"{path}:{line}" for path, line in frames if is_users_file(path)), None)


def brief(source: Source) -> str:
    return os.path.basename(where(source) or "")
