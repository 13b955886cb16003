"""Records what a trace reads from outside its arguments: globals, closures, and their parts.

Converted code reports each read as it happens, so a branch that is not taken adds nothing. Only
objects that were found outside the trace are followed. What the trace itself changes, such as a
counter, is left out: guarding it would trace for ever.
"""

import collections
import contextlib
import dataclasses
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator
from types import (
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import jax
import numpy as np

from anfgrad.ir.source import is_users_function, library_of
from anfgrad.tracer.control_flow import session
from anfgrad.tracer.control_flow.recompile import Converter
from anfgrad.tracer.guards.guard import MISSING, Guard, Location, is_plain
from anfgrad.tracer.nnx.flax_compat import loaded_nnx
from anfgrad.tracer.objects import ATTRIBUTE, UNNAMED, closure_cells, instance_fields, parts_of
from anfgrad.tracer.parameter import Parameter
from anfgrad.tracer.python_compat import mapping_behind, names_of, nested_code

MOST_ITEMS = 1000  # Of a container that is used whole. Past this, only its length is checked.
_MOST_NESTING = 4
_ARRAYS = (jax.Array, jax.core.Tracer, np.ndarray)
_MUTABLE = (dict, list, set)
_MUTATORS = frozenset({"add", "append", "clear", "extend", "insert", "update"})


class Reads:
    def __init__(self, converter: Converter) -> None:
        self._converter = converter
        self._first: dict[Hashable, Location] = {}  # With the values that the trace first found.
        self._read: dict[Hashable, None] = {}  # The keys of those that it read, in order.
        self._outside: dict[int, tuple[Any, str]] = {}  # By id: the object, and its name.
        self._opened: set[tuple[int, bool]] = set()
        self._functions: dict[FunctionType, None] = {}
        self.ran: set[int] = set()  # The ids of the code objects that have reported a variable.
        # The Parameters that the trace could tell from others of their type, by identity or by an
        # attribute. One that is passed as an argument cannot be swapped for another.
        self.parameters: set[Parameter] = set()

    def add(self, value: Any, name: str) -> None:
        """The trace has got hold of `value`, and may call it."""
        self._follow(value, name)
        for _ in range(_MOST_NESTING):
            if isinstance(value, FunctionType) and is_users_function(value):
                self._functions[value] = None
            value = _callee(value)

    def _follow(self, value: Any, name: str, nesting: int = 0) -> None:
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
        if isinstance(value, type | ModuleType) or nesting > _MOST_NESTING:
            return
        for part_name, part in itertools.islice(_named_parts(value, name), MOST_ITEMS):
            self._follow(part, part_name, nesting + 1)

    def include(self, guard: Guard) -> None:
        """Add the reads of a compiled function that this trace calls."""
        for key, location in guard.locations.items():
            self._first.setdefault(key, location)
            self._read[key] = None

    def variable(self, function: Any, name: str, *, read: bool, whole: bool) -> None:
        if name in function.__code__.co_freevars:
            cell = closure_cells(function)[name]
            get = functools.partial(getattr, cell, "cell_contents")
            self._record(id(cell), name, get, read, whole)
        elif name in function.__globals__:
            get = functools.partial(dict.get, function.__globals__, name, MISSING)
            self._record((id(function.__globals__), name), name, get, read, whole)

    def attribute(self, owner: Any, key: str, *, read: bool, whole: bool) -> None:
        if issubclass(type(owner), Parameter) and key in vars(owner):
            self._follow(owner, repr(owner))
        if id(owner) not in self._outside:
            return
        name = f"{self._outside[id(owner)][1]}.{key}"
        if key == "__dict__":
            self._follow(instance_fields(owner), name)
            self._open(instance_fields(owner), read)
            return
        found = inspect.getattr_static(owner, key, MISSING)
        if isinstance(owner, _MUTABLE) and (found is MISSING or callable(found)):
            if isinstance(owner, dict) and found is MISSING and key in owner:
                self.item(
                    owner, key, read=read, whole=whole
                )  # A dict that gives items as attributes.
            else:
                self._open(owner, read and key not in _MUTATORS)
        elif _is_stored(owner, key, found):
            get = functools.partial(getattr, owner, key, MISSING)
            self._record((id(owner), ".", key), name, get, read, whole)
        else:
            self.add(found, name)
            if found is MISSING:
                found = inspect.getattr_static(type(owner), "__getattr__", None)
            self._run_on(owner, found.fget if isinstance(found, property) else found, name, read)

    def item(self, owner: Any, key: Any, *, read: bool, whole: bool) -> None:
        """A `key` of MISSING stands for any."""
        if id(owner) not in self._outside:
            return
        if isinstance(owner, collections.UserDict):
            self.attribute(owner, "data", read=True, whole=False)
            owner = owner.data
        if isinstance(owner, dict) and key is not MISSING:
            get = functools.partial(dict.get, owner, key, MISSING)
        elif isinstance(owner, list) and isinstance(key, int):
            get = functools.partial(list.__getitem__, owner, key)
        else:
            getter = inspect.getattr_static(type(owner), "__getitem__", None)
            self._run_on(owner, getter, self._outside[id(owner)][1], read)
            return
        name = f"{self._outside[id(owner)][1]}[{key!r}]"
        self._record((id(owner), "[", key), name, get, read, whole)

    def fields(self, owner: Any, nesting: int = 0) -> None:
        """A library reads all of `owner`, to copy it."""
        if id(owner) not in self._outside or nesting > _MOST_NESTING:
            return
        self._open(owner, True)
        declared = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
        for key in [field.name for field in declared] or list(instance_fields(owner)):
            self.attribute(owner, key, read=True, whole=True)
            self.fields(getattr(owner, key, None), nesting + 1)

    def _run_on(self, owner: Any, method: Any, name: str, read: bool) -> None:
        """`method` runs on `owner`. The user's reports its reads; a library's may read anything."""
        if not (isinstance(method, FunctionType) and is_users_function(method)):
            self._open(owner, read)
        elif session.active.session and self._converted(method):
            session.active.session.reach.add(method, self._converter)
        else:
            self.add(method, name)

    def _converted(self, function: FunctionType) -> CodeType | None:
        return self._converter(function.__code__, function.__globals__)

    def guard(self) -> Guard | None:
        """A check of all that the trace read and did not change. None if there is nothing."""
        searched: set[FunctionType] = set()
        while pending := [function for function in self._functions if function not in searched]:
            searched.update(pending)
            for function in pending:
                code = self._converted(function) or function.__code__
                if self.ran.isdisjoint(map(id, nested_code(code))):
                    self._guess(function)
        locations = {key: self._first[key] for key in self._read if self._first[key].holds()}
        return Guard(locations) if locations else None

    def leaks(self) -> list[str]:
        """The names of the locations outside where the trace has left a tracer."""
        return [p.name for p in self._first.values() if isinstance(p.now(), jax.core.Tracer)]

    def _record(
        self, key: Hashable, name: str, get: Callable[[], Any], read: bool, whole: bool
    ) -> None:
        if key not in self._first:
            value = Location(name, get, None).now()
            if isinstance(value, jax.core.Tracer) or _is_library_module(value):
                return
            self._first[key] = Location(name, get, value)
        if read:
            value = self._first[key].value
            self._read[key] = None
            self.add(value, name)
            if whole:
                self._open(value, read)

    def _open(self, container: Any, read: bool) -> None:
        """Record every item of a container that is iterated, unpacked, searched or passed on."""
        if id(container) not in self._outside or (id(container), read) in self._opened:
            return
        self._opened.add((id(container), read))
        name = self._outside[id(container)][1]
        if isinstance(container, collections.UserDict | collections.UserList):
            self.attribute(container, "data", read=read, whole=True)
        elif isinstance(container, collections.ChainMap):
            self.attribute(container, "maps", read=read, whole=True)
        elif isinstance(container, MappingProxyType):
            shown = mapping_behind(container)
            self._follow(shown, name)
            self._open(shown, read)
        nnx = loaded_nnx()
        if nnx and read and isinstance(container, nnx.Pytree | nnx.Variable):
            self._open_nnx(nnx, container, name)
        if isinstance(container, _MUTABLE):
            length = functools.partial(len, container)
            self._record((id(container), len), f"len({name})", length, read, False)
        if not isinstance(container, (*_MUTABLE, tuple)) or len(container) > MOST_ITEMS:
            return
        if isinstance(container, set):
            self._record(id(container), name, functools.partial(frozenset, container), read, False)
        elif isinstance(container, tuple):
            for part in container:
                self._open(part, read)
        else:
            for key in list(container) if isinstance(container, dict) else range(len(container)):
                self.item(container, key, read=read, whole=True)

    def _open_nnx(self, nnx: Any, root: Any, root_name: str) -> None:
        """Flax's own layers report nothing, so their weights and flags all count as read."""
        for path, node in nnx.iter_graph(root):
            name = ".".join(map(str, (root_name, *path)))
            if isinstance(node, nnx.Variable):
                self._record(id(node), name, node.get_raw_value, True, False)
            elif isinstance(node, nnx.Module):
                for key in (
                    key for key, x in instance_fields(node).items() if isinstance(x, bool | float)
                ):
                    get = functools.partial(getattr, node, key, MISSING)
                    self._record((id(node), ".", key), f"{name}.{key}", get, True, False)

    def _guess(self, function: FunctionType) -> None:
        """A function that reported nothing has no source, or JAX had its trace cached.

        Its bytecode then has to say what it may have read.
        """
        names = names_of(function.__code__)
        owners = [value for value, _ in self._outside.values() if _is_self_of(function, value)]
        start = len(self._read)
        for name in sorted(names.outer - names.rebound):
            self.variable(function, name, read=True, whole=False)
        for _ in range(_MOST_NESTING):
            owners += [self._first[key].value for key in list(self._read)[start:]]
            start = len(self._read)
            for owner in owners:
                if not isinstance(owner, (*_MUTABLE, collections.UserDict)):
                    for key in sorted(names.attributes):
                        if inspect.getattr_static(owner, key, MISSING) is not MISSING:
                            self.attribute(owner, key, read=True, whole=False)
                elif not names.stores_items and _MUTATORS.isdisjoint(names.attributes):
                    keys = [
                        key for key in names.strings if isinstance(owner, dict) and key in owner
                    ]
                    for key in keys or [MISSING]:
                        self.item(owner, key, read=True, whole=False)
            owners = []


def _callee(value: Any) -> Any:
    """What a call of `value` goes on to call."""
    if isinstance(value, MethodType | staticmethod | classmethod):
        return value.__func__
    if isinstance(value, functools.partial):
        return value.func
    if not callable(value) or library_of(type(value).__module__) == "anfgrad":
        return None
    fields = instance_fields(value)
    return fields.get("__wrapped__", inspect.getattr_static(type(value), "__call__", None))


def _is_self_of(function: FunctionType, value: Any) -> bool:
    members = (vars(base).get(function.__name__) for base in type(value).__mro__)
    return function.__code__.co_argcount > 0 and any(
        (member.fget if isinstance(member, property) else member) is function for member in members
    )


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


def _is_stored(owner: Any, key: str, found: Any) -> bool:
    """Whether reading the attribute runs no code, and gives the same object each time."""
    if found is MISSING:
        return not isinstance(owner, ModuleType) and not hasattr(type(owner), "__getattr__")
    if isinstance(found, MemberDescriptorType):
        return not isinstance(owner, type)
    if isinstance(owner, type):
        return isinstance(found, FunctionType) or not hasattr(type(found), "__get__")
    is_own = instance_fields(owner).get(key, MISSING) is found
    intercepts = isinstance(type(owner).__getattribute__, FunctionType)
    return not intercepts and (is_own or not hasattr(type(found), "__get__"))


def _is_library_module(value: Any) -> bool:
    return isinstance(value, ModuleType) and library_of(value.__name__) is not None


class _Active(threading.local):
    reads: Reads | None = None


active = _Active()


@contextlib.contextmanager
def recording(converter: Converter) -> Iterator[Reads]:
    outer = active.reads
    reads = active.reads = Reads(converter)
    try:
        yield reads
    finally:
        active.reads = outer
