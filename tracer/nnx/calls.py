"""Calls that take or return NNX objects: the trace works on copies, whose changes are replayed."""

from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, NamedTuple

import jax

from anfgrad.ir.errors import refuse
from anfgrad.tracer.control_flow.conversion import convert
from anfgrad.tracer.nnx.flax_compat import loaded_nnx
from anfgrad.tracer.nnx.heap import Heap, Patch, is_object, is_patch, is_variable

# The keyword that passes the module itself, when the function is a module or a method of one.
OWNER = "anfgrad owner"


class Outcome(NamedTuple):
    """What a traced call gives in place of its result, if it has met any NNX object."""

    result: Any
    changes: Patch


def holds_objects(tree: Any) -> bool:
    return loaded_nnx() is not None and any(map(is_object, jax.tree.leaves(tree, is_object)))


def with_owner(fn: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    owner = fn.__self__ if isinstance(fn, MethodType) else fn
    return {**kwargs, OWNER: owner} if is_object(owner) else kwargs


class Originals:
    """The side of a call that is outside its trace."""

    def __init__(self, tree: Any) -> None:
        self.heap = Heap()
        self.packed = self.heap.pack(tree) if holds_objects(tree) else tree

    def finish(self, result: Any) -> Any:
        return finish(result, self.heap.objects)


def finish(result: Any, objects: Sequence[Any]) -> Any:
    """Replay a call's changes on the objects that it was given, and return its own result."""
    if type(result) is not Outcome:
        return result
    heap = Heap(objects)
    unpacked = heap.unpack(result.result)
    heap.apply(result.changes)
    return unpacked


class Copies:
    """The side of a call that is inside its trace."""

    def __init__(self, packed: Any) -> None:
        self.heap = Heap()
        has_patches = loaded_nnx() and any(map(is_patch, jax.tree.leaves(packed, is_patch)))
        self.tree = self.heap.unpack(packed) if has_patches else packed

    def run(self, call: Callable[[], Any]) -> Any:
        before = self.heap.contents()
        result = call()
        if not before and not holds_objects(result):
            return result
        return Outcome(self.heap.pack(result), self.heap.changes(before))

    def call(self, fn: Callable[..., Any]) -> Any:
        """Run `fn`, where the tree is its `(args, kwargs)`."""
        return self.run(lambda: invoke(fn, *self.tree))

    def arrays(self) -> list[Any]:
        """Those that the objects hold now."""
        return [
            array
            for contents in self.heap.contents()
            for arrays in (contents.leaves, *(held for _, held in contents.attributes.values()))
            for array in arrays
        ]


def invoke(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if OWNER in kwargs:
        kwargs = dict(kwargs)
        owner = kwargs.pop(OWNER)
        fn = MethodType(fn.__func__, owner) if isinstance(fn, MethodType) else owner
    return convert(fn)(*args, **kwargs)


def selections(arguments: Sequence[Any], filters: Sequence[Any]) -> list[Any]:
    """The arguments, with the `nnx.State` that is to be differentiated in place of each module.

    A filter of None means the Params. A shared Variable is listed once, as by `nnx.grad`.
    """
    nnx, seen = loaded_nnx(), set()

    def is_new(path: Any, variable: Any) -> bool:
        if id(variable) in seen:
            return False
        seen.add(id(variable))
        return True

    def select(argument: Any, chosen: Any) -> Any:
        def state(value: Any) -> Any:
            if not is_object(value):
                return value
            if not is_variable(value):
                return nnx.state(value, nnx.All(nnx.Param if chosen is None else chosen, is_new))
            is_chosen = chosen is None or nnx.filterlib.to_predicate(chosen)((), value)
            return value if is_chosen and is_new((), value) else None

        if holds_objects(argument):
            return jax.tree.map(state, argument, is_leaf=is_object)
        if chosen is not None:
            cause = "`nnx.DiffState` is given for an argument that holds no NNX object."
            refuse(cause, "Give its position as a plain number.")
        return argument

    return list(map(select, arguments, filters))


def substituted(argument: Any, selection: Any) -> Any:
    """The argument, with its selection's values. Its objects are copies, and change in place."""

    def substitute(value: Any, new: Any) -> Any:
        if not is_object(value):
            return new
        if not is_variable(value):
            loaded_nnx().update(value, new)
        elif new is not None:
            value.set_raw_value(new.get_raw_value())
        return value

    if not holds_objects(argument):
        return selection
    return jax.tree.map(substitute, argument, selection, is_leaf=is_object)
