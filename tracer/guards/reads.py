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
)
from typing import Any

import jax

from anfgrad.ir.jax_compat import has_custom_rules
from anfgrad.ir.source import is_users_function, library_of, users_classes
from anfgrad.tracer.control_flow import session
from anfgrad.tracer.control_flow.reach import functions_running, own_code
from anfgrad.tracer.control_flow.recompile import Converter, is_converted
from anfgrad.tracer.guards.estimate import estimate
from anfgrad.tracer.guards.guard import MISSING, Flattened, Guard, Location
from anfgrad.tracer.guards.lookups import (
    MUTABLE,
    MUTATORS,
    callees,
    forwarded_to,
    is_stored,
    wrapped_callables,
)
from anfgrad.tracer.guards.record import MOST_ITEMS, MOST_NESTING, Record
from anfgrad.tracer.keras_compat import is_keras_object, keras_fields
from anfgrad.tracer.nnx.flax_compat import is_bookkeeping
from anfgrad.tracer.nnx.heap import is_object, is_variable
from anfgrad.tracer.objects import (
    closure_cells,
    instance_fields,
    is_pytree_node,
    items_of,
    slot_fields,
)
from anfgrad.tracer.parameter import Parameter
from anfgrad.tracer.python_compat import mapping_behind, nested_code


class Reads:
    def __init__(self, converter: Converter) -> None:
        self._converter = converter
        self.record = Record()
        self._opened: set[tuple[int, bool]] = set()
        self._functions: dict[FunctionType, None] = {}
        self._may_have_run: set[FunctionType] = set()  # Those that were called or handed on.
        self._filled: list[tuple[Any, str]] = []  # Cached properties that the trace computes.
        self._entered: set[tuple[int, type]] = set()
        # Bound methods that were handed on, and whether each has run on its owner since.
        self._lent: dict[tuple[int, FunctionType], tuple[Any, bool]] = {}
        self._copies: dict[int, tuple[Any, Any]] = {}  # By id: an NNX copy, and its original.
        self._users_classes: Callable[[type], list[type]] = functools.cache(users_classes)
        self.ran: set[int] = set()  # The ids of the code objects that have reported anything.
        self.silent_calls: set[int] = set()  # The numbers of calls whose callee reports nothing.

    def add(self, value: Any, name: str) -> None:
        """The trace has got hold of `value`, and may call it."""
        self.record.follow(value, name)
        for callee in callees(value):
            if isinstance(callee, FunctionType) and is_users_function(callee):
                self._function(callee)
            elif callable(callee) and self._users_classes(type(callee)):
                self._member(callee, "__call__", read=True, whole=False)

    def hold(self, value: Any, name: str) -> None:
        """As `add`, for what the trace may never touch. A function that can report must do so."""
        self.record.follow(value, name)
        if not self._reports(self._owner_and_target(value)[1]):
            self.add(value, name)

    def use(self, value: Any) -> None:
        """The trace uses `value` whole."""
        if type(value) is MethodType:
            self._lend(value.__self__, value.__func__)
        self._open(value, True)

    def _lend(self, owner: Any, method: Any) -> None:
        """A bound method is handed on. Its owner counts as read whole, unless it runs on that.

        A transform may run it on a copy, or have its trace cached, and then it reports nothing.
        """
        owner = self._original(owner)
        if owner in self.record and self._reports(method):
            self._lent[id(owner), method] = owner, False
        else:
            self._open(owner, True)

    def copied(self, originals: Sequence[Any], copies: Sequence[Any]) -> None:
        """If a method's owner is among these NNX objects, a read of a copy is one of its source."""
        sources = list(map(self._original, originals))
        if not {owner for owner, _ in self._lent}.isdisjoint(map(id, sources)):
            self._copies.update(zip(map(id, copies), zip(copies, sources)))

    def _original(self, value: Any) -> Any:
        return self._copies[id(value)][1] if id(value) in self._copies else value

    def called(self, function: Any) -> bool:
        """`function` is about to be called. Whether it reports its reads of its arguments."""
        owner, target = self._owner_and_target(function)
        if not (reports := self._reports(target)):
            self._open(owner, True)
            self._may_run(target)
        return reports

    def _owner_and_target(self, function: Any) -> tuple[Any, Any]:
        """The object whose state a call has at hand, and the function that it runs."""
        if isinstance(function, MethodType):
            return function.__self__, function.__func__
        if isinstance(function, FunctionType) or not callable(function):
            return function, function
        return function, self._member(function, "__call__", read=True, whole=False)

    def _may_run(self, value: Any) -> None:
        for callee in callees(value):
            if isinstance(callee, FunctionType) and is_users_function(callee):
                self._function(callee)
                self._may_have_run.add(callee)

    def entered(self, code: CodeType, first: Any) -> None:
        """Converted code runs, perhaps as a method of `first` that Python or a library found."""
        kind, first = type(first), self._original(first)
        for lent, (owner, _) in list(self._lent.items()):
            if lent[1].__code__ is code and first is owner:
                self._lent[lent] = owner, True
            elif lent[1].__code__ is code and kind is type(owner) and first not in self.record:
                self._open(owner, True)  # It may be a library's copy.
        if (id(code), kind) in self._entered:
            return
        self._entered.add((id(code), kind))
        self.ran.add(id(code))
        functions = functions_running(code)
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
        self.record.note_read(key, Location(name, get, own_code(function)))
        for field in ("__defaults__", "__kwdefaults__"):
            if getattr(function, field):  # To gain one cannot change a call that worked without.
                get = functools.partial(getattr, function, field)
                self._note((function, field), f"{function.__qualname__}.{field}", get, True, False)
        for field in function.__kwdefaults__ or ():
            self.item(function.__kwdefaults__, field, read=True, whole=False)

    def _reports(self, function: Any, nesting: int = 0) -> bool:
        """Whether its reads of each argument are reported.

        One in `*args` has no name to report, so it may only be passed on to a function that does.
        """
        if not (isinstance(function, FunctionType) and is_users_function(function)):
            return False
        code = function.__code__
        if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
            targets = forwarded_to(function) if nesting < MOST_NESTING else []
            if not (targets and all(self._reports(target, nesting + 1) for target in targets)):
                return False
        return is_converted(code) or self._converted(function) is not None

    def include(self, guard: Guard) -> None:
        """Add the reads of a compiled function that this trace calls."""
        for key, location in guard.locations.items():
            self.record.note_read(key, location)

    def variable(self, function: Any, name: str, *, read: bool, whole: bool) -> None:
        if name in function.__code__.co_freevars:
            cell = closure_cells(function)[name]
            get = functools.partial(getattr, cell, "cell_contents")
            self._note(id(cell), name, get, read, whole)
        elif name in function.__globals__:
            get = functools.partial(dict.get, function.__globals__, name, MISSING)
            self._note((id(function.__globals__), name), name, get, read, whole)

    def attribute(self, owner: Any, key: str, *, read: bool, whole: bool) -> None:
        if id(owner) in self._copies:
            owner = self._original(owner)
            # The copy has containers of its own, whose reads cannot be traced back.
            held = instance_fields(owner).get(key)
            whole |= key == "__dict__" or (not is_object(held) and is_pytree_node(held))
            if key == "__dict__" or is_variable(owner):
                self._open(owner, read)
        if issubclass(type(owner), Parameter) and key in vars(owner):
            self.record.follow(owner, repr(owner))
        if type(owner) is super and (kind := owner.__self_class__):  # type: ignore[attr-defined]
            self._inherited(owner, kind.__mro__, key, whole)
            return
        if issubclass(type(owner), type) and self._users_classes(owner):
            self.record.follow(owner, owner.__name__)
        if owner not in self.record:
            # An argument, or an object that the trace made, still has its class from outside.
            if read and self._users_classes(type(owner)) and key not in instance_fields(owner):
                self._member(owner, key, read=True, whole=whole)
            return
        name = f"{self.record.name_of(owner)}.{key}"
        if key == "__dict__":
            self.record.follow(fields := instance_fields(owner), name)
            self._open(fields, read)
            return
        found = inspect.getattr_static(owner, key, MISSING)
        is_held = is_stored(owner, key, found)
        is_own = found is MISSING or isinstance(found, MemberDescriptorType)
        is_own |= not isinstance(owner, type) and key in instance_fields(owner)
        if not (read and is_held and is_own):
            self._member(owner, key, read=read, whole=whole)
        if isinstance(owner, MUTABLE) and (found is MISSING or callable(found)):
            if isinstance(owner, dict) and found is MISSING and key in owner:
                self.item(owner, key, read=read, whole=whole)  # It gives items as attributes.
            else:
                self._open(owner, read and key not in MUTATORS)
        elif is_held and is_own:
            get = functools.partial(getattr, owner, key, MISSING)
            self._note((id(owner), ".", key), name, get, read, whole)
        elif not is_held:
            self.add(found, name)
            if isinstance(found, functools.cached_property):
                self._filled.append((owner, key))
            if whole and read and isinstance(found, FunctionType):
                self._lend(owner, found)
            if found is MISSING:
                found = self._member(owner, "__getattr__", read=read, whole=False)
            self._run_on(owner, found.fget if isinstance(found, property) else found, name, read)

    def _member(self, owner: Any, key: str, *, read: bool, whole: bool) -> Any:
        """Record each place where Python looks for an attribute, and give the class's entry."""
        if issubclass(type(owner), type) and key != "__call__":
            return self._in_classes((*owner.__mro__, *type(owner).__mro__), key, read, whole)
        found = self._in_classes(type(owner).__mro__, key, read, whole)
        if owner in self.record and not issubclass(type(owner), type):
            if self._users_classes(type(owner)):
                name, get = f"type({self.record.name_of(owner)})", functools.partial(type, owner)
                self._note((id(owner), type), name, get, read, False)
            is_special = key.startswith("__") and callable(found)
            if not (is_special or inspect.isdatadescriptor(found)):  # An instance can hide it.
                self._field(owner, key, read, whole)
        return found

    def _in_classes(self, classes: Sequence[type], key: str, read: bool, whole: bool) -> Any:
        for base in classes:
            if library_of(base.__module__) is None:
                get = functools.partial(vars(base).get, key, MISSING)
                self._note((base, key), f"{base.__name__}.{key}", get, read, whole)
            if key in vars(base):
                return vars(base)[key]
        return MISSING

    def _inherited(self, proxy: Any, classes: Sequence[type], key: str, whole: bool) -> None:
        """An attribute of what `super()` gave."""
        later = classes[classes.index(proxy.__thisclass__) + 1 :]
        found = self._in_classes(later, key, True, whole)
        if hasattr(type(found), "__get__"):
            method = found.fget if isinstance(found, property) else found
            self._run_on(proxy.__self__, method, key, key not in MUTATORS)

    def _field(self, owner: Any, key: str, read: bool, whole: bool) -> None:
        """An entry of the object's own `__dict__`, which is read without running its code."""
        if type(owner).__dictoffset__:
            get = functools.partial(dict.get, instance_fields(owner), key, MISSING)
            name = f"{self.record.name_of(owner)}.{key}"
            self._note((id(owner), "vars", key), name, get, read, whole)

    def item(self, owner: Any, key: Any, *, read: bool, whole: bool) -> None:
        """A `key` of MISSING stands for any."""
        owner = self._original(owner)
        if owner not in self.record:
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
            self._run_on(owner, getter, self.record.name_of(owner), read)
            return
        name = f"{self.record.name_of(owner)}[{key!r}]"
        self._note((id(owner), "[", key), name, get, read, whole)

    def fields(self, owner: Any, nesting: int = 0) -> None:
        """A library reads all of `owner`, to copy it."""
        owner = self._original(owner)
        if owner not in self.record or nesting > MOST_NESTING:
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
            self._may_run(method)

    def _converted(self, function: FunctionType) -> CodeType | None:
        return self._converter(function.__code__, function.__globals__)

    def guard(self) -> Guard | None:
        """A check of all that the trace read and did not change. None if there is nothing."""
        for owner, key in list(self._filled):
            self.attribute(owner, key, read=True, whole=False)
        searched: set[tuple[FunctionType, bool]] = set()
        while self._lent or self._unsearched(searched):
            while self._lent:
                _, (owner, has_run) = self._lent.popitem()
                if not has_run:
                    self._open(owner, True)
            pending = self._unsearched(searched)
            searched.update(pending)
            for function, may_have_run in pending:
                code = self._converted(function) or function.__code__
                if self.ran.isdisjoint(map(id, nested_code(code))):
                    estimate(self, function, may_have_run=may_have_run)
        return self.record.guard()

    def _unsearched(
        self, searched: set[tuple[FunctionType, bool]]
    ) -> list[tuple[FunctionType, bool]]:
        pairs = ((function, function in self._may_have_run) for function in self._functions)
        return [pair for pair in pairs if pair not in searched]

    def _note(
        self, key: Hashable, name: str, get: Callable[[], Any], read: bool, whole: bool
    ) -> None:
        value = self.record.note(key, name, get, read)
        if read:
            self.add(value, name)
            if whole:
                self.use(value)

    def _open(self, container: Any, read: bool) -> None:
        """Record every part of a container or a pytree that is used whole."""
        container = self._original(container)
        if session.active.session and self._users_classes(type(container)):
            # An operator or a loop may call its special methods, which must then report.
            session.active.session.reach.add(type(container), self._converter)
        if container not in self.record or (id(container), read) in self._opened:
            return
        self._opened.add((id(container), read))
        name = self.record.name_of(container)
        if isinstance(container, collections.UserDict | collections.UserList):
            self.attribute(container, "data", read=read, whole=True)
        elif isinstance(container, collections.ChainMap):
            self.attribute(container, "maps", read=read, whole=True)
        elif isinstance(container, MappingProxyType):
            shown = mapping_behind(container)
            self.record.follow(shown, name)
            self._open(shown, read)
        elif isinstance(container, (*MUTABLE, tuple)):
            self._open_items(container, name, read)
        is_builtin = type(container) in (*MUTABLE, tuple)
        if read and not is_builtin and (is_object(container) or is_pytree_node(container)):
            self._open_fields(container, name)
        elif read and is_keras_object(container):
            for key in keras_fields(container):
                self._field(container, key, True, True)
        if read and callable(container):
            self._open_wrapped(container, name)

    def _open_items(self, container: Any, name: str, read: bool) -> None:
        key = id(container), len
        if len(container) > MOST_ITEMS or isinstance(container, list):
            self.record.note_copy(key, f"len({name})", functools.partial(len, container), read)
        elif isinstance(container, set):
            self.record.note_copy(key, name, functools.partial(frozenset, container), read)
        elif isinstance(container, dict):
            is_ordered = isinstance(container, collections.OrderedDict)
            keys = (collections.OrderedDict if is_ordered else dict).keys(container)  # type: ignore[attr-defined]
            self.record.note_copy(key, f"tuple({name})", functools.partial(tuple, keys), read)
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
            self._note(id(node), name, node.get_raw_value, True, True)
            self.record.note_copy(
                (id(node), len), f"{name}.get_metadata()", node.get_metadata, True
            )
            for key, value in node.get_metadata().items():
                self._take(value, f"{name}.{key}")
            return
        fields = instance_fields(node)
        if is_object(node):  # Each of its attributes is a part, and so a new one counts.
            get = functools.partial(tuple, fields)
            self.record.note_copy((id(node), len), f"tuple(vars({name}))", get, True)
        for key in itertools.filterfalse(is_bookkeeping, list(fields)):
            self._field(node, key, True, True)
        for method in ("tree_flatten", "tree_flatten_with_keys"):  # It may reach into a field.
            self.add(self._in_classes(type(node).__mro__, method, True, False), method)
        for key in slot_fields(node):
            get = functools.partial(getattr, node, key, MISSING)
            self._note((id(node), ".", key), f"{name}.{key}", get, True, True)
        if self._users_classes(type(node)) and _has_hidden_flattening(node):
            flattened = Flattened(node)
            if not any(isinstance(leaf, jax.core.Tracer) for leaf in flattened.leaves):
                flatten = functools.partial(Flattened, node)
                self.record.note_copy((id(node), Flattened), name, flatten, True)

    def _open_wrapped(self, wrapper: Any, name: str) -> None:
        """A call of a partial, or of a library's transform, uses what that holds."""
        self._may_run(wrapper)
        if isinstance(wrapper, functools.partial):
            self.record.follow(wrapper.keywords, f"{name}.keywords")
            if self.called(wrapper.func) and not is_pytree_node(wrapper):
                for key in wrapper.keywords:
                    self.item(wrapper.keywords, key, read=True, whole=False)
            else:
                self._take(wrapper.args, f"{name}.args")
                self.use(wrapper.keywords)
        elif library_of(type(wrapper).__module__) == "anfgrad":
            # A compiled function brings its own guard, which leaves out a module that it copies.
            wrapped = instance_fields(wrapper).get("__wrapped__")
            if is_object(owner := wrapped.__self__ if type(wrapped) is MethodType else wrapped):
                self.record.follow(owner, name)
                self.use(owner)
        else:
            for part in wrapped_callables(wrapper):
                self._take(part, name)
            if has_custom_rules(wrapper):  # It can be given new rules.
                for key, rule in list(instance_fields(wrapper).items()):
                    is_users = isinstance(rule, FunctionType) and is_users_function(rule)
                    if is_users and key in ("jvp", "fwd", "bwd"):
                        self._field(wrapper, key, True, True)

    def _take(self, value: Any, name: str) -> None:
        self.add(value, name)
        self.use(value)


def _has_hidden_flattening(node: Any) -> bool:
    """Whether a registered function, which reports nothing, may reach into the node's fields."""
    if (
        is_object(node)
        or isinstance(node, (*MUTABLE, tuple))
        or hasattr(type(node), "tree_flatten")
    ):
        return False
    if not dataclasses.is_dataclass(node):
        return True
    held = {*map(id, instance_fields(node).values()), *map(id, slot_fields(node).values())}
    return not held.issuperset(map(id, jax.tree.leaves(node, lambda part: part is not node)))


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
