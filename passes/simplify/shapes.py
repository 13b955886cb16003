"""No-op and back-to-back casts, reshapes, transposes, broadcasts, tiles and reductions."""

import operator

import jax.numpy as jnp
from jax import lax

from anfgrad.ir.axes import other_axes
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Atom, Node
from anfgrad.ir.importer import apply
from anfgrad.ir.types import size
from anfgrad.passes.simplify.table import producer, rewrites_primitive, setting

_REDUCE = {
    "reduce_sum": lax.reduce_sum,
    "reduce_max": lax.reduce_max,
    "reduce_min": lax.reduce_min,
    "reduce_and": lax.reduce_and,
    "reduce_or": lax.reduce_or,
}


def _is_reshape(node: Node | None) -> bool:
    if node is None or node.op.name not in ("reshape", "squeeze", "broadcast_in_dim"):
        return False
    if node.op.name == "reshape":
        return setting(node, "dimensions") is None
    if node.op.name == "broadcast_in_dim":
        axes = list(setting(node, "broadcast_dimensions"))
        if axes != sorted(axes):  # It transposes too.
            return False
    return size(node.inputs[0].type) == size(node.outputs[0].type) > 0


@rewrites_primitive("convert_element_type")
def merge_casts(builder: Builder, node: Node, x: Atom) -> Atom | None:
    dtype = node.outputs[0].type.dtype
    if setting(node, "sharding") is not None:
        return None
    if x.type.dtype == dtype:
        return x
    inner = producer(builder, x, "convert_element_type")
    if inner is None or not _is_widening(inner.inputs[0].type.dtype, x.type.dtype):
        return None
    return apply(builder, lax.convert_element_type, inner.inputs, node.source, dtype)


def _is_widening(old: jnp.dtype, new: jnp.dtype) -> bool:
    if new not in (jnp.float32, jnp.float64) or not jnp.issubdtype(old, jnp.floating):
        return False
    return bool(old.itemsize < new.itemsize)


@rewrites_primitive("reshape", "squeeze", "broadcast_in_dim")
def merge_reshapes(builder: Builder, node: Node, x: Atom, *_: Atom) -> Atom | None:
    shape = node.outputs[0].type.shape
    if not _is_reshape(node):
        return None
    if x.type.shape == shape:
        return x
    inner = builder.producer.get(x)
    if inner is None or not _is_reshape(inner):
        return None
    return apply(builder, lax.reshape, inner.inputs, node.source, shape)


@rewrites_primitive("transpose")
def merge_transposes(builder: Builder, node: Node, x: Atom) -> Atom | None:
    order = tuple(setting(node, "permutation"))
    if order == tuple(sorted(order)):
        return x
    if inner := producer(builder, x, "transpose"):
        order = tuple(setting(inner, "permutation")[axis] for axis in order)
        return apply(builder, lax.transpose, inner.inputs, node.source, order)
    return None


@rewrites_primitive("broadcast_in_dim")
def merge_broadcasts(builder: Builder, node: Node, x: Atom) -> Atom | None:
    inner = producer(builder, x, "broadcast_in_dim")
    if inner is None:
        return None
    outer_axes = setting(node, "broadcast_dimensions")
    axes = tuple(outer_axes[axis] for axis in setting(inner, "broadcast_dimensions"))
    shape = node.outputs[0].type.shape
    return apply(builder, lax.broadcast_in_dim, inner.inputs, node.source, shape, axes)


@rewrites_primitive("tile")
def merge_tiles(builder: Builder, node: Node, x: Atom) -> Atom | None:
    repeats = tuple(setting(node, "reps"))
    if all(count == 1 for count in repeats):
        return x
    if inner := producer(builder, x, "tile"):
        repeats = tuple(map(operator.mul, repeats, setting(inner, "reps")))
        return apply(builder, lax.tile, inner.inputs, node.source, repeats)
    return None


@rewrites_primitive(*_REDUCE)
def drop_trivial_reduction(builder: Builder, node: Node, x: Atom) -> Atom | None:
    if any(x.type.shape[axis] != 1 for axis in setting(node, "axes")):
        return None
    return apply(builder, lax.reshape, [x], node.source, node.outputs[0].type.shape)


@rewrites_primitive("reduce_sum", "reduce_and", "reduce_or")
def merge_reductions(builder: Builder, node: Node, x: Atom) -> Atom | None:
    """Not for `max` and `min`: two of them share out a tie's gradient differently from one."""
    inner = producer(builder, x, node.op.name)
    if inner is None or not builder.is_read_once(x):
        return None
    if jnp.issubdtype(x.type.dtype, jnp.floating) and x.type.dtype.itemsize < 4:
        return None
    first = setting(inner, "axes")
    left = other_axes(inner.inputs[0].type.ndim, first)
    axes = tuple(sorted([*first, *(left[axis] for axis in setting(node, "axes"))]))
    return apply(builder, _REDUCE[node.op.name], inner.inputs, node.source, axes)


@rewrites_primitive("slice")
def drop_whole_slice(builder: Builder, node: Node, x: Atom) -> Atom:
    return x


@rewrites_primitive("concatenate")
def drop_lone_concatenate(builder: Builder, node: Node, x: Atom, *_: Atom) -> Atom:
    return x
