"""Operations that move or repeat elements. They are linear, so their rules read only shapes."""

from collections.abc import Sequence
from typing import Any

from jax import Array, lax

from anfgrad.ad.rules.common import keep_where, pad_with_zeros
from anfgrad.ad.rules.registry import Pullback, define, define_variadic
from anfgrad.ir.axes import other_axes, restore_order

PaddingConfig = Sequence[tuple[int, int, int]]


def _reshape(
    ct: Array, out: Array, x: Array, *, dimensions: Sequence[int] | None, **_: Any
) -> Array:
    order = range(x.ndim) if dimensions is None else dimensions
    return restore_order(lax.reshape(ct, [x.shape[axis] for axis in order]), order)


def _broadcast_in_dim(
    ct: Array, out: Array, x: Array, *, broadcast_dimensions: Sequence[int], **_: Any
) -> Array:
    source_of = {
        target: source
        for source, target in enumerate(broadcast_dimensions)
        if x.shape[source] == ct.shape[target]
    }
    repeated = [axis for axis in other_axes(ct.ndim, source_of) if ct.shape[axis] != 1]
    total = lax.reduce_sum(ct, repeated) if repeated else ct
    sources = [source_of[target] for target in sorted(source_of)]
    if sources != sorted(sources):
        total = restore_order(lax.reshape(total, [x.shape[axis] for axis in sources]), sources)
    return lax.reshape(total, x.shape)


def _tile(ct: Array, out: Array, x: Array, *, reps: Sequence[int]) -> Array:
    copies = lax.reshape(ct, [size for pair in zip(reps, x.shape, strict=True) for size in pair])
    return lax.reduce_sum(copies, range(0, copies.ndim, 2))


def _concatenate(operand: int) -> Pullback:
    def pullback(ct: Array, out: Array, *pieces: Array, dimension: int) -> Array:
        start = sum(piece.shape[dimension] for piece in pieces[:operand])
        return lax.slice_in_dim(ct, start, start + pieces[operand].shape[dimension], axis=dimension)

    return pullback


def _stack(operand: int) -> Pullback:
    return lambda ct, out, *rows, axis: lax.index_in_dim(ct, operand, axis, keepdims=False)


def _padded_operand(
    ct: Array, out: Array, x: Array, value: Array, *, padding_config: PaddingConfig
) -> Array:
    if any(before < 0 or after < 0 for before, after, _ in padding_config):
        cropped = [(max(-before, 0), max(-after, 0), 0) for before, after, _ in padding_config]
        ct = pad_with_zeros(ct, cropped)
    starts = [max(before, 0) for before, _, _ in padding_config]
    ends = [n - max(after, 0) for n, (_, after, _) in zip(ct.shape, padding_config, strict=True)]
    return lax.slice(ct, starts, ends, [between + 1 for _, _, between in padding_config])


def _padding_value(
    ct: Array, out: Array, x: Array, value: Array, *, padding_config: PaddingConfig
) -> Array:
    is_padding = lax.pad(lax.full(x.shape, False), True, padding_config)
    return lax.reduce_sum(keep_where(is_padding, ct), range(ct.ndim))


define(lax.reshape_p, _reshape)
define(lax.squeeze_p, lambda ct, out, x, **_: lax.reshape(ct, x.shape))
define(lax.transpose_p, lambda ct, out, x, *, permutation: restore_order(ct, permutation))
define(lax.rev_p, lambda ct, out, x, *, dimensions: lax.rev(ct, dimensions))
define(lax.broadcast_in_dim_p, _broadcast_in_dim)
define(lax.tile_p, _tile)
define_variadic(lax.concatenate_p, _concatenate)
define(lax.split_p, lambda cts, outs, x, *, axis, **_: lax.concatenate(cts, axis))
define_variadic(lax.stack_p, _stack)
define(lax.unstack_p, lambda cts, outs, x, *, axis: lax.stack(cts, axis))
define(lax.pad_p, _padded_operand, _padding_value)
