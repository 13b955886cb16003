"""Gathers and scatters. An index is in bounds by the real length, and a padded one is dropped."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import GatherScatterMode as Mode

from anfgrad.ir.axes import other_axes
from anfgrad.ir.lengths import Dimension, is_symbolic, symbolic_axes
from anfgrad.passes.masking.rules.moves import cropped, widened, with_room_for
from anfgrad.passes.masking.rules.registry import rule
from anfgrad.passes.masking.site import Site

_SUMS = ("scatter-add", "scatter-sub")


def _cut_axes(site: Site, sizes: Sequence[Dimension]) -> list[int]:
    """Those of the operand where a slice is not the whole, and one of the two varies."""
    pairs = enumerate(zip(site.shapes[0], sizes, strict=True))
    return [i for i, (n, size) in pairs if n != size and (is_symbolic(n) or is_symbolic(size))]


def _clamped(site: Site, indices: Array, axes: Sequence[int], sizes: Sequence[Dimension]) -> Array:
    last = [jnp.asarray(site.length(site.shapes[0][i] - sizes[i]), indices.dtype) for i in axes]
    return jnp.clip(indices, 0, jnp.stack(last))


def _dropped(indices: Array, is_kept: Array, x: Array) -> Array:
    return jnp.where(is_kept, indices, np.asarray(max(x.shape), indices.dtype))


@rule("gather")
def _gather(
    site: Site, x: Array, indices: Array, *, dimension_numbers: Any, slice_sizes: Any, **params: Any
) -> Array:
    numbers, mode, is_inside = dimension_numbers, params["mode"], None
    x, indices = with_room_for(site, x, slice_sizes), widened(indices)
    if not set(_cut_axes(site, slice_sizes)).isdisjoint(numbers.start_index_map):
        clamped = _clamped(site, indices, numbers.start_index_map, slice_sizes)
        is_inside = (clamped == indices).all(-1)
        drops = mode is Mode.FILL_OR_DROP
        indices = _dropped(indices, is_inside[..., None], x) if drops else clamped
    changes: dict[str, Any] = {"slice_sizes": site.bucket.shape(slice_sizes)}
    if is_inside is not None or symbolic_axes(site.shapes[1]):
        changes |= {"unique_indices": False, "indices_are_sorted": False}
    (y,) = site.bind(x, indices, **changes)
    if is_inside is not None and mode is Mode.PROMISE_IN_BOUNDS and any(site.active):
        # Out of bounds, JAX reads the nearest entry but gives it no gradient.
        flags = lax.broadcast_in_dim(is_inside, y.shape, other_axes(y.ndim, numbers.offset_dims))
        y = lax.select(flags, y, lax.stop_gradient(y))
    kept = other_axes(x.ndim, numbers.collapsed_slice_dims, numbers.operand_batching_dims)
    whole = [at for at, i in zip(numbers.offset_dims, kept) if slice_sizes[i] == site.shapes[0][i]]
    own = other_axes(y.ndim, numbers.offset_dims)
    batched = [own[i] for i in numbers.start_indices_batching_dims]
    return site.guarded(y, other_axes(y.ndim, whole, batched))


@rule(*_SUMS, "scatter", "scatter-mul", "scatter-min", "scatter-max")
def _scatter(
    site: Site, x: Array, indices: Array, updates: Array, *, dimension_numbers: Any, **params: Any
) -> Array:
    numbers, is_sum = dimension_numbers, site.equation.op.name in _SUMS
    kept = other_axes(x.ndim, numbers.inserted_window_dims, numbers.operand_batching_dims)
    window = dict(zip(kept, numbers.update_window_dims, strict=True))
    sizes = [site.shapes[2][window[i]] if i in window else 1 for i in range(x.ndim)]
    cut, roomy = _cut_axes(site, sizes), with_room_for(site, x, sizes)
    listed = other_axes(indices.ndim - 1, numbers.scatter_indices_batching_dims)
    indices, changes = widened(indices), dict[str, Any]()
    is_kept = site.is_real(site.layouts[1], listed)
    if not set(cut).isdisjoint(numbers.scatter_dims_to_operand_dims) or is_kept is not None:
        if not numbers.scatter_dims_to_operand_dims:
            raise site.refusal("with no indices")
        clamped = _clamped(site, indices, numbers.scatter_dims_to_operand_dims, sizes)
        is_inside = (clamped == indices).all(-1, keepdims=True) | (params["mode"] is Mode.CLIP)
        indices = _dropped(clamped, is_inside if is_kept is None else is_inside & is_kept, roomy)
        changes = {"mode": Mode.FILL_OR_DROP, "indices_are_sorted": False}
    overhanging = [window[i] for i in cut if is_symbolic(sizes[i])]
    updates = site.masked(updates, site.layouts[2], overhanging if is_sum else None, 1 - is_sum)
    if overhanging and any(site.shapes[1][i] != 1 for i in listed):
        if not is_sum:
            raise site.refusal("with several slices whose length varies")
        changes["unique_indices"] = False
    (y,) = site.bind(roomy, indices, updates, **changes)
    if overhanging and not is_sum:
        real = site.masked(jnp.ones(updates.shape, np.int32), site.layouts[2], overhanging)
        mode = changes.get("mode", params["mode"])
        hits = lax.scatter_add(jnp.zeros(y.shape, np.int32), indices, real, numbers, mode=mode)
        y = lax.select(hits > 0, y, roomy)
    return cropped(y, x.shape)
