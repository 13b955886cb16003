"""Spells matrix products in the forms that XLA's CPU back end runs fastest.

XLA brings a product with several summed or free axes into one fixed form, by transposes. It fuses
the operands' elementwise producers into those, where they run at a stride and unvectorised. Its
matrix kernels can read either operand transposed, so no transpose needs to move the last axis.
"""

import math
from collections.abc import Sequence

from jax import Array, lax

from anfgrad.ir import ops
from anfgrad.ir.builder import Builder, map_graphs, memoised
from anfgrad.ir.cost import matmul_flops
from anfgrad.ir.graph import Atom, Graph, Node
from anfgrad.ir.importer import apply
from anfgrad.ir.types import is_distributed

_FEWEST_FLOPS = 2**20


def with_fast_products(graph: Graph) -> Graph:
    @memoised
    def rebuild(graph: Graph) -> Graph:
        if "dot_general" not in graph.features:
            return graph
        # The axis that is contiguous before a value's transpose, or will be after it.
        comes_last: dict[Atom, int] = {}
        goes_last: dict[Atom, int] = {}
        for node in graph.nodes:
            if isinstance(node.op, ops.Prim) and node.op.name == "transpose":
                order = node.op.params["permutation"]
                comes_last[node.outputs[0]] = order.index(len(order) - 1)
                goes_last[node.inputs[0]] = order[-1]
        builder = Builder(share=False)
        for node in graph.nodes:
            if not _is_large_product(node):
                builder.copy(node, map_graphs(node.op, rebuild))
                continue
            (result,) = node.outputs
            last = [comes_last.get(x, x.type.ndim - 1) for x in node.inputs]
            static = node.op, tuple(last), result.type.shape, goes_last.get(result)
            product = apply(builder, _product, builder.read(node.inputs), node.source, *static)
            builder.replace([result], [product])
        return builder.finish_like(graph)

    return rebuild(graph)


def _is_large_product(node: Node) -> bool:
    """Of two stacks of matrices, and with no dot algorithm, which would tie each to its side."""
    op = node.op
    if not isinstance(op, ops.Prim) or op.name != "dot_general":
        return False
    (summed, _), (batch, _) = op.params["dimension_numbers"]
    return (
        matmul_flops(node) >= _FEWEST_FLOPS
        and all(x.type.ndim - len(batch) > len(summed) > 0 for x in node.inputs)
        and not any(is_distributed(x.type) for x in node.inputs)
        and isinstance(op.params["precision"], tuple | None)
    )


def _product(
    x: Array, y: Array, op: ops.Prim, last: Sequence[int], shape: Sequence[int], wanted: int | None
) -> Array:
    """The operands change sides if the result's `wanted` last axis comes from the left one."""
    summed, batch = op.params["dimension_numbers"]
    summed = zip(*sorted(zip(*summed, strict=True)), strict=True)
    sides = list(map(_as_matrices, (x, y), batch, summed, last))
    precision, stack = op.params["precision"], range(len(batch[0]))
    from_left = range(len(stack), x.ndim - len(op.params["dimension_numbers"][0][0]))
    order = [*range(len(shape))]
    if wanted in from_left:
        order = [*stack, *order[from_left.stop :], *from_left]
        sides, precision = sides[::-1], precision and precision[::-1]
    (left, i), (right, j) = sides
    numbers = ([i], [j]), (stack, stack)
    product = lax.dot_general(left, right, numbers, precision, op.params["preferred_element_type"])
    product = product.reshape([shape[axis] for axis in order])
    return lax.transpose(product, [order.index(axis) for axis in range(len(shape))])


def _as_matrices(
    x: Array, batch: Sequence[int], summed: Sequence[int], last: int
) -> tuple[Array, int]:
    """A stack of matrices, and its summed axis."""
    free = [axis for axis in range(x.ndim) if axis not in (*batch, *summed)]
    groups = (summed, free) if last in free else (free, summed)
    shape = [math.prod(x.shape[axis] for axis in group) for group in groups]
    moved = lax.transpose(x, [*batch, *groups[0], *groups[1]])
    return moved.reshape(*moved.shape[: len(batch)], *shape), len(batch) + groups.index(summed)
