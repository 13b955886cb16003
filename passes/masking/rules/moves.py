"""Slices, joins and reversals, whose offsets depend on the real lengths."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from anfgrad.ir.axes import dilated
from anfgrad.ir.lengths import Dimension, is_symbolic
from anfgrad.passes.masking.merged import reshaped
from anfgrad.passes.masking.rules.registry import rule
from anfgrad.passes.masking.site import Site, extended, plain


def flipped(site: Site, x: Array, axis: int, length: Dimension) -> Array:
    size = x.shape[axis]
    return site.window(lax.rev(x, [axis]), axis, size - length, size)


def widened(index: Array) -> Array:
    return index.astype(np.int32) if index.dtype.itemsize < 4 else index


@rule("rev")
def _reverse(site: Site, x: Array, *, dimensions: Sequence[int]) -> Array:
    for axis in dimensions:
        x = flipped(site, x, axis, site.result_shape[axis])
    return x


@rule("reshape", "squeeze")
def _reshape(site: Site, x: Array, **params: Any) -> Array:
    if site.equation.op.name == "reshape" and params["dimensions"] is not None:
        raise site.refusal("while it transposes")
    return reshaped(site, x, site.layouts[0], site.equation.result_layout, any(site.active))


@rule("slice")
def _slice(site: Site, x: Array, *, start_indices: Any, strides: Any, **_: Any) -> Array:
    steps, cut = strides or [1] * x.ndim, []
    if any(map(is_symbolic, steps)):
        raise site.refusal("with a stride that varies")
    for axis, (old, new) in enumerate(zip(site.shapes[0], site.result_shape, strict=True)):
        if old != new:
            span = dilated(site.size(new), steps[axis])
            x = site.window(x, axis, start_indices[axis], span)
            x = lax.slice_in_dim(x, 0, span, steps[axis], axis) if steps[axis] > 1 else x
            cut.append(axis)
    return site.guarded(x, cut)


@rule("split")
def _split(site: Site, x: Array, *, sizes: Sequence[Dimension], axis: int) -> Sequence[Array]:
    if not any(map(is_symbolic, sizes)):
        return site.bind(x)
    starts = itertools.accumulate(sizes[:-1], initial=0)
    parts = [site.window(x, axis, start, site.size(size)) for start, size in zip(starts, sizes)]
    layouts = [plain(type.shape) for type in site.equation.outputs]
    guards = [axis] * any(site.active)
    return [site.masked(part, layout, guards) for part, layout in zip(parts, layouts)]


@rule("concatenate")
def _concatenate(site: Site, *parts: Array, dimension: int) -> Array:
    """Each part is written over the padding of the one before it."""
    lengths = [shape[dimension] for shape in site.shapes]
    if not any(map(is_symbolic, lengths[:-1])):
        return site.bind(*parts)[0]
    starts = list(itertools.accumulate(lengths[:-1], initial=0))
    room = max(site.size(start) + site.size(length) for start, length in zip(starts, lengths))
    whole = extended(parts[0], dimension, 0, room - parts[0].shape[dimension])
    for part, start in zip(parts[1:], starts[1:], strict=True):
        whole = lax.dynamic_update_slice_in_dim(whole, part, site.length(start), dimension)
    return site.window(whole, dimension, 0, site.size(site.result_shape[dimension]))


@rule("pad")
def _pad(site: Site, x: Array, fill: Array, *, padding_config: Any) -> Array:
    if any(is_symbolic(between) for *_, between in padding_config):
        raise site.refusal("with gaps that vary")
    moved = [
        axis
        for axis, config in enumerate(padding_config)
        if any(config) and any(map(is_symbolic, (site.shapes[0][axis], *config)))
    ]
    x = site.masked(x, site.layouts[0], moved, fill)
    fixed = [(0, 0, c[2]) if axis in moved else c for axis, c in enumerate(padding_config)]
    x = lax.pad(x, fill, fixed)
    for axis in moved:
        size = site.size(site.result_shape[axis])
        x = site.window(x, axis, -padding_config[axis][0], size, fill)
    return site.guarded(x, None if site.active[1] else moved)


@rule("tile")
def _tile(site: Site, x: Array, *, reps: Sequence[Dimension]) -> Array:
    moved = [i for i, n in enumerate(site.result_shape) if is_symbolic(n) and reps[i] != 1]
    for axis in moved:
        positions = lax.iota(np.int32, site.size(site.result_shape[axis]))
        x = jnp.take(x, positions % site.length(site.shapes[0][axis]), axis, mode="clip")
    (x,) = site.bind(x, reps=tuple(1 if i in moved else n for i, n in enumerate(reps)))
    return site.guarded(x, moved)


@rule("dynamic_slice")
def _dynamic_slice(site: Site, x: Array, *starts: Array, slice_sizes: Any) -> Array:
    x, starts, cut = _with_room(site, x, starts, slice_sizes)
    return site.guarded(site.bind(x, *starts, slice_sizes=site.bucket.shape(slice_sizes))[0], cut)


@rule("dynamic_update_slice")
def _dynamic_update_slice(site: Site, x: Array, update: Array, *starts: Array) -> Array:
    roomy, starts, cut = _with_room(site, x, starts, site.shapes[1])
    if (is_real := site.is_real(site.layouts[1], cut)) is not None:
        update = lax.select(is_real, update, lax.dynamic_slice(roomy, starts, update.shape))
    return cropped(site.bind(roomy, update, *starts)[0], x.shape)


def _with_room(
    site: Site, x: Array, starts: Sequence[Array], sizes: Sequence[Dimension]
) -> tuple[Array, tuple[Array, ...], list[int]]:
    """The operand, the starts as XLA would clamp them unpadded, and the axes that are cut."""
    spare = [whole - size for whole, size in zip(site.shapes[0], sizes, strict=True)]
    clamped = (
        jnp.clip(start, 0, jnp.asarray(site.length(most), start.dtype)).astype(np.int32)
        for start, most in zip(map(widened, starts), spare, strict=True)
    )
    cut = [axis for axis, most in enumerate(spare) if most != 0]
    return with_room_for(site, x, sizes), tuple(clamped), cut


def with_room_for(site: Site, x: Array, sizes: Sequence[Dimension]) -> Array:
    """The first operand, long enough for a padded slice at the last real start."""
    for axis, (whole, size) in enumerate(zip(site.shapes[0], sizes, strict=True)):
        x = extended(x, axis, 0, max(site.size(whole - size) + site.size(size) - x.shape[axis], 0))
    return x


def cropped(x: Array, shape: Sequence[int]) -> Array:
    return x if x.shape == tuple(shape) else lax.slice(x, [0] * x.ndim, shape)
