"""Bounds the scores in each tile at run time, from the mask's graph and its data."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from anfgrad.ir.attention import Attention, masks
from anfgrad.ir.attention.intervals import Interval, intervals

# Rounding lets a product exceed the product of its operands' norms.
_SLACK = 1.05


def ceilings(op: Attention, tile: Sequence[int], operands: Sequence[Array]) -> Array:
    """The most that a score can be in each tile, as a finite number. Batch axes may broadcast."""
    rows, columns = tile[-2:]
    high = masks.ceilings(op, rows, columns, product=np.nan)[(None,) * (len(tile) - 2)]
    # An additive mask excludes a tile only once the products are known to be small enough.
    if masks.reads_a_mask(op) or np.any(masks.excluded_tiles(op, rows, columns) & np.isnan(high)):
        found = _from_data(op, tile, operands)
    else:
        found = jnp.asarray(high.astype(op.wide))
    return jnp.nan_to_num(found, nan=float(np.finfo(op.wide).max))


def _from_data(op: Attention, tile: Sequence[int], operands: Sequence[Array]) -> Array:
    queries, keys = (jnp.square(x.astype(op.wide)).sum(-1) for x in operands[:2])
    norms = _ranges(queries[..., None], tile).high * _ranges(keys[..., None, :], tile).high
    most = (_SLACK * jnp.sqrt(norms)).astype(op.score.param_types[0].dtype)
    params = [Interval(-most, most), *(_ranges(x, tile) for x in operands[3:])]
    spans = list(map(masks.spans, op.shape, tile))
    for axis, ends in enumerate(spans):
        shape = (-1, *[1] * (len(tile) - axis - 1))
        params.append(Interval(*(end.reshape(shape).astype(np.int32) for end in ends)))
    high = intervals(op.score, params, jnp)[op.score.outputs[0]].high.astype(op.wide)
    return jnp.broadcast_to(high, [len(starts) for starts, _ in spans])


def _ranges(x: Array, tile: Sequence[int]) -> Interval:
    """The least and the greatest element in each tile."""
    sizes = list(map(min, x.shape, tile))
    for axis, (n, size) in enumerate(zip(x.shape, sizes, strict=True)):
        if n % size:
            ends = (0, n - n % size), (n - size, n)
            x = lax.concatenate([lax.slice_in_dim(x, *end, axis=axis) for end in ends], axis)
    x = x.reshape([m for n, size in zip(x.shape, sizes, strict=True) for m in (n // size, size)])
    within = range(1, x.ndim, 2)
    return Interval(x.min(within), x.max(within))
