"""Checks that what a trace read from outside its arguments still holds."""

import operator
from collections.abc import Callable, Hashable, Mapping
from types import CodeType
from typing import Any, NamedTuple

import jax
import numpy as np

from anfgrad.tracer.control_flow.recompile import is_conversion_of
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
    is_copy: bool = False  # `get` makes a new object each time, such as the keys of a dict.

    def now(self) -> Any:
        try:
            return self.get()
        except (IndexError, ValueError):  # A list has shrunk, or a closure's variable is unbound.
            return MISSING

    def holds(self) -> bool:
        now = self.now()
        if self.is_copy:
            try:
                return bool(now == self.value)
            except ValueError:  # An array within it has been replaced.
                return False
        if type(now) is CodeType and is_conversion_of(now, self.value):
            return True  # The function is being traced, and gets its own code back afterwards.
        return _same(now, self.value)


class Flattened:
    """A pytree's structure and leaves at one moment."""

    def __init__(self, tree: Any) -> None:
        self.structure: object
        self.leaves, self.structure = jax.tree.flatten(tree)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Flattened)
            and self.structure == other.structure
            and all(map(_same, self.leaves, other.leaves))
        )

    def __repr__(self) -> str:
        return f"a pytree of {len(self.leaves)} leaves"


def _same(a: Any, b: Any) -> bool:
    return a is b or (is_plain(a) and is_plain(b) and exact_key(a) == exact_key(b))


def is_plain(value: Any) -> bool:
    """Whether the value is immutable, so that a guard compares it by equality."""
    if isinstance(value, tuple):
        return all(map(is_plain, value))
    return isinstance(value, _PLAIN) or value is MISSING


class Guard:
    def __init__(self, locations: Mapping[Hashable, Location]) -> None:
        self.locations = locations
        stored = [location for location in locations.values() if not location.is_copy]
        self._getters = [location.get for location in stored]
        self._values = [location.value for location in stored]
        copied = [location for location in locations.values() if location.is_copy]
        self._copiers = [location.get for location in copied]
        self._copies = [location.value for location in copied]

    def holds(self) -> bool:
        try:
            if all(map(operator.is_, map(operator.call, self._getters), self._values)) and (
                not self._copies or list(map(operator.call, self._copiers)) == self._copies
            ):
                return True
        except (IndexError, ValueError):
            pass
        return not self.broken()

    def broken(self) -> list[Location]:
        return [location for location in self.locations.values() if not location.holds()]
