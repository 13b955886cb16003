"""Checks that what a trace read from outside its arguments still holds."""

import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from anfgrad.tracer.leaves import exactly

_PLAIN = (int, float, complex, str, bytes, type(None), np.generic, frozenset, range)


class _Missing:
    def __repr__(self) -> str:
        return "nothing"


MISSING: Any = _Missing()


class Place(NamedTuple):
    """A variable, an attribute, an item or a length, and the value that was found there."""

    name: str
    get: Callable[[], Any]  # In C where it can be, since every call of the step runs it.
    value: Any

    def now(self) -> Any:
        try:
            return self.get()
        except (IndexError, ValueError):  # A list has shrunk, or a closure's variable is unbound.
            return MISSING

    def holds(self) -> bool:
        now = self.now()
        return now is self.value or (
            is_plain(now) and is_plain(self.value) and exactly(now) == exactly(self.value)
        )


def is_plain(value: Any) -> bool:
    """Whether an equal value would serve as well."""
    if isinstance(value, tuple):
        return all(map(is_plain, value))
    return isinstance(value, _PLAIN) or value is MISSING


class Guard:
    def __init__(self, places: Mapping[Hashable, Place]) -> None:
        self.places = places
        self._getters = [place.get for place in places.values()]
        self._values = [place.value for place in places.values()]

    def holds(self) -> bool:
        try:
            if all(map(operator.is_, map(operator.call, self._getters), self._values)):
                return True
        except (IndexError, ValueError):
            pass
        return not self.broken()

    def broken(self) -> list[Place]:
        return [place for place in self.places.values() if not place.holds()]
