"""The state of one Python object, in a form that can be compared with its state later."""

import array
import contextlib
import functools
import io
import random
from collections.abc import Iterator
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, MethodWrapperType
from typing import Any, NamedTuple

import jax
import numpy as np

from anfgrad.ir.source import library_of, users_classes
from anfgrad.tracer import objects
from anfgrad.tracer.nnx.flax_compat import linen_state
from anfgrad.tracer.objects import ATTRIBUTE, Part, attributes, unnamed
from anfgrad.tracer.python_compat import position_of

SCALARS = frozenset([int, float, complex, bool, str, bytes, type(None)])
# Libraries whose objects hold caches and handles, rather than the program's data.
OPAQUE_LIBRARIES = frozenset(["anfgrad", "jax", "jaxlib", "_pytest", "absl", "tqdm"])
_OPAQUE_MODULES = ("logging", "threading", "weakref", "pathlib", "typing", "concurrent")
_IMMUTABLE = (jax.core.Tracer, jax.Array, np.generic, np.dtype, CodeType)
_MISSING = object()


class Global(NamedTuple):
    """A global variable as an object, as a cell is for a closure's variable."""

    namespace: dict[str, Any]
    name: str


def state_of(value: Any) -> list[Part] | None:
    """The object's parts, with digests of its other state. None if none of it is the program's."""
    if type(value) in (dict, list, tuple):  # Most objects are, so they skip the slow tests below.
        return list(objects.items_of(value))
    if isinstance(value, _IMMUTABLE):
        return None
    if isinstance(value, Global):
        return unnamed(value.namespace.get(value.name, _MISSING))
    if isinstance(value, CellType | BuiltinMethodType | MethodWrapperType):
        return objects.hidden_parts_of(value)
    if isinstance(value, FunctionType):
        return list(objects.parts_of(value))
    if isinstance(value, MethodType | functools.partial):
        return list(objects.wrapped_by(value))
    if isinstance(value, type):
        return [part for base in users_classes(value) for part in _class_attributes(base)] or None

    module = type(value).__module__ or ""
    if library_of(module) in OPAQUE_LIBRARIES or module.startswith(_OPAQUE_MODULES):
        fields = objects.instance_fields(value)
        return unnamed(fields["__wrapped__"]) if "__wrapped__" in fields else None
    if (state := linen_state(value)) is not None:
        return state
    state = list(objects.parts_of(value))
    if isinstance(value, io.IOBase):  # It is an iterator too, but its buffers are not its state.
        state += _read_position(value)
    elif not isinstance(value, dict | list | tuple):
        state += _digests(value) + objects.hidden_parts_of(value)
    if module != "builtins":
        state += [*attributes(objects.slot_fields(value)), *unnamed(type(value))]
    return state


def first_change(before: list[Part] | None, after: list[Part] | None) -> str | None:
    """The first part that differs, as in ".count" or "[0]". "" stands for the whole object."""
    before, after = before or [], after or []
    if len(before) != len(after):
        known = {key for step, key, _ in before if step == ATTRIBUTE}
        added = (f".{key}" for step, key, _ in after if step == ATTRIBUTE and key not in known)
        return next(added, "")
    for (step, key, old), (_, new_key, new) in zip(before, after):
        if not _same(key, new_key):
            return ""
        if not _same(old, new):
            return step.format(key)
    return None


def _same(old: object, new: object) -> bool:
    return old is new or (type(old) in SCALARS and type(old) is type(new) and old == new)


def _class_attributes(kind: type) -> Iterator[Part]:
    # Python itself adds entries such as __annotations__ and __slotnames__ on first use.
    return attributes({n: m for n, m in vars(kind).items() if n[:2] != "__" or callable(m)})


def _read_position(file: io.IOBase) -> list[Part]:
    with contextlib.suppress(OSError, ValueError):
        return unnamed(file.tell()) if file.readable() else []
    return []


def _digests(value: Any) -> list[Part]:
    """State that is bytes or a position, and so is no object of its own."""
    if isinstance(value, np.ndarray):
        data = value.tobytes() if value.flags.writeable else b""  # It may be a vast mapped file.
        return unnamed(hash((value.shape, data)))
    if isinstance(value, bytearray | array.array | memoryview):
        return unnamed(hash(bytes(value)))
    if objects.is_builtin_iterator(value):
        return unnamed(position_of(value))
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return unnamed(hash(value.getstate()))
    if isinstance(value, np.random.Generator):
        return unnamed(value.bit_generator)
    if isinstance(value, np.random.RandomState | np.random.BitGenerator):
        state = value.state if hasattr(value, "state") else value.get_state(legacy=False)
        return unnamed(*(np.asarray(part).tobytes() for part in jax.tree.leaves(state)))
    return []
