"""Writes each attention as loops over tiles, so that its scores never exist whole.

The softmax is the online one, and the gradient computes each tile's weights again from the rows'
statistics, as in FlashAttention (Dao et al., 2022).
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from anfgrad.backend_xla.rewrites.attention.tiles import Tiles, Window, product
from anfgrad.ir import ops
from anfgrad.ir.attention import Attention, Pullback, depending_on
from anfgrad.ir.attention.tiling import Tiling, tiling
from anfgrad.ir.builder import Builder, rewrite
from anfgrad.ir.carrier import carry, types_of_values
from anfgrad.ir.evaluator import pointwise
from anfgrad.ir.graph import Atom, Graph, Node
from anfgrad.ir.importer import trace
from anfgrad.ir.settings import cached_by_settings, for_our_code
from anfgrad.ir.target import Target

T = TypeVar("T")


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
        tiles = Tiles(op, tiled, fenced)
        return _backward(tiles, zero) if op.backward else _forward(tiles, zero, fuses_rows)

    with for_our_code(*op.score.reads, *op.weight.reads, op.wide):
        return trace(run, op.input_types, op.name)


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


def _forward(tiles: Tiles, zero: Array, fuses_rows: bool) -> list[Array]:
    op = tiles.op

    def block(results: list[Array], at: Window) -> list[Array]:
        queries = tiles.operand(0, at)

        def tile(old: _Rows, window: Window) -> _Rows:
            _, scores = tiles.scores(queries, window)
            if not fuses_rows:  # Computed twice, a huge score could pass its own peak.
                (scores,) = carry(ops.Fence(), [scores], types_of_values([scores]))
            peaks = jnp.maximum(old.peaks, scores.max(-1, keepdims=True))
            powers = tiles.without_repeats(jnp.exp(scores - peaks), window, [-1])
            weights, values = tiles.weights(powers, window), tiles.operand(2, window)
            totals = powers.sum(-1, keepdims=True)
            mixed = product("qk,kd->qd", weights, values, op.precisions[1], op.wide)
            if not tiles.tiled.bands:
                decay = jnp.exp(old.peaks - peaks)
                totals, mixed = totals + decay * old.totals, mixed + decay * old.mixed
            if (has_weight := old.has_weight) is not None:
                probe = tiles.weights(jnp.full_like(powers, np.nan), window)
                has_weight |= (probe != 0).any(-1, keepdims=True)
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


def _backward(tiles: Tiles, zero: Array) -> list[Array]:
    op, count = tiles.op, len(tiles.op.operands)
    assert op.backward is not None
    wrt, of_score, of_weight = op.backward
    output, all_peaks, totals, cotangent = tiles.inputs[count:]
    # The sum over a row of each weight times its cotangent, which is all that couples the row.
    couplings = (output.astype(op.wide) * cotangent.astype(op.wide)).sum(-1, keepdims=True)
    of_rows = (tiles.inputs[0], all_peaks, 1 / totals, couplings, cotangent)

    def turned(i: int, items: Sequence[T]) -> tuple[T, ...]:
        """The keys' and values' gradients are summed transposed, so that no tile has to be."""
        return (*items[:-2], items[-1], items[-2]) if i in (1, 2) else tuple(items)

    axes = {i: turned(i, op.axes_of(i)) for i in wrt}

    def block(sums: dict[int, Array], at: Window) -> dict[int, Array]:
        queries, peaks, scales, coupling, given = (tiles.cut(x, op.axes_of(0), at) for x in of_rows)
        queries_turned, given_turned = queries.mT, given.mT

        def tile(sums: dict[int, Array], window: Window) -> dict[int, Array]:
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
            add(2, functools.partial(product, "dq,qk->dk", given_turned, weights, second, op.wide))
            ct = product("qd,kd->qk", given, values, second, op.wide).astype(weights.dtype)
            narrow = shares.astype(op.weight.param_types[0].dtype)
            if (of_shares := pull(of_weight, narrow, ct)) is None:
                return sums
            ct = shares * (of_shares.astype(op.wide) - coupling)
            found = pull(of_score, products, ct.astype(op.score.output_types[0].dtype))
            if found is not None:
                ct = jnp.broadcast_to(found, window.sizes).astype(queries.dtype)
                add(0, functools.partial(product, "qk,kd->qd", ct, keys, first, op.wide))
                add(1, functools.partial(product, "dq,qk->dk", queries_turned, ct, first, op.wide))
            return sums

        return tiles.over_keys(tile, sums, at, lambda _: peaks)

    zeros = {i: jnp.full(turned(i, op.operands[i].shape), zero, op.wide) for i in wrt}
    sums = tiles.over_blocks(block, zeros)
    return [(sums[i].mT if i in (1, 2) else sums[i]).astype(op.operands[i].dtype) for i in wrt]


def _summed_like(x: Array, window: Window, like: Array) -> Array:
    axes = [axis for axis, n in enumerate(like.shape) if n == 1]
    return jnp.broadcast_to(x, window.sizes).sum(axes, like.dtype, keepdims=True)
