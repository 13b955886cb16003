"""Notice when code under a traced condition changes a Python object.

Tracing runs each branch once and each loop body about once, whatever happens at run time, so such a
change would give a wrong number. A `Watch` records every object that the code can get hold of, and
compares afterwards. It needs no help from the code that makes the change.
"""

import array
import collections
import contextlib
import contextvars
import functools
import gc
import io
import operator
import random
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, MappingView
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, NamedTuple

import jax
import numpy as np

from anfgrad.tracer.control_flow.libraries import is_users_function, library_of, users_classes
from anfgrad.tracer.control_flow.reach import instance_fields
from anfgrad.tracer.control_flow.source import nested_code

_SCALARS = frozenset([int, float, complex, bool, str, bytes, type(None)])
_MISSING = object()
_MEMOISED = type(functools.cache(len))
# Libraries whose objects hold caches and handles, rather than the program's data.
_OPAQUE = frozenset(["anfgrad", "jax", "jaxlib", "_pytest", "absl", "tqdm"])
_OPAQUE_MODULES = ("logging", "threading", "weakref", "pathlib", "typing", "concurrent")

Parts = list[tuple[str, Any, Any]]  # For each: a format for its place, its key, and the part.


class _Global(NamedTuple):
    namespace: dict[str, Any]
    name: str


class Watch:
    def __init__(self, blocks: Iterable[Any], carried: Iterable[CellType] = ()) -> None:
        """Watch all that `blocks` can reach, except for the binding of the `carried` variables."""
        self._carried = {id(cell) for cell in carried}
        self._places: dict[int, tuple[Any, Any]] = {}  # By id: the object, and the way to it.
        self._states: list[tuple[Any, Parts]] = []
        self._names: set[str] = set()
        self._modules: list[ModuleType] = []
        self._globals: dict[tuple[int, str], _Global] = {}
        self._pending: collections.deque[tuple[Any, Any]] = collections.deque()
        self._pending.extend((block, None) for block in blocks)
        while self._pending:
            while self._pending:
                self._visit(*self._pending.popleft())
            for module in self._modules:
                self._watch_globals(vars(module), self._names & vars(module).keys())
        if "random" in self._names:
            self._visit(random.random.__self__, (None, "{}", "random"))  # type: ignore[attr-defined]
            self._visit(np.random.random.__self__, (None, "{}", "np.random"))  # type: ignore[attr-defined]

    def __contains__(self, value: object) -> bool:
        return id(value) in self._places

    def name_of(self, value: object) -> str:
        return _spell(self._places[id(value)][1])

    def changed(self) -> str | None:
        """The name of an object that has changed, if one has."""
        for value, before in self._states:
            change = first_change(before, parts_of(value))
            if change is not None:
                return self.name_of(value) + change
        return None

    def _visit(self, value: Any, place: Any) -> None:
        if id(value) in self._places:
            return
        self._places[id(value)] = value, place
        if isinstance(value, ModuleType):
            if library_of(value.__name__) is None:
                self._modules.append(value)
            return
        if isinstance(value, FunctionType):
            self._visit_function(value)
        parts = parts_of(value)
        if parts is None:
            return
        # A memo may grow, though what it has handed out must not change.
        if isinstance(value, _MEMOISED):
            memos = (part for _, _, part in parts if type(part) is dict)
            self._carried.update(map(id, memos))
        elif id(value) not in self._carried:
            self._states.append((value, parts))
        self._pending.extend(
            (part, (place, form, key)) for form, key, part in parts if type(part) not in _SCALARS
        )

    def _visit_function(self, function: FunctionType) -> None:
        if library_of(function.__globals__.get("__name__")) in _OPAQUE:
            return
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self._pending.append((cell, (None, "{}", name)))
        if is_users_function(function):
            names = _names_in(function.__code__)
            if "globals" in names:
                names |= function.__globals__.keys() - {"__builtins__"}
            self._names |= names
            self._watch_globals(function.__globals__, names)
            imported = (sys.modules[name] for name in names if name in sys.modules)
            self._pending.extend((module, None) for module in imported)

    def _watch_globals(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        for name in sorted(names):
            if (id(namespace), name) not in self._globals:
                variable = self._globals[id(namespace), name] = _Global(namespace, name)
                self._pending.append((variable, (None, "{}", name)))


def first_change(before: Parts | None, after: Parts | None) -> str | None:
    """The place, within one object, of a part that differs. "" stands for the whole object."""
    before, after = before or [], after or []
    if len(before) != len(after):
        known = {(form, key) for form, key, _ in before}
        added = (f".{key}" for form, key, _ in after if form == ".{}" and (form, key) not in known)
        return next(added, "")
    for (form, key, old), (_, new_key, new) in zip(before, after):
        if not _same(key, new_key):
            return ""
        if not _same(old, new):
            return form.format(key)
    return None


def _same(old: Any, new: Any) -> bool:
    return old is new or (type(old) in _SCALARS and type(old) is type(new) and old == new)


def _spell(place: Any) -> str:
    text = ""
    while place:
        place, form, key = place
        text = form.format(key) + text
    return text


def _names_in(code: CodeType) -> set[str]:
    """The names that the code uses, with its strings, which may be for getattr or globals()."""
    parts = list(nested_code(code))
    strings = {text for part in parts for text in part.co_consts if type(text) is str}
    return strings.union(*(part.co_names for part in parts))


def _unnamed(*values: Any) -> Parts:
    return [("", None, value) for value in values]


def parts_of(value: Any) -> Parts | None:
    """All that an object holds directly. None if it holds nothing of the program's."""
    if isinstance(value, jax.core.Tracer | jax.Array | np.generic | np.dtype | CodeType):
        return None
    if isinstance(value, _Global):
        return _unnamed(value.namespace.get(value.name, _MISSING))
    if isinstance(value, CellType):
        return _unnamed(*gc.get_referents(value))
    if isinstance(value, FunctionType):
        return _unnamed(value.__defaults__, value.__kwdefaults__) + _attributes(vars(value))
    if isinstance(value, MethodType):
        return _unnamed(value.__self__, value.__func__)
    if isinstance(value, BuiltinMethodType | MethodWrapperType):
        return _unnamed(value.__self__)
    if isinstance(value, functools.partial):
        return _unnamed(value.func, value.args, value.keywords)
    if isinstance(value, type):
        return [part for base in users_classes(value) for part in _class_attributes(base)] or None

    module = type(value).__module__ or ""
    if library_of(module) in _OPAQUE or module.startswith(_OPAQUE_MODULES):
        fields = instance_fields(value)
        return _unnamed(fields["__wrapped__"]) if "__wrapped__" in fields else None
    linen_parts = _linen_parts(value)
    if linen_parts is not None:
        return linen_parts
    return _contents(value) + _attributes(instance_fields(value)) + _slots(value)


def _attributes(fields: Mapping[str, Any]) -> Parts:
    return [(".{}", name, part) for name, part in fields.items()]


def _class_attributes(kind: type) -> Parts:
    # Python itself adds entries such as __annotations__ and __slotnames__ on first use.
    return _attributes({n: m for n, m in vars(kind).items() if n[:2] != "__" or callable(m)})


def _slots(value: Any) -> Parts:
    kind = type(value)
    if kind.__module__ == "builtins":
        return []
    slots = {}
    for base in kind.__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(member, MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    slots[name] = member.__get__(value)
    return _attributes(slots) + _unnamed(kind)


def _contents(value: Any) -> Parts:
    """The state that an object keeps outside its attributes."""
    if isinstance(value, dict):
        items = value.items() if isinstance(value, collections.OrderedDict) else dict.items(value)
        return [("[{!r}]", key, part) for key, part in items]
    if isinstance(value, list | tuple | collections.deque):
        return [("[{}]", index, part) for index, part in enumerate(value)]
    if isinstance(value, set | frozenset):
        return _unnamed(*value)
    if isinstance(value, np.ndarray):
        objects = value.flat if value.dtype == object else ()
        data = value.tobytes() if value.flags.writeable else b""  # It may be a vast mapped file.
        return _unnamed(hash((value.shape, data)), *objects)
    if isinstance(value, bytearray | array.array | memoryview):
        return _unnamed(hash(bytes(value)))
    if isinstance(value, threading.local):
        return _attributes(vars(value))
    if isinstance(value, contextvars.ContextVar):
        return _unnamed(value.get(_MISSING))
    if isinstance(
        value, (property, staticmethod, classmethod, MappingProxyType, MappingView, _MEMOISED)
    ):
        return _unnamed(*gc.get_referents(value))
    if isinstance(value, io.IOBase):
        with contextlib.suppress(OSError, ValueError):
            return _unnamed(value.tell()) if value.readable() else []
        return []
    if isinstance(value, Iterator) and not instance_fields(value):
        return _unnamed(_position(value), *gc.get_referents(value))
    return _random_state(value)


def _position(iterator: Iterator) -> str:
    if isinstance(iterator, GeneratorType):
        return str(iterator.gi_frame and iterator.gi_frame.f_lasti)
    if type(iterator).__module__ != "itertools":
        return str(operator.length_hint(iterator))
    with warnings.catch_warnings(), contextlib.suppress(TypeError):
        warnings.simplefilter("ignore", DeprecationWarning)
        state = jax.tree.leaves(iterator.__reduce__()[1:], is_leaf=lambda x: isinstance(x, list))
        return str([part for part in state if isinstance(part, int | float)])
    return repr(iterator)


def _random_state(value: Any) -> Parts:
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return _unnamed(hash(value.getstate()))
    if isinstance(value, np.random.Generator):
        return _unnamed(value.bit_generator)
    if isinstance(value, np.random.RandomState | np.random.BitGenerator):
        state = value.state if hasattr(value, "state") else value.get_state(legacy=False)
        return _unnamed(*(np.asarray(part).tobytes() for part in jax.tree.leaves(state)))
    return []


def _linen_parts(value: Any) -> Parts | None:
    """Any call of a linen module changes its bookkeeping. Only fields, variables and keys count."""
    linen = sys.modules.get("flax.linen")
    if linen and isinstance(value, linen.Module):
        fields = instance_fields(value)
        own = {name: fields.get(name) for name in value.__dataclass_fields__ if name != "parent"}
        return _attributes(own) + _unnamed(type(value)) + (_linen_parts(value.scope) or [])
    if linen and isinstance(value, sys.modules["flax.core"].Scope):
        variables = jax.tree.leaves_with_path(value.root.variables())
        keys_drawn = _total(value.root.rng_counters)
        parts: Parts = [(".variables{}", jax.tree_util.keystr(p), leaf) for p, leaf in variables]
        return [*parts, (".{}", "rng_counters", keys_drawn)]
    return None


def _total(counters: Any) -> int:
    return sum(map(_total, counters.values())) if isinstance(counters, dict) else counters
