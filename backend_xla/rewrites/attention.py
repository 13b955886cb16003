"""Writes each attention as loops over tiles, so that its scores never exist whole.

The softmax is the online one, and the gradient computes each tile's weights again from the rows'
statistics, as in FlashAttention (Dao et al., 2022).

A block of queries takes its tiles in the order of how high their scores can be. It stops once the
rest are so far below every row's peak that their weights would be zero. So a row with no visible
key, whose peak is the fill itself, takes every tile, and no mask is assumed to be strong.
"""

import functools
import itertools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from anfgrad.ir import ops
from anfgrad.ir.attention import Attention, Pullback, depending_on, masks
from anfgrad.ir.attention.intervals import Interval, intervals
from anfgrad.ir.attention.tiling import Band, Tiling, tiling
from anfgrad.ir.builder import Builder, rewrite
from anfgrad.ir.carrier import carry, types_of_values
from anfgrad.ir.evaluator import pointwise
from anfgrad.ir.graph import Atom, Graph, Node
from anfgrad.ir.importer import trace
from anfgrad.ir.settings import cached_by_settings, for_our_code
from anfgrad.ir.target import Target

T = TypeVar("T")
Axes = Sequence[int | None]
# Rounding lets a product exceed the product of its operands' norms.
_SLACK = 1.05


def with_attention_in_tiles(graph: Graph, target: Target) -> Graph:
    def in_tiles(builder: Builder, node: Node) -> Sequence[Atom]:
        assert isinstance(node.op, Attention)
        traced = _traced(node.op, tiling(node.op, target), target.longest_fused_row > 0)
        return builder.inline(traced, node.inputs, node.source)

    return rewrite(graph, {Attention: [in_tiles]}, share=False)


@cached_by_settings(256)
def _traced(op: Attention, tiled: Tiling, fuses_rows: bool) -> Graph:
    def run(*inputs: Array) -> list[Array]:
        # As constants, the zeros of every layer's sums would be allocated when the step starts.
        held = [*inputs, jnp.zeros((), bool)]
        *fenced, zero = carry(ops.Fence(), held, types_of_values(held))
        tiles = _Tiles(op, tiled, fenced)
        return _backward(tiles, zero) if op.backward else _forward(tiles, zero, fuses_rows)

    with for_our_code(*op.score.reads, *op.weight.reads, op.wide):
        return trace(run, op.input_types, op.name)


class _Window(NamedTuple):
    """Along each axis of the scores. A last tile that would overhang starts earlier."""

    wanted: tuple[Any, ...]  # Where it should start: what lies before that is another tile's.
    sizes: tuple[int, ...]


class _Tiles:
    def __init__(self, op: Attention, tiled: Tiling, inputs: Sequence[Array]) -> None:
        self.op, self.tiled, self.inputs = op, tiled, inputs
        self.overhangs = [n % size != 0 for n, size in zip(op.shape, tiled.tile, strict=True)]
        self.overhangs[-1] &= not tiled.bands
        self.lowest = np.finfo(op.wide).min

    def start(self, window: _Window, axis: int) -> Any:
        last = self.op.shape[axis] - window.sizes[axis]
        wanted = window.wanted[axis]
        return jnp.minimum(wanted, last) if self.overhangs[axis] else wanted

    def place(self, x: Array, axes: Axes, window: _Window) -> tuple[list[Any], list[int]]:
        """The starts and lengths of the window, in an array that has these of the scores' axes."""
        spans = [
            (np.int32(0), n)
            if axis is None or n <= window.sizes[axis]
            else (self.start(window, axis), window.sizes[axis])
            for n, axis in zip(x.shape, axes, strict=True)
        ]
        return [start for start, _ in spans], [n for _, n in spans]

    def cut(self, x: Array, axes: Axes, window: _Window) -> Array:
        starts, sizes = self.place(x, axes, window)
        if tuple(sizes) == x.shape:
            return x
        return lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)

    def put(self, whole: Array, part: Array, axes: Axes, window: _Window) -> Array:
        if part.shape == whole.shape:
            return part.astype(whole.dtype)
        starts, _ = self.place(whole, axes, window)
        return lax.dynamic_update_slice(
            whole, part.astype(whole.dtype), starts, allow_negative_indices=False
        )

    def operand(self, i: int, window: _Window) -> Array:
        return self.cut(self.inputs[i], self.op.axes_of(i), window)

    def terms(self, window: _Window) -> list[Array]:
        """What the scalar graphs take after their first parameter."""
        rank, others = len(window.sizes), range(3, len(self.op.operands))
        indices = [
            (lax.iota(np.int32, n) + self.start(window, i)).reshape(-1, *[1] * (rank - i - 1))
            for i, n in enumerate(window.sizes)
        ]
        return [*(self.operand(i, window) for i in others), *indices]

    def without_repeats(self, x: Array, window: _Window, axes: Sequence[int]) -> Array:
        for axis in (axis for axis in axes if self.overhangs[axis]):
            x = jnp.where(self.terms(window)[axis] >= window.wanted[axis], x, 0)
        return x

    def scores(self, queries: Array, window: _Window) -> tuple[Array, Array]:
        """The products, and what the softmax is given."""
        op, keys = self.op, self.operand(1, window)
        dtype = op.score.param_types[0].dtype
        products = _product("qd,kd->qk", queries, keys, op.precisions[0], dtype)
        (scores,) = pointwise(op.score, [products, *self.terms(window)])
        wide, kind = jnp.broadcast_to(scores, window.sizes).astype(op.wide), jnp.finfo(scores.dtype)
        if scores.dtype != op.wide:  # XLA may skip the rounding in which a fill absorbs a score.
            wide = lax.reduce_precision(wide, kind.nexp, kind.nmant)
        return products, wide

    def weights(self, shares: Array, window: _Window) -> Array:
        narrow = shares.astype(self.op.weight.param_types[0].dtype)
        return pointwise(self.op.weight, [narrow, *self.terms(window)])[0]

    def over_blocks(self, step: Callable[[T, _Window], T], state: T) -> T:
        """A block is some queries of some heads, with all the keys that they may need."""
        *batch, rows, columns = self.tiled.tile
        firsts = tuple(range(0, self.op.shape[-2], rows))
        heads = list(itertools.product(*map(range, itertools.repeat(0), self.op.shape, batch)))
        for band in self.tiled.bands or [Band(firsts, (0,) * len(firsts), columns)]:
            blocks = [(*head, *at) for head in heads for at in zip(*band[:2], strict=True)]

            def trip(state: T, starts: Any, width: int = band.width) -> tuple[T, None]:
                return step(state, _Window(tuple(starts), (*batch, rows, width))), None

            starts = np.array(blocks, np.int32)
            state, _ = lax.scan(trip, state, starts) if blocks[1:] else trip(state, starts[0])
        return state

    def over_keys(
        self, step: Callable[[T, _Window], T], state: T, block: _Window, peaks: Callable[[T], Array]
    ) -> T:
        if self.tiled.bands:
            return step(state, block)
        at = [start // n for start, n in zip(block.wanted[:-1], block.sizes, strict=False)]
        at = [i if n > 1 else 0 for i, n in zip(at, self.ceilings.shape, strict=False)]

        def is_needed(carried: tuple[Array, T]) -> Array:
            least = peaks(carried[1]).min()
            # A narrow score may be rounded in one place and not in another.
            floor = least - jnp.abs(least) / 32 + math.log(np.finfo(least.dtype).tiny) - 20
            return carried[0].max() >= jnp.where(floor > self.lowest, floor, self.lowest)

        def trip(carried: tuple[Array, T]) -> tuple[Array, T]:
            pending, state = carried
            i = pending.argmax().astype(np.int32)
            window = block._replace(wanted=(*block.wanted[:-1], i * block.sizes[-1]))
            done = lax.iota(np.int32, len(pending)) == i
            return jnp.where(done, -np.inf, pending), step(state, window)

        return lax.while_loop(is_needed, trip, (self.ceilings[tuple(at)], state))[1]

    def find_ceilings(self) -> None:
        """The most that a score can be in each tile."""
        op, tile = self.op, self.tiled.tile
        known = masks.ceilings(op, tile[-2], tile[-1], product=np.nan)
        needs_norms = np.any(masks.excluded_tiles(op, *tile[-2:]) & np.isnan(known))
        if not (needs_norms or masks.reads_a_mask(op)):
            known = np.clip(np.nan_to_num(known, nan=np.inf), self.lowest, -self.lowest)
            self.ceilings = jnp.asarray(known.astype(op.wide)[(None,) * (len(tile) - 2)])
            return
        queries, keys = (jnp.square(x.astype(op.wide)).sum(-1) for x in self.inputs[:2])
        norms = _ranges(queries[..., None], tile).high * _ranges(keys[..., None, :], tile).high
        most = (_SLACK * jnp.sqrt(norms)).astype(op.score.param_types[0].dtype)
        params = [
            Interval(-most, most),
            *(_ranges(x, tile) for x in self.inputs[3 : len(op.operands)]),
        ]
        for axis, (n, size) in enumerate(zip(op.shape, tile, strict=True)):
            shape = (-1, *[1] * (len(tile) - axis - 1))
            params.append(
                Interval(*(x.reshape(shape).astype(np.int32) for x in masks.spans(n, size)))
            )
        high = intervals(op.score, params, jnp)[op.score.outputs[0]].high.astype(op.wide)
        high = jnp.where(jnp.isnan(high), np.inf, jnp.maximum(high, self.lowest))
        counts = [-(-n // size) for n, size in zip(op.shape, tile, strict=True)]
        self.ceilings = jnp.broadcast_to(high, counts)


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


def _product(
    last_axes: str, x: Array, y: Array, precision: Any, dtype: Any, like: Array | None = None
) -> Array:
    """Batch axes broadcast. Those that have a length of 1 in `like` are summed."""
    batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    batch = batch if like is None else tuple(map(min, batch, like.shape))
    names = [
        "".join(name for name, n in zip(string.ascii_uppercase, shape, strict=False) if n > 1) + own
        for shape, own in zip(
            (x.shape[:-2], y.shape[:-2], batch),
            last_axes.replace("->", ",").split(","),
            strict=True,
        )
    ]
    x, y = (a.reshape(*(n for n in a.shape[:-2] if n > 1), *a.shape[-2:]) for a in (x, y))
    formula = "{},{}->{}".format(*names)
    result = jnp.einsum(formula, x, y, precision=precision, preferred_element_type=dtype)
    return result.reshape(*batch, *result.shape[-2:])


class _Rows(NamedTuple):
    """The online softmax of a block, over the tiles so far."""

    peaks: Array
    totals: Array
    mixed: Array
    has_weight: Array | None


def _may_zero_a_row(weight: Graph) -> bool:
    """As `softmax(where=...)` does, in place of the NaNs of a row whose scores are all -inf."""
    draws = depending_on(weight, (v for n in weight.nodes if n.outputs[1:] for v in n.outputs))
    return any(n.op.name == "select_n" and n.inputs[0] not in draws for n in weight.nodes)


def _forward(tiles: _Tiles, zero: Array, fuses_rows: bool) -> list[Array]:
    op = tiles.op
    if not tiles.tiled.bands:
        tiles.find_ceilings()

    def block(results: list[Array], at: _Window) -> list[Array]:
        queries = tiles.operand(0, at)

        def tile(old: _Rows, window: _Window) -> _Rows:
            _, scores = tiles.scores(queries, window)
            if not fuses_rows:  # Computed twice, a huge score could pass its own peak.
                (scores,) = carry(ops.Fence(), [scores], types_of_values([scores]))
            peaks = jnp.maximum(old.peaks, scores.max(-1, keepdims=True))
            powers = tiles.without_repeats(jnp.exp(scores - peaks), window, [-1])
            weights, values = tiles.weights(powers, window), tiles.operand(2, window)
            totals = powers.sum(-1, keepdims=True)
            mixed = _product("qk,kd->qd", weights, values, op.precisions[1], op.wide)
            if not tiles.tiled.bands:
                decay = jnp.exp(old.peaks - peaks)
                totals, mixed = totals + decay * old.totals, mixed + decay * old.mixed
            if (has_weight := old.has_weight) is not None:
                has_weight |= (tiles.weights(jnp.ones_like(powers) * np.nan, window) != 0).any(
                    -1, keepdims=True
                )
            return _Rows(peaks, totals, mixed, has_weight)

        column = jnp.zeros((*at.sizes[:-1], 1), op.wide)
        mixed = jnp.zeros((*at.sizes[:-1], results[0].shape[-1]), op.wide)
        has_weight = column.astype(bool) if _may_zero_a_row(op.weight) else None
        start = _Rows(column + tiles.lowest, column, mixed, has_weight)
        peaks, totals, mixed, has_weight = tiles.over_keys(tile, start, at, lambda x: x.peaks)
        if op.unshifted is not None:
            written = (totals * jnp.exp(peaks)).astype(op.unshifted)
            totals = jnp.where(jnp.isfinite(written) & (written > 0), totals, np.nan)
        output = mixed / totals
        output = output if has_weight is None else jnp.where(has_weight, output, 0)
        parts = (output, peaks, totals)
        return [
            tiles.put(x, part, op.axes_of(0), at) for x, part in zip(results, parts, strict=True)
        ]

    return tiles.over_blocks(block, [jnp.full(x.shape, zero, x.dtype) for x in op.output_types])


def _backward(tiles: _Tiles, zero: Array) -> list[Array]:
    op, count = tiles.op, len(tiles.op.operands)
    assert op.backward is not None
    wrt, of_score, of_weight = op.backward
    output, all_peaks, totals, cotangent = tiles.inputs[count:]
    # The sum over a row of each weight times its cotangent, which is all that couples the row.
    couplings = (output.astype(op.wide) * cotangent.astype(op.wide)).sum(-1, keepdims=True)
    of_rows = (tiles.inputs[0], all_peaks, 1 / totals, couplings, cotangent)
    if not tiles.tiled.bands:
        tiles.find_ceilings()

    def turned(i: int, items: Sequence[T]) -> tuple[T, ...]:
        """The keys' and values' gradients are summed transposed, so that no tile has to be."""
        return (*items[:-2], items[-1], items[-2]) if i in (1, 2) else tuple(items)

    axes = {i: turned(i, op.axes_of(i)) for i in wrt}

    def block(sums: dict[int, Array], at: _Window) -> dict[int, Array]:
        queries, peaks, scales, coupling, given = (tiles.cut(x, op.axes_of(0), at) for x in of_rows)
        queries_turned, given_turned = queries.mT, given.mT

        def tile(sums: dict[int, Array], window: _Window) -> dict[int, Array]:
            def add(i: int, part: Callable[[Array], Array]) -> None:
                if i in sums:
                    old = tiles.cut(sums[i], axes[i], window)
                    sums[i] = tiles.put(sums[i], old + part(old), axes[i], window)

            def pull(back: Pullback, x: Array, ct: Array) -> Array | None:
                found = pointwise(back.graph, [x, *tiles.terms(window), ct])
                for j, gradient in zip(back.reached, found, strict=True):
                    fresh = tiles.without_repeats(gradient, window, [-2, -1])
                    add(j + 2 if j else -1, functools.partial(_summed_like, fresh, window))
                return found[0] if 0 in back.reached else None

            sums, (first, second) = dict(sums), op.precisions
            products, scores = tiles.scores(queries, window)
            keys, values = tiles.operand(1, window), tiles.operand(2, window)
            powers = jnp.exp(jnp.minimum(scores - peaks, 0))  # These may round another way.
            shares = tiles.without_repeats(powers * scales, window, [-2, -1])
            weights = tiles.weights(shares, window)
            add(2, functools.partial(_product, "dq,qk->dk", given_turned, weights, second, op.wide))
            ct = _product("qd,kd->qk", given, values, second, op.wide).astype(weights.dtype)
            narrow = shares.astype(op.weight.param_types[0].dtype)
            if (of_shares := pull(of_weight, narrow, ct)) is None:
                return sums
            ct = shares * (of_shares.astype(op.wide) - coupling)
            found = pull(of_score, products, ct.astype(op.score.output_types[0].dtype))
            if found is not None:
                ct = jnp.broadcast_to(found, window.sizes).astype(queries.dtype)
                add(0, functools.partial(_product, "qk,kd->qd", ct, keys, first, op.wide))
                add(1, functools.partial(_product, "dq,qk->dk", queries_turned, ct, first, op.wide))
            return sums

        return tiles.over_keys(tile, sums, at, lambda _: peaks)

    zeros = {i: jnp.full(turned(i, op.operands[i].shape), zero, op.wide) for i in wrt}
    sums = tiles.over_blocks(block, zeros)
    return [(sums[i].mT if i in (1, 2) else sums[i]).astype(op.operands[i].dtype) for i in wrt]


def _summed_like(x: Array, window: _Window, like: Array) -> Array:
    axes = [axis for axis, n in enumerate(like.shape) if n == 1]
    return jnp.broadcast_to(x, window.sizes).sum(axes, like.dtype, keepdims=True)
