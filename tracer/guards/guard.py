"""Checks that what a trace read from outside its arguments still holds."""

import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from anfgrad.tracer.leaves import exact_key

_PLAIN = (int, float, complex, str, bytes, type(None), np.generic, frozenset, range)


class _Missing:
    def __repr__(self) -> str:
        return "nothing"


MISSING: Any = _Missing()


class Location(NamedTuple):
    """A variable, an attribute, an item or a length, and the value that was found there."""

    name: str
    get: Callable[[], Any]  # Every call of the step runs it, so it is a C function if possible.
    value: Any

    def now(self) -> Any:
        try:
            return self.get()
        except (IndexError, ValueError):  # A list has shrunk, or a closure's variable is unbound.
            return MISSING

    def holds(self) -> bool:
        now = self.now()
        return now is self.value or (
            is_plain(now) and is_plain(self.value) and exact_key(now) == exact_key(self.value)
        )


def is_plain(value: Any) -> bool:
    """Whether the value is immutable, so that a guard compares it by equality."""
    if isinstance(value, tuple):
        return all(map(is_plain, value))
    return isinstance(value, _PLAIN) or value is MISSING


class Guard:
    def __init__(self, locations: Mapping[Hashable, Location]) -> None:
        self.locations = locations
        self._getters = [location.get for location in locations.values()]
        self._values = [location.value for location in locations.values()]

    def holds(self) -> bool:
        try:
            if all(map(operator.is_, map(operator.call, self._getters), self._values)):
                return True
        except (IndexError, ValueError):
            pass
        return not self.broken()

    def broken(self) -> list[Location]:
        return [location for location in self.locations.values() if not location.holds()]
