"""Sums, maxima and minima over sliding windows."""

from collections.abc import Sequence
from typing import Any

from jax import Array, lax
from jax.extend.core import Primitive

from anfgrad.ad.rules.common import all_real, pad_with_zeros, reverse_window_padding, zeros_like
from anfgrad.ad.rules.registry import Pullback, define
from anfgrad.ir.axes import dilated


def _is_undilated(params: dict[str, Any]) -> bool:
    return all(step == 1 for step in (*params["base_dilation"], *params["window_dilation"]))


def _repeat(x: Array, counts: Sequence[int]) -> Array:
    pairs = list(zip(x.shape, counts, strict=True))
    copies = lax.broadcast_in_dim(x, [n for pair in pairs for n in pair], range(0, 2 * x.ndim, 2))
    return lax.reshape(copies, [size * count for size, count in pairs])


def _sum(ct: Array, out: Array, x: Array, **params: Any) -> Array:
    if 0 in (ct.size, x.size):
        return zeros_like(x)
    window, strides = params["window_dimensions"], params["window_strides"]
    starts = [before for before, _ in params["padding"]]

    if _is_undilated(params) and window == strides:
        # The windows abut, so each element is in one at most, and there is nothing to add up.
        blocks = _repeat(ct, window)
        edges = zip(starts, x.shape, blocks.shape, strict=True)
        return pad_with_zeros(blocks, [(-start, size + start - n, 0) for start, size, n in edges])

    padding = map(
        reverse_window_padding,
        map(dilated, x.shape, params["base_dilation"]),
        map(dilated, window, params["window_dilation"]),
        map(dilated, ct.shape, strides),
        starts,
    )
    config = [(*edges, stride - 1) for edges, stride in zip(padding, strides, strict=True)]
    return lax.reduce_window(
        pad_with_zeros(ct, config),
        0,
        lax.add,
        window,
        window_strides=params["base_dilation"],
        padding="VALID",
        window_dilation=params["window_dilation"],
    )


def _extremum(beats_or_ties: Primitive) -> Pullback:
    """In a tie, the window's first element takes all, as in JAX."""

    def pullback(ct: Array, out: Array, x: Array, **params: Any) -> Any:
        return lax.select_and_scatter_add_p.bind(
            ct,
            x,
            select_prim=beats_or_ties,
            window_dimensions=params["window_dimensions"],
            window_strides=params["window_strides"],
            padding=params["padding"],
        )

    return pullback


def _covers_extremum(x: Any, **params: Any) -> bool:
    return all_real(x) and _is_undilated(params)


define(lax.reduce_window_sum_p, _sum)
define(lax.reduce_window_max_p, _extremum(lax.ge_p), covers=_covers_extremum)
define(lax.reduce_window_min_p, _extremum(lax.le_p), covers=_covers_extremum)
