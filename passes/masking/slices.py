"""Makes slices of the gathers that JAX writes for `x[:, 1:]` whenever a length is symbolic.

As gathers they would be slower, and would hide their axes from the passes that follow.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from anfgrad.ir import ops
from anfgrad.ir.axes import other_axes
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Atom, Graph, Node, is_scalar
from anfgrad.ir.lengths import Bucket, Dimension
from anfgrad.passes.simplify.table import producer, setting


class _Progression(NamedTuple):
    start: Dimension
    step: Dimension = 0


def with_slices(graph: Graph, bucket: Bucket) -> Graph:
    if "gather" not in graph.features:
        return graph
    builder = Builder({"gather": [functools.partial(_as_slice, bucket)]}, share=False)
    for node in graph.nodes:
        builder.copy(node)
    return builder.finish_like(graph)


def _as_slice(bucket: Bucket, builder: Builder, node: Node) -> Sequence[Atom] | None:
    (x, indices), numbers, op = node.inputs, setting(node, "dimension_numbers"), node.op
    given = _starts(builder, indices, numbers.start_index_map)
    if given is None or numbers.operand_batching_dims:
        return None
    # With several indices, one axis has a stride, and each index gives a row where that axis was.
    strided = [axis for axis, start in given.items() if start.step]
    dropped = tuple(axis for axis in numbers.collapsed_slice_dims if axis not in strided)
    kept = other_axes(x.type.ndim, dropped)
    rows = [kept[i] for i in other_axes(len(kept), numbers.offset_dims)]
    if rows != strided or len(kept) != node.outputs[0].type.ndim:
        return None
    sizes = [
        indices.type.shape[0] if i in rows else n
        for i, n in enumerate(setting(node, "slice_sizes"))
    ]
    starts, steps = zip(*(given.get(axis, _Progression(0)) for axis in range(len(sizes))))
    strides = tuple(step or 1 for step in steps)
    limits = tuple(a + (n - 1) * step + 1 for a, n, step in zip(starts, sizes, strides))
    spare = (whole - limit for whole, limit in zip(x.type.shape, limits, strict=True))
    if any(bucket.bounds(n)[0] < 0 for n in (*starts, *spare, *(n - 1 for n in sizes))):
        return None
    assert isinstance(op, ops.Prim)
    params = {"start_indices": starts, "limit_indices": limits, "strides": strides}
    cut, whole = ops.Prim.of(lax.slice_p, params, op.context), x.type.update(shape=tuple(sizes))
    result = builder.emit(cut, [x], [whole], node.source)
    if not dropped:
        return result
    squeeze = ops.Prim.of(lax.squeeze_p, {"dimensions": dropped}, op.context)
    return builder.emit(squeeze, result, [node.outputs[0].type], node.source)


def _starts(builder: Builder, indices: Atom, axes: Sequence[int]) -> dict[int, _Progression] | None:
    joined = producer(builder, indices, "concatenate")
    is_by_axis = joined and setting(joined, "dimension") == indices.type.ndim - 1
    columns = joined.inputs if joined and is_by_axis else [indices]
    if indices.type.ndim > 2 or len(columns) != len(axes):
        return None
    found = dict(zip(axes, (_progression(builder, column) for column in columns), strict=True))
    rising = {axis: x for axis, x in found.items() if x and type(x.step) is int and x.step >= 0}
    return rising if len(rising) == len(axes) else None


def _progression(builder: Builder, atom: Atom) -> _Progression | None:
    """Integers that are `start + step * i` at each index `i` of their first axis."""
    if (node := builder.producer.get(atom)) is None:
        is_integer = is_scalar(atom) and atom.type.dtype.kind == "i"
        return _Progression(int(atom.scalar)) if is_integer else None  # type: ignore[union-attr]
    name = node.op.name
    if atom.type.dtype not in (np.int32, np.int64):
        return None
    if name == "dim_as_value":
        return _Progression(setting(node, "dim"))
    if name == "iota" and setting(node, "dimension") == 0:
        return _Progression(0, 1)
    keeps_first = name == "broadcast_in_dim" and setting(node, "broadcast_dimensions") in ((), (0,))
    if name in ("copy", "convert_element_type", "add", "mul") or keeps_first:
        if any(x.type.shape[:1] not in ((), atom.type.shape[:1]) for x in node.inputs):
            return None
        a, *others = (_progression(builder, x) for x in node.inputs)
        b = others[0] if others else a
        if a is None or b is None or (name == "mul" and a.step != 0 != b.step):
            return None
        if name == "mul":
            return _Progression(a.start * b.start, a.start * b.step + a.step * b.start)
        return _Progression(a.start + b.start, a.step + b.step) if name == "add" else a
    return None
