"""The objects that a trace found outside itself, and the locations in them that it touched."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator
from types import ModuleType
from typing import Any

import jax
import numpy as np

from anfgrad.ir.source import library_of
from anfgrad.tracer.guards.guard import Guard, Location, is_plain
from anfgrad.tracer.objects import ATTRIBUTE, UNNAMED, parts_of
from anfgrad.tracer.parameter import Parameter

MOST_ITEMS = 1000  # Of a container that is used whole. Past this, only its length is checked.
MOST_NESTING = 4
_ARRAYS = (jax.Array, jax.core.Tracer, np.ndarray)


class Record:
    def __init__(self) -> None:
        self._first: dict[Hashable, Location] = {}  # With the values that the trace first found.
        self._read: dict[Hashable, None] = {}  # The keys of those that it read, in order.
        self._outside: dict[int, tuple[Any, str]] = {}  # By id: the object, and its name.
        self._listed: list[Any] | None = None
        # The Parameters that the trace could tell from others of their type, by identity or by an
        # attribute. One that is passed as an argument cannot be swapped for another.
        self.parameters: set[Parameter] = set()

    def __contains__(self, value: object) -> bool:
        return id(value) in self._outside

    def name_of(self, value: object) -> str:
        return self._outside[id(value)][1]

    def objects(self) -> list[Any]:
        return [value for value, _ in self._outside.values()]

    @contextlib.contextmanager
    def listing(self) -> Iterator[list[Any]]:
        """A list that gets each value that is read within the block."""
        self._listed = []
        try:
            yield self._listed
        finally:
            self._listed = None

    def follow(self, value: Any, name: str, nesting: int = 0) -> None:
        """Count `value` as being from outside, with what a library may hand back from within it."""
        if id(value) in self._outside or isinstance(value, _ARRAYS):
            return
        if type(value) in (dict, set, frozenset):
            keys = itertools.islice(value, MOST_ITEMS)
            self.parameters.update(key for key in keys if isinstance(key, Parameter))
        if is_plain(value):
            return
        self._outside[id(value)] = value, name
        if issubclass(type(value), Parameter):
            self.parameters.add(value)
        if isinstance(value, type | ModuleType) or nesting > MOST_NESTING:
            return
        for part_name, part in itertools.islice(_named_parts(value, name), MOST_ITEMS):
            self.follow(part, part_name, nesting + 1)

    def note(self, key: Hashable, name: str, get: Callable[[], Any], read: bool) -> Any:
        """The value that the location had when the trace first touched it."""
        if key not in self._first:
            value = Location(name, get, None).now()
            if isinstance(value, jax.core.Tracer) or _is_library_module(value):
                return None
            self._first[key] = Location(name, get, value)
        if read:
            self._read[key] = None
            if self._listed is not None:
                self._listed.append(self._first[key].value)
        return self._first[key].value

    def note_copy(self, key: Hashable, name: str, get: Callable[[], Any], read: bool) -> None:
        if key not in self._first:
            self._first[key] = Location(name, get, get(), is_copy=True)
        if read:
            self._read[key] = None

    def note_read(self, key: Hashable, location: Location) -> None:
        self._first.setdefault(key, location)
        self._read[key] = None

    def guard(self) -> Guard | None:
        """A check of all that the trace read and did not change. None if there is nothing."""
        locations = {key: self._first[key] for key in self._read if self._first[key].holds()}
        return Guard(locations) if locations else None

    def leaks(self, kind: type = jax.core.Tracer) -> list[str]:
        """The names of the locations outside where the trace has left a value of this kind."""
        return [p.name for p in self._first.values() if isinstance(p.now(), kind)]


def _named_parts(value: object, name: str) -> Iterator[tuple[str, Any]]:
    """The parts of `value`, each with the name that the user would know it by."""
    is_ours = library_of(type(value).__module__) == "anfgrad"
    for step, key, part in parts_of(value):
        if step != UNNAMED:
            if not (is_ours and step == ATTRIBUTE):
                yield name + step.format(key), part
        elif key == "keywords":
            yield from part.items()
        elif key == "__self__":
            yield "self", part
        else:
            yield f"{name}.{key}" if key in ("args", "__defaults__") else name, part


def _is_library_module(value: Any) -> bool:
    return isinstance(value, ModuleType) and library_of(value.__name__) is not None
