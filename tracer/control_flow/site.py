"""What converted code tells the runtime about each of its conditions."""

from typing import NamedTuple


class Site(NamedTuple):
    """One place in the user's code that may be staged."""

    where: str
    assigned: tuple[str, ...] = ()  # The function's variables that it may bind.
    outlive_return: tuple[str, ...] = ()  # Those of them that can be read after a return.
