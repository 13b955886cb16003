"""Reductions over whole axes, and cumulative sums."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from anfgrad.ad.rules.common import all_real, cast
from anfgrad.ad.rules.registry import define
from anfgrad.ir.axes import other_axes, restore_order


def _broadcast_back(reduced: Array, x: Array, axes: Sequence[int]) -> Array:
    return lax.broadcast_in_dim(reduced, x.shape, other_axes(x.ndim, axes))


def _extremum(ct: Array, out: Array, x: Array, *, axes: Sequence[int], **_: Any) -> Array:
    """Ties share equally."""
    is_extreme = x == _broadcast_back(out, x, axes)
    # A 16-bit float cannot count far.
    counting_dtype = x.dtype if x.dtype.itemsize >= 4 else jnp.float32
    ties = lax.reduce_sum(cast(is_extreme, counting_dtype), axes)
    share = cast(cast(ct, counting_dtype) / ties, x.dtype)
    return _broadcast_back(share, x, axes) * cast(is_extreme, x.dtype)


def _product_of_others(rows: Array) -> Array:
    """For each element, the product of the rest of its row. Dividing would fail at a zero."""
    axis = rows.ndim - 1
    one = lax.full((), 1, rows.dtype)
    untouched = [(0, 0, 0)] * axis
    before = lax.cumprod(lax.pad(rows, one, [*untouched, (1, -1, 0)]), axis)
    after = lax.cumprod(lax.pad(rows, one, [*untouched, (-1, 1, 0)]), axis, reverse=True)
    return before * after


def _product(ct: Array, out: Array, x: Array, *, axes: Sequence[int], **_: Any) -> Array:
    order = [*other_axes(x.ndim, axes), *axes]
    moved = lax.transpose(x, order)
    rows = lax.reshape(moved, (*ct.shape, math.prod(x.shape[axis] for axis in axes)))
    others = restore_order(lax.reshape(_product_of_others(rows), moved.shape), order)
    return _broadcast_back(ct, x, axes) * others


define(lax.reduce_sum_p, lambda ct, out, x, *, axes, **_: _broadcast_back(ct, x, axes))
define(lax.reduce_max_p, _extremum, covers=all_real)
define(lax.reduce_min_p, _extremum, covers=all_real)
define(lax.reduce_prod_p, _product)
define(lax.cumsum_p, lambda ct, out, x, *, axis, reverse: lax.cumsum(ct, axis, not reverse))
