"""`dot_general`. Each operand's cotangent is one more product, of `ct` and the other operand."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import Array, lax

from anfgrad.ad.rules.common import cast
from anfgrad.ad.rules.registry import define
from anfgrad.ir.axes import has_plain_precision, other_axes, restore_order, swapped_precision


class _Side(NamedTuple):
    """One operand, and the part that each of its axes plays."""

    array: Array
    batch: Sequence[int]
    contracted: Sequence[int]
    free: Sequence[int]
    free_in_result: Sequence[int]


def _sides(x: Array, y: Array, dimension_numbers: Any) -> list[_Side]:
    sides = []
    position = len(dimension_numbers[1][0])
    for array, contracted, batch in zip((x, y), *dimension_numbers, strict=True):
        free = other_axes(array.ndim, batch, contracted)
        sides.append(_Side(array, batch, contracted, free, range(position, position + len(free))))
        position += len(free)
    return sides


def _transpose_cost(axes: list[int]) -> tuple[bool, bool]:
    """No transpose is best. Next is one that leaves the last axis in place, and so moves rows."""
    return axes != sorted(axes), axes[-1:] != [len(axes) - 1]


def _cotangent(ct: Array, own: _Side, other: _Side, precision: Any, result_dtype: Any) -> Array:
    """`precision` is in the order (own, other), and `ct` takes the place of `own`."""
    ct_batch = sorted(range(len(own.batch)), key=own.batch.__getitem__)
    other_batch = [other.batch[i] for i in ct_batch]
    from_other = [axis for _, axis in sorted(zip(other.contracted, own.contracted, strict=True))]

    # A product's axes are the batch, then what is left of its left side, then of its right side.
    ct_first = [*sorted(own.batch), *own.free, *from_other]
    ct_last = [*sorted(own.batch), *from_other, *own.free]
    axes = min(ct_first, ct_last, key=_transpose_cost)
    if axes is ct_first:
        numbers = (other.free_in_result, other.free), (ct_batch, other_batch)
        product = lax.dot_general(ct, other.array, numbers, precision, result_dtype)
    else:
        numbers = (other.free, other.free_in_result), (other_batch, ct_batch)
        product = lax.dot_general(
            other.array, ct, numbers, swapped_precision(precision), result_dtype
        )
    return restore_order(cast(product, own.array.dtype), axes)


def _left(ct: Array, out: Array, x: Array, y: Array, **params: Any) -> Array:
    left, right = _sides(x, y, params["dimension_numbers"])
    return _cotangent(ct, left, right, params["precision"], params["preferred_element_type"])


def _right(ct: Array, out: Array, x: Array, y: Array, **params: Any) -> Array:
    left, right = _sides(x, y, params["dimension_numbers"])
    precision = swapped_precision(params["precision"])
    return _cotangent(ct, right, left, precision, params["preferred_element_type"])


define(lax.dot_general_p, _left, _right, covers=has_plain_precision)
