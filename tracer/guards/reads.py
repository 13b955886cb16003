"""Records what a trace reads from outside its arguments: globals, closures, and their parts.

Converted code reports each lookup as it happens, so a branch that is not taken adds nothing. Other
code reports nothing, so a pytree that it may get counts as read whole. Only the user's classes, and
objects that were found outside the trace, are followed. What the trace itself changes, such as a
counter, is left out: guarding it would trace for ever.
"""

import collections
import contextlib
import dataclasses
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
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

from anfgrad.ir.source import is_users_function, library_of, users_classes
from anfgrad.tracer.control_flow import session
from anfgrad.tracer.control_flow.reach import borrowers_of, own_code
from anfgrad.tracer.control_flow.recompile import Converter, is_converted
from anfgrad.tracer.guards.guard import MISSING, Guard, Location, is_plain
from anfgrad.tracer.guards.lookups import callees, is_self_of, is_stored
from anfgrad.tracer.nnx.flax_compat import is_bookkeeping
from anfgrad.tracer.nnx.heap import is_object, is_variable
from anfgrad.tracer.objects import (
    ATTRIBUTE,
    UNNAMED,
    closure_cells,
    instance_fields,
    is_pytree_node,
    items_of,
    parts_of,
    slot_fields,
)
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
        self._entered: set[tuple[int, type]] = set()
        self._users_classes = functools.cache(users_classes)
        self.ran: set[int] = set()  # The ids of the code objects that have reported anything.
        self.silent_calls: set[int] = set()  # The numbers of calls whose callee reports nothing.
        # The Parameters that the trace could tell from others of their type, by identity or by an
        # attribute. One that is passed as an argument cannot be swapped for another.
        self.parameters: set[Parameter] = set()

    def add(self, value: Any, name: str) -> None:
        """The trace has got hold of `value`, and may call it."""
        self._follow(value, name)
        for callee in callees(value):
            if isinstance(callee, FunctionType) and is_users_function(callee):
                self._function(callee)
            elif callable(callee) and self._users_classes(type(callee)):
                self._member(callee, "__call__", read=True, whole=False)

    def use(self, value: Any) -> None:
        self._open(value, True)

    def called(self, function: Any) -> bool:
        """`function` is about to be called. Whether it reports its reads of its arguments."""
        if isinstance(function, MethodType):
            owner, target = function.__self__, function.__func__
        elif isinstance(function, FunctionType):
            owner = target = function
        else:
            owner, target = function, self._member(function, "__call__", read=True, whole=False)
        if not (reports := self._reports(target)):
            self.use(owner)
        return reports

    def entered(self, code: CodeType, first: Any) -> None:
        """Converted code runs, perhaps as a method of `first` that Python or a library found."""
        kind = type(first)
        if (id(code), kind) in self._entered:
            return
        self._entered.add((id(code), kind))
        self.ran.add(id(code))
        functions = borrowers_of(code)
        for function in functions:
            self._function(function)
        ids = set(map(id, functions))
        for base in self._users_classes(first if issubclass(kind, type) else kind):
            for key, member in list(vars(base).items()):
                if not ids.isdisjoint(map(id, callees(member))):
                    self._member(first, key, read=True, whole=False)

    def _function(self, function: FunctionType) -> None:
        """A notebook's autoreload keeps the function, and replaces its code and its defaults."""
        if function in self._functions:
            return
        self._functions[function] = None
        key, name = (function, "__code__"), f"{function.__qualname__}.__code__"
        get = functools.partial(getattr, function, "__code__")
        self._first[key], self._read[key] = Location(name, get, own_code(function)), None
        for field in ("__defaults__", "__kwdefaults__"):
            if getattr(function, field):  # To gain one cannot change a call that worked without.
                get = functools.partial(getattr, function, field)
                self._record(
                    (function, field), f"{function.__qualname__}.{field}", get, True, False
                )
        for field in function.__kwdefaults__ or ():
            self.item(function.__kwdefaults__, field, read=True, whole=False)

    def _reports(self, function: Any) -> bool:
        """Whether it reports its reads of each argument. One in `*args` has no name to report."""
        if not (isinstance(function, FunctionType) and is_users_function(function)):
            return False
        code = function.__code__
        is_variadic = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        return not is_variadic and (is_converted(code) or self._converted(function) is not None)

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
        if type(owner) is super and (kind := owner.__self_class__):  # type: ignore[attr-defined]
            self._inherited(owner, kind.__mro__, key, whole)
            return
        if issubclass(type(owner), type) and self._users_classes(owner):
            self._follow(owner, owner.__name__)
        if id(owner) not in self._outside:
            # An argument, or an object that the trace made, still has its class from outside.
            if read and self._users_classes(type(owner)) and key not in instance_fields(owner):
                self._member(owner, key, read=True, whole=whole)
            return
        name = f"{self._outside[id(owner)][1]}.{key}"
        if key == "__dict__":
            self._follow(instance_fields(owner), name)
            self._open(instance_fields(owner), read)
            return
        found = inspect.getattr_static(owner, key, MISSING)
        is_held = is_stored(owner, key, found)
        is_own = found is MISSING or isinstance(found, MemberDescriptorType)
        is_own |= not isinstance(owner, type) and key in instance_fields(owner)
        if not (read and is_held and is_own):
            self._member(owner, key, read=read, whole=whole)
        if isinstance(owner, _MUTABLE) and (found is MISSING or callable(found)):
            if isinstance(owner, dict) and found is MISSING and key in owner:
                self.item(
                    owner, key, read=read, whole=whole
                )  # A dict that gives items as attributes.
            else:
                self._open(owner, read and key not in _MUTATORS)
        elif is_held and is_own:
            get = functools.partial(getattr, owner, key, MISSING)
            self._record((id(owner), ".", key), name, get, read, whole)
        elif not is_held:
            self.add(found, name)
            if found is MISSING:
                found = self._member(owner, "__getattr__", read=read, whole=False)
            self._run_on(owner, found.fget if isinstance(found, property) else found, name, read)

    def _member(self, owner: Any, key: str, *, read: bool, whole: bool) -> Any:
        """Record each place where Python looks for an attribute, and give the class's entry."""
        if issubclass(type(owner), type) and key != "__call__":
            return self._in_classes(owner.__mro__, key, read, whole)
        found = self._in_classes(type(owner).__mro__, key, read, whole)
        if id(owner) in self._outside and not issubclass(type(owner), type):
            if self._users_classes(type(owner)):
                name, get = f"type({self._outside[id(owner)][1]})", functools.partial(type, owner)
                self._record((id(owner), type), name, get, read, False)
            is_special = key.startswith("__") and callable(found)
            if not (is_special or inspect.isdatadescriptor(found)):  # An instance can hide it.
                self._field(owner, key, read, whole)
        return found

    def _in_classes(self, classes: Sequence[type], key: str, read: bool, whole: bool) -> Any:
        for base in classes:
            if library_of(base.__module__) is None:
                get = functools.partial(vars(base).get, key, MISSING)
                self._record((base, key), f"{base.__name__}.{key}", get, read, whole)
            if key in vars(base):
                return vars(base)[key]
        return MISSING

    def _inherited(self, proxy: Any, classes: Sequence[type], key: str, whole: bool) -> None:
        """An attribute of what `super()` gave."""
        later = classes[classes.index(proxy.__thisclass__) + 1 :]
        found = self._in_classes(later, key, True, whole)
        if hasattr(type(found), "__get__"):
            method = found.fget if isinstance(found, property) else found
            self._run_on(proxy.__self__, method, key, key not in _MUTATORS)

    def _field(self, owner: Any, key: str, read: bool, whole: bool) -> None:
        """An entry of the object's own `__dict__`, which is read without running its code."""
        if type(owner).__dictoffset__:
            get = functools.partial(dict.get, instance_fields(owner), key, MISSING)
            name = f"{self._outside[id(owner)][1]}.{key}"
            self._record((id(owner), "vars", key), name, get, read, whole)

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

    def _record_copy(self, key: Hashable, name: str, get: Callable[[], Any], read: bool) -> None:
        if key not in self._first:
            self._first[key] = Location(name, get, get(), is_copy=True)
        if read:
            self._read[key] = None

    def _open(self, container: Any, read: bool) -> None:
        """Record every part of a container or a pytree that is used whole."""
        if session.active.session and self._users_classes(type(container)):
            # An operator or a loop may call its special methods, which must then report.
            session.active.session.reach.add(type(container), self._converter)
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
        elif isinstance(container, (*_MUTABLE, tuple)):
            self._open_items(container, name, read)
        is_builtin = type(container) in (*_MUTABLE, tuple)
        if read and not is_builtin and (is_object(container) or is_pytree_node(container)):
            self._open_fields(container, name)
        if read and callable(container):
            self._open_wrapped(container, name)

    def _open_items(self, container: Any, name: str, read: bool) -> None:
        key = id(container), len
        if len(container) > MOST_ITEMS or isinstance(container, list):
            self._record_copy(key, f"len({name})", functools.partial(len, container), read)
        elif isinstance(container, set):
            self._record_copy(key, name, functools.partial(frozenset, container), read)
        elif isinstance(container, dict):
            is_ordered = isinstance(container, collections.OrderedDict)
            keys = (collections.OrderedDict if is_ordered else dict).keys(container)  # type: ignore[attr-defined]
            self._record_copy(key, f"tuple({name})", functools.partial(tuple, keys), read)
        for step, index, part in list(items_of(container)) if len(container) <= MOST_ITEMS else ():
            if not isinstance(container, tuple):
                self.item(container, index, read=read, whole=True)
            elif read:
                self._take(part, name + step.format(index))
            else:
                self._open(part, read)

    def _open_fields(self, node: Any, name: str) -> None:
        """Its static fields count too, since a library's layer reads its own options."""
        if is_object(node) and is_variable(node):
            self._record(id(node), name, node.get_raw_value, True, True)
            self._record_copy((id(node), len), f"{name}.get_metadata()", node.get_metadata, True)
            return
        fields = instance_fields(node)
        if is_object(node):  # Each of its attributes is a part, and so a new one counts.
            get = functools.partial(tuple, fields)
            self._record_copy((id(node), len), f"tuple(vars({name}))", get, True)
        for key in itertools.filterfalse(is_bookkeeping, list(fields)):
            self._field(node, key, True, True)
        for key in slot_fields(node):
            get = functools.partial(getattr, node, key, MISSING)
            self._record((id(node), ".", key), f"{name}.{key}", get, True, True)

    def _open_wrapped(self, wrapper: Any, name: str) -> None:
        """A call of a method, a partial or a transformed function uses what that holds."""
        if isinstance(wrapper, MethodType):
            self.called(wrapper)
        elif isinstance(wrapper, functools.partial):
            self._follow(wrapper.keywords, f"{name}.keywords")
            if self.called(wrapper.func):
                for key in wrapper.keywords:
                    self.item(wrapper.keywords, key, read=True, whole=False)
            else:
                self._take(wrapper.args, f"{name}.args")
                self.use(wrapper.keywords)
        elif not isinstance(wrapper, type) and "__wrapped__" in instance_fields(wrapper):
            self.add(wrapped := instance_fields(wrapper)["__wrapped__"], name)
            self.called(wrapped)

    def _take(self, value: Any, name: str) -> None:
        self.add(value, name)
        self.use(value)

    def _guess(self, function: FunctionType) -> None:
        """A function that reported nothing has no source, or JAX had its trace cached.

        Its bytecode then has to say what it may have read.
        """
        names = names_of(function.__code__)
        owners = [value for value, _ in self._outside.values() if is_self_of(function, value)]
        start = len(self._read)
        for name in sorted(names.outer - names.rebound):
            self.variable(function, name, read=True, whole=False)
        for _ in range(_MOST_NESTING):
            owners += [self._first[key].value for key in list(self._read)[start:]]
            start = len(self._read)
            for owner in owners:
                if not isinstance(owner, (*_MUTABLE, collections.UserDict)):
                    keys = [
                        key
                        for key in sorted(names.attributes)
                        if inspect.getattr_static(owner, key, MISSING) is not MISSING
                    ]
                    for key in keys:
                        self.attribute(owner, key, read=True, whole=False)
                    if not keys:  # No part of it is taken, so it is used whole.
                        self.use(owner)
                elif not names.stores_items and _MUTATORS.isdisjoint(names.attributes):
                    keys = [
                        key for key in names.strings if isinstance(owner, dict) and key in owner
                    ]
                    for key in keys or [MISSING]:
                        self.item(owner, key, read=True, whole=False)
            owners = []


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
