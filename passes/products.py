"""Writes out the transposes that an accelerator's batched products need, ahead of differentiation.

XLA would add them itself, but in each pass anew: a residual is kept as it is written, so the
backward pass would transpose attention's queries, keys and values a second time.
"""

from collections.abc import Sequence

from jax import Array, lax

from anfgrad.ir import ops
from anfgrad.ir.axes import other_axes
from anfgrad.ir.builder import Builder, rewrite
from anfgrad.ir.graph import Atom, Graph, Node
from anfgrad.ir.importer import apply
from anfgrad.ir.types import is_distributed


def put_batch_axes_first(graph: Graph) -> Graph:
    return rewrite(graph, {"dot_general": [_reordered]}, share=False)


def _reordered(builder: Builder, node: Node) -> Sequence[Atom] | None:
    assert isinstance(node.op, ops.Prim)
    _, batch = node.op.params["dimension_numbers"]
    is_in_order = all(list(axes) == list(range(len(axes))) for axes in batch)
    if is_in_order or any(is_distributed(x.type) for x in node.inputs):
        return None
    return [apply(builder, _with_batch_axes_first, node.inputs, node.source, node.op)]


def _with_batch_axes_first(x: Array, y: Array, op: ops.Prim) -> Array:
    summed, batch = op.params["dimension_numbers"]
    orders = [[*axes, *other_axes(a.ndim, axes)] for a, axes in zip((x, y), batch, strict=True)]
    moved = tuple(tuple(map(order.index, axes)) for order, axes in zip(orders, summed, strict=True))
    leading = tuple(range(len(batch[0])))
    params = {**op.params, "dimension_numbers": (moved, (leading, leading))}
    return op.primitive.bind(*map(lax.transpose, (x, y), orders), **params)  # type: ignore[no-any-return]
