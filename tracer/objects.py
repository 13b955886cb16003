"""The parts of a Python object: the other objects that it holds directly.

A walk over the user's objects takes its steps from here, and decides only where to stop.
`control_flow.reach` and `control_flow.loops` look for functions, `guards.reads` for what came from
outside a trace, and `control_flow.mutation` for changes. NNX objects are instead taken apart as
pytrees, since they have to be put together again.
"""

import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping, MappingView
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
)
from typing import Any

import jax
import numpy as np

from anfgrad.ir.source import library_of
from anfgrad.tracer.python_compat import MEMOISED, referents

# How a part is reached from its owner, as a format for its key.
ITEM, ATTRIBUTE, UNNAMED = "[{!r}]", ".{}", ""

Part = tuple[str, Any, Any]  # One of those formats, the key, and the value.

_WRAPPERS: dict[type, tuple[str, ...]] = {
    FunctionType: ("__defaults__", "__kwdefaults__"),
    MethodType: ("__self__", "__func__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.partial: ("func", "args", "keywords"),
}
_WRAPPER_TYPES = tuple(_WRAPPERS)
_UNSET = object()
_IMMUTABLE = (int, float, complex, str, bytes, range, enum.Enum, type(None))


def parts_of(value: object) -> Iterator[Part]:
    """Its items, what it wraps, and its attributes."""
    return itertools.chain(items_of(value), wrapped_by(value), attributes(instance_fields(value)))


def items_of(value: object) -> Iterable[Part]:
    """Those of a dict, a list or a tuple, read without running any code of a subclass."""
    if isinstance(value, dict):
        kind: Any = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
        return zip(itertools.repeat(ITEM), kind.keys(value), kind.values(value))
    if isinstance(value, list):
        return _numbered(list.__iter__(value))
    return _numbered(tuple.__iter__(value)) if isinstance(value, tuple) else ()


def wrapped_by(value: object) -> Iterable[Part]:
    """The function and the arguments that a method, a partial or their like adds to a call."""
    if not isinstance(value, _WRAPPER_TYPES):
        return ()
    keys = next(keys for kind, keys in _WRAPPERS.items() if isinstance(value, kind))
    return [(UNNAMED, key, getattr(value, key)) for key in keys]


def hidden_parts_of(value: object) -> list[Part]:
    """What an object that is written in C holds, beyond `parts_of`."""
    if isinstance(value, collections.deque):
        return list(_numbered(value))
    if isinstance(value, set | frozenset):
        return unnamed(*value)
    if isinstance(value, np.ndarray):
        return unnamed(*value.flat) if value.dtype == object else []
    if isinstance(value, BuiltinMethodType | MethodWrapperType):
        return unnamed(value.__self__)
    if isinstance(value, threading.local):
        return list(attributes(vars(value)))
    if isinstance(value, contextvars.ContextVar):
        return unnamed(value.get(_UNSET))
    is_opaque = isinstance(value, (CellType, property, MappingProxyType, MappingView, MEMOISED))
    return unnamed(*referents(value)) if is_opaque or is_builtin_iterator(value) else []


def is_builtin_iterator(value: object) -> bool:
    """Whether it is an iterator that keeps its state outside any attribute."""
    return isinstance(value, Iterator) and not instance_fields(value)


def instance_fields(value: object) -> dict[str, Any]:
    """An object's own attributes, read without running any of its code."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def slot_fields(value: object) -> dict[str, Any]:
    """As `instance_fields`, for the attributes that `__slots__` declares."""
    fields = {}
    for base in type(value).__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(member, MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    fields[name] = member.__get__(value)
    return fields


def is_pytree_node(value: object) -> bool:
    return not jax.tree_util.all_leaves([value])


def may_become_unequal(value: object) -> bool:
    """Whether it compares by value, and the user can change that value in place."""
    kind: Any = type(value)
    if kind.__eq__ is object.__eq__ or isinstance(value, _IMMUTABLE):
        return False
    if isinstance(value, tuple | frozenset):
        return any(map(may_become_unequal, value))
    if dataclasses.is_dataclass(value) and kind.__dataclass_params__.frozen:
        compared = (field.name for field in dataclasses.fields(value) if field.compare)
        return any(may_become_unequal(getattr(value, name, None)) for name in compared)
    return library_of(kind.__module__) in (None, "python")


def closure_cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ()))


def cell_value(cell: CellType, if_unbound: object) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return if_unbound


def attributes(fields: Mapping[str, Any]) -> Iterator[Part]:
    return zip(itertools.repeat(ATTRIBUTE), fields.keys(), fields.values())


def unnamed(*values: object) -> list[Part]:
    return [(UNNAMED, None, value) for value in values]


def _numbered(values: Iterable[object]) -> Iterator[Part]:
    return zip(itertools.repeat(ITEM), itertools.count(), values)
