"""Calls that take or return NNX objects: the trace works on copies, whose changes are replayed."""

from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from anfgrad.ir.jax_compat import is_tracing
from anfgrad.tracer.control_flow.conversion import convert
from anfgrad.tracer.guards import reads
from anfgrad.tracer.leaves import is_array
from anfgrad.tracer.nnx.flax_compat import loaded_nnx
from anfgrad.tracer.nnx.heap import Heap, Patch, is_object, is_patch

# The keyword that passes the module itself, when the function is a module or a method of one.
OWNER = "anfgrad owner"


class Outcome(NamedTuple):
    """What a traced call gives in place of its result, if it has met any NNX object."""

    result: Any
    changes: Patch


def holds_objects(tree: Any) -> bool:
    return loaded_nnx() is not None and any(map(is_object, jax.tree.leaves(tree, is_object)))


def held_by_objects(structure: PyTreeDef) -> set[int]:
    """The positions of those leaves of a call's result that end up in an NNX object."""
    root = structure.node_data()
    if root is None or root[0] is not Outcome:
        return set()
    numbered = structure.unflatten(range(structure.num_leaves))
    return set(jax.tree.leaves(list(filter(is_patch, jax.tree.leaves(numbered, is_patch)))))


def with_owner(fn: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    owner = fn.__self__ if isinstance(fn, MethodType) else fn
    return {**kwargs, OWNER: owner} if is_object(owner) else kwargs


class Originals:
    """The caller's NNX objects, packed to go into a trace."""

    def __init__(self, tree: Any) -> None:
        self.heap = Heap()
        self.packed = self.heap.pack(tree) if holds_objects(tree) else tree

    def copies(self) -> "Copies":
        copies = Copies(self.packed)
        if reads.active.reads:
            reads.active.reads.copied(self.heap.objects, copies.heap.objects)
        return copies

    def finish(self, result: Any) -> Any:
        if type(result) is Outcome and not is_tracing():
            for patch in filter(is_patch, jax.tree.leaves(result, is_patch)):
                patch.values = jax.tree.map(_with_own_buffer, patch.values)
        return finish(result, self.heap.objects)


def _with_own_buffer(leaf: Any) -> Any:
    """What is written to a Variable may be the caller's array, which it can change or donate."""
    if isinstance(leaf, np.ndarray) and is_array(leaf):
        return jnp.asarray(leaf.copy())
    return jnp.copy(leaf) if isinstance(leaf, jax.Array) else leaf


def finish(result: Any, objects: Sequence[Any]) -> Any:
    """Replay a call's changes on the objects that it was given, and return its own result."""
    if type(result) is not Outcome:
        return result
    heap = Heap(objects)
    unpacked = heap.unpack(result.result)
    heap.apply(result.changes)
    return unpacked


class Copies:
    """The copies of the caller's NNX objects that a traced function works on."""

    def __init__(self, packed: Any) -> None:
        self.heap = Heap()
        has_patches = loaded_nnx() and any(map(is_patch, jax.tree.leaves(packed, is_patch)))
        self.tree = self.heap.unpack(packed) if has_patches else packed

    def run(self, call: Callable[[], Any]) -> Any:
        """The result of `call`, as an `Outcome` if it took or returned any NNX object."""
        before = self.heap.contents()
        result = call()
        if not before and not holds_objects(result):
            return result
        return Outcome(self.heap.pack(result), self.heap.changes(before))

    def call(self, fn: Callable[..., Any]) -> Any:
        """Run `fn`, where the tree is its `(args, kwargs)`."""
        return self.run(lambda: invoke(fn, *self.tree))

    def arrays(self) -> list[Any]:
        """The arrays that the copies hold now."""
        return [
            array
            for contents in self.heap.contents()
            for arrays in (contents.leaves, *(held for _, held in contents.attributes.values()))
            for array in arrays
        ]


def invoke(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call `fn` converted. If it is a module or its method, the module's copy is called."""
    if OWNER in kwargs:
        kwargs = dict(kwargs)
        owner = kwargs.pop(OWNER)
        fn = MethodType(fn.__func__, owner) if isinstance(fn, MethodType) else owner
    return convert(fn)(*args, **kwargs)
