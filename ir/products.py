"""Any `dot_general` as a product of two stacks of matrices, with no last axis moved."""

import math
from collections.abc import Sequence

from jax import Array, lax

from anfgrad.ir import ops
from anfgrad.ir.axes import has_plain_precision, other_axes, restore_order, swapped_precision
from anfgrad.ir.carrier import carry, types_of_values
from anfgrad.ir.graph import Op
from anfgrad.ir.types import Type

# A stack of matrices, its summed axis, and the lengths that its other axis stands for.
_Matrices = tuple[Array, int, list[int]]


def is_of_matrices(op: Op, types: Sequence[Type]) -> bool:
    """And with no dot algorithm, which would tie each operand to its side."""
    if not isinstance(op, ops.Prim) or op.name != "dot_general":
        return False
    (summed, _), (batch, _) = op.params["dimension_numbers"]
    has_both = all(type.ndim - len(batch) > len(summed) > 0 for type in types)
    return has_both and has_plain_precision(**op.params)


def matrix_product(
    x: Array,
    y: Array,
    op: ops.Prim,
    last: Sequence[int] = (-1, -1),
    wanted: int | None = None,
    by_rows: bool = False,
) -> Array:
    """`last` has each operand's contiguous axis.

    The operands change sides if the result's `wanted` last axis comes from the left one. With
    `by_rows`, a left one whose summed axis is not its last is copied so that it is.
    """
    summed, batch = op.params["dimension_numbers"]
    in_order = zip(*sorted(zip(*summed, strict=True)), strict=True)
    sides = list(map(_as_matrices, (x, y), batch, in_order, last))
    precision, stack = op.params["precision"], range(len(batch[0]))
    from_left = range(len(stack), x.ndim - len(summed[0]))
    order = [*range(from_left.stop + len(sides[1][2]))]
    changes_sides = wanted in from_left
    is_turned = by_rows and _is_faster_turned(*sides[:: -1 if changes_sides else 1])
    if changes_sides != is_turned:
        order = [*stack, *order[from_left.stop :], *from_left]
        sides, precision = sides[::-1], swapped_precision(precision)
    (left, i, rows), (right, j, columns) = sides
    if by_rows and i == len(stack):
        left, i = _fenced(left.mT), i + 1
    numbers = ([i], [j]), (stack, stack)
    product = lax.dot_general(left, right, numbers, precision, op.params["preferred_element_type"])
    product = _fenced(product) if is_turned else product
    product = product.reshape(*product.shape[: len(stack)], *rows, *columns)
    return restore_order(product, order)


def _is_faster_turned(left: _Matrices, right: _Matrices) -> bool:
    """Whether fewer elements are copied with the other operand on the left, result included."""
    first, (rows, columns) = left[0].ndim - 2, (math.prod(x[2]) for x in (left, right))
    depth = left[0].shape[left[1]]
    return (
        left[1] == first and rows * columns + columns * depth * (right[1] == first) < rows * depth
    )


def _fenced(x: Array) -> Array:
    """XLA would fold a transpose beside it back into the product."""
    return carry(ops.Fence(), [x], types_of_values([x]))[0]  # type: ignore[no-any-return]


def _as_matrices(x: Array, batch: Sequence[int], summed: Sequence[int], last: int) -> _Matrices:
    free = other_axes(x.ndim, batch, summed)
    groups = (summed, free) if last % x.ndim in free else (free, summed)
    shape = [math.prod(x.shape[axis] for axis in group) for group in groups]
    moved = lax.transpose(x, [*batch, *groups[0], *groups[1]])
    matrices = moved.reshape(*moved.shape[: len(batch)], *shape)
    return matrices, len(batch) + groups.index(summed), [x.shape[axis] for axis in free]
