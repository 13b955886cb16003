"""The loops over an attention's tiles, and what each tile reads.

A block of queries takes its tiles in the order of how high their scores can be. It stops once the
rest are so far below every row's peak that their weights would be zero. So a row with no visible
key, whose peak is the fill itself, takes every tile, and no mask is assumed to be strong.
"""

import itertools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from anfgrad.backend_xla.rewrites.attention.ceilings import ceilings
from anfgrad.ir.attention import Attention
from anfgrad.ir.attention.tiling import Band, Tiling
from anfgrad.ir.evaluator import pointwise

T = TypeVar("T")
Axes = Sequence[int | None]


class Window(NamedTuple):
    """Along each axis of the scores. A last tile that would overhang starts earlier."""

    wanted: tuple[Any, ...]  # Where it should start: what lies before that is another tile's.
    sizes: tuple[int, ...]


class Tiles:
    def __init__(self, op: Attention, tiled: Tiling, inputs: Sequence[Array]) -> None:
        self.op, self.tiled, self.inputs = op, tiled, inputs
        self.overhangs = [n % size != 0 for n, size in zip(op.shape, tiled.tile, strict=True)]
        self.overhangs[-1] &= not tiled.bands
        self.lowest = np.finfo(op.wide).min
        self.ceilings = (
            None if tiled.bands else ceilings(op, tiled.tile, inputs[: len(op.operands)])
        )

    def start(self, window: Window, axis: int) -> Any:
        last = self.op.shape[axis] - window.sizes[axis]
        wanted = window.wanted[axis]
        return jnp.minimum(wanted, last) if self.overhangs[axis] else wanted

    def place(self, x: Array, axes: Axes, window: Window) -> tuple[list[Any], list[int]]:
        """The starts and lengths of the window, in an array that has these of the scores' axes."""
        spans = [
            (np.int32(0), n)
            if axis is None or n <= window.sizes[axis]
            else (self.start(window, axis), window.sizes[axis])
            for n, axis in zip(x.shape, axes, strict=True)
        ]
        return [start for start, _ in spans], [n for _, n in spans]

    def cut(self, x: Array, axes: Axes, window: Window) -> Array:
        starts, sizes = self.place(x, axes, window)
        if tuple(sizes) == x.shape:
            return x
        return lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)

    def put(self, whole: Array, part: Array, axes: Axes, window: Window) -> Array:
        if part.shape == whole.shape:
            return part.astype(whole.dtype)
        starts, _ = self.place(whole, axes, window)
        return lax.dynamic_update_slice(
            whole, part.astype(whole.dtype), starts, allow_negative_indices=False
        )

    def operand(self, i: int, window: Window) -> Array:
        return self.cut(self.inputs[i], self.op.axes_of(i), window)

    def terms(self, window: Window) -> list[Array]:
        """What the scalar graphs take after their first parameter."""
        rank, others = len(window.sizes), range(3, len(self.op.operands))
        indices = [
            (lax.iota(np.int32, n) + self.start(window, i)).reshape(-1, *[1] * (rank - i - 1))
            for i, n in enumerate(window.sizes)
        ]
        return [*(self.operand(i, window) for i in others), *indices]

    def without_repeats(self, x: Array, window: Window, axes: Sequence[int]) -> Array:
        for axis in (axis for axis in axes if self.overhangs[axis]):
            x = jnp.where(self.terms(window)[axis] >= window.wanted[axis], x, 0)
        return x

    def scores(self, queries: Array, window: Window) -> tuple[Array, Array]:
        """The products, and what the softmax is given."""
        op, keys = self.op, self.operand(1, window)
        dtype = op.score.param_types[0].dtype
        products = product("qd,kd->qk", queries, keys, op.precisions[0], dtype)
        (scores,) = pointwise(op.score, [products, *self.terms(window)])
        wide, kind = jnp.broadcast_to(scores, window.sizes).astype(op.wide), jnp.finfo(scores.dtype)
        if scores.dtype != op.wide:  # XLA may skip the rounding in which a fill absorbs a score.
            wide = lax.reduce_precision(wide, kind.nexp, kind.nmant)
        return products, wide

    def weights(self, shares: Array, window: Window) -> Array:
        narrow = shares.astype(self.op.weight.param_types[0].dtype)
        return pointwise(self.op.weight, [narrow, *self.terms(window)])[0]

    def over_blocks(self, step: Callable[[T, Window], T], state: T) -> T:
        """A block is some queries of some heads, with all the keys that they may need."""
        *batch, rows, columns = self.tiled.tile
        firsts = tuple(range(0, self.op.shape[-2], rows))
        heads = list(itertools.product(*map(range, itertools.repeat(0), self.op.shape, batch)))
        for band in self.tiled.bands or [Band(firsts, (0,) * len(firsts), columns)]:
            blocks = [(*head, *at) for head in heads for at in zip(*band[:2], strict=True)]

            def trip(state: T, starts: Any, width: int = band.width) -> tuple[T, None]:
                return step(state, Window(tuple(starts), (*batch, rows, width))), None

            starts = np.array(blocks, np.int32)
            state, _ = lax.scan(trip, state, starts) if blocks[1:] else trip(state, starts[0])
        return state

    def over_keys(
        self, step: Callable[[T, Window], T], state: T, block: Window, peaks: Callable[[T], Array]
    ) -> T:
        if self.ceilings is None:
            return step(state, block)
        at = [start // n for start, n in zip(block.wanted[:-1], block.sizes, strict=False)]
        at = [i if n > 1 else 0 for i, n in zip(at, self.ceilings.shape, strict=False)]

        def is_needed(carried: tuple[Array, T]) -> Array:
            least = peaks(carried[1]).min()
            # A narrow score may be rounded in one place and not in another.
            floor = (
                least - jnp.abs(least) / 32 + math.log(np.finfo(least.dtype).smallest_subnormal) - 1
            )
            return carried[0].max() >= jnp.where(floor > self.lowest, floor, self.lowest)

        def trip(carried: tuple[Array, T]) -> tuple[Array, T]:
            pending, state = carried
            i = pending.argmax().astype(np.int32)
            window = block._replace(wanted=(*block.wanted[:-1], i * block.sizes[-1]))
            done = lax.iota(np.int32, len(pending)) == i
            return jnp.where(done, -np.inf, pending), step(state, window)

        return lax.while_loop(is_needed, trip, (self.ceilings[tuple(at)], state))[1]


def product(
    formula: str, x: Array, y: Array, precision: Any, dtype: Any, like: Array | None = None
) -> Array:
    """The formula has the last two axes. Others broadcast, or are summed if `like` lacks them."""
    batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    batch = batch if like is None else tuple(map(min, batch, like.shape))
    left, right, out = (
        "".join(name for name, n in zip(string.ascii_uppercase, shape) if n > 1)
        for shape in (x.shape[:-2], y.shape[:-2], batch)
    )
    formula = left + formula.replace(",", f",{right}").replace("->", f"->{out}")
    x, y = (a.reshape(*(n for n in a.shape[:-2] if n > 1), *a.shape[-2:]) for a in (x, y))
    result = jnp.einsum(formula, x, y, precision=precision, preferred_element_type=dtype)
    return result.reshape(*batch, *result.shape[-2:])
