"""Slices, gathers and scatters. Their rules read the indices, and only the shapes of the rest."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from anfgrad.ad.rules.common import keep_where, pad_with_zeros, unchanged, zeros_like
from anfgrad.ad.rules.registry import define
from anfgrad.ir.axes import dilated, other_axes


def _slice(
    ct: Array,
    out: Array,
    x: Array,
    *,
    start_indices: Sequence[int],
    strides: Sequence[int] | None,
    **_: Any,
) -> Array:
    axes = zip(start_indices, strides or [1] * x.ndim, x.shape, ct.shape, strict=True)
    return pad_with_zeros(
        ct,
        [(start, size - start - dilated(n, stride), stride - 1) for start, stride, size, n in axes],
    )


def _write(x: Array, window: Array, starts: Sequence[Array]) -> Array:
    # The primitives clamp a negative start to 0. It must not be counted from the end again.
    return lax.dynamic_update_slice(x, window, starts, allow_negative_indices=False)


def _read(x: Array, shape: Sequence[int], starts: Sequence[Array]) -> Array:
    return lax.dynamic_slice(x, starts, shape, allow_negative_indices=False)


def _index_promises(params: dict[str, Any]) -> dict[str, Any]:
    """With the same mode, an index out of bounds is clipped or dropped in both directions."""
    return {name: params[name] for name in ("indices_are_sorted", "unique_indices", "mode")}


def _takes_one_of_each_row(x: Array, taken: Array, numbers: lax.GatherDimensionNumbers) -> bool:
    """As a cross-entropy takes each label's logit, with `take_along_axis`."""
    if len(numbers.start_index_map) != 1 or numbers.start_index_map != numbers.collapsed_slice_dims:
        return False
    rows, index_rows = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    count = math.prod(x.shape[axis] for axis in rows)
    in_order = list(rows) == sorted(rows) and list(index_rows) == sorted(index_rows)
    return in_order and taken.size == count == x.size // x.shape[numbers.start_index_map[0]]


def _one_hot(ct: Array, x: Array, indices: Array, axis: int, mode: Any) -> Array:
    """This fuses into its readers. A scatter would need all of `x`'s shape in memory, and twice."""
    rows = other_axes(x.ndim, [axis])

    def along_rows(a: Array) -> Array:
        return lax.broadcast_in_dim(a.reshape([x.shape[i] for i in rows]), x.shape, rows)

    if indices.dtype.itemsize < 4:  # It may be too narrow to count a row.
        indices = indices.astype(np.int32)
    if mode == lax.GatherScatterMode.CLIP:
        indices = jnp.clip(indices, 0, x.shape[axis] - 1)
    is_taken = lax.broadcasted_iota(indices.dtype, x.shape, axis) == along_rows(indices)
    return keep_where(is_taken, along_rows(ct))


def _gathered(ct: Array, out: Array, x: Array, indices: Array, **params: Any) -> Array:
    if 0 in (ct.size, x.size):
        return zeros_like(x)
    gathered = params["dimension_numbers"]
    if _takes_one_of_each_row(x, ct, gathered):
        return _one_hot(ct, x, indices, gathered.start_index_map[0], params["mode"])
    # The two kinds of dimension numbers hold the same five things, under other names.
    numbers = lax.ScatterDimensionNumbers(*gathered)
    return lax.scatter_add(zeros_like(x), indices, ct, numbers, **_index_promises(params))


def _scattered(
    ct: Array, out: Array, x: Array, indices: Array, updates: Array, **params: Any
) -> Array:
    if 0 in (ct.size, updates.size):
        return zeros_like(updates)
    numbers = lax.GatherDimensionNumbers(*params["dimension_numbers"])
    window_axes = other_axes(x.ndim, numbers.collapsed_slice_dims + numbers.operand_batching_dims)
    sizes = [1] * x.ndim
    for axis, update_axis in zip(window_axes, numbers.offset_dims, strict=True):
        sizes[axis] = updates.shape[update_axis]
    return lax.gather(ct, indices, numbers, sizes, fill_value=0, **_index_promises(params))


define(lax.slice_p, _slice)
define(lax.dynamic_slice_p, lambda ct, out, x, *starts, **_: _write(zeros_like(x), ct, starts))
define(
    lax.dynamic_update_slice_p,
    lambda ct, out, x, update, *starts: _write(ct, zeros_like(update), starts),
    lambda ct, out, x, update, *starts: _read(ct, update.shape, starts),
)
define(lax.gather_p, _gathered)
define(lax.scatter_add_p, unchanged, None, _scattered)
define(lax.scatter_sub_p, unchanged, None, lambda *args, **params: -_scattered(*args, **params))
