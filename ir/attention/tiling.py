"""How an attention is cut into tiles on a target, and what that costs in time and memory."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from anfgrad.ir.attention import Attention, masks
from anfgrad.ir.families import TRANSCENDENTAL, TRANSCENDENTAL_FLOPS
from anfgrad.ir.graph import Atom, Graph
from anfgrad.ir.target import Target
from anfgrad.ir.types import nbytes, size

# A schedule that is fixed at compile time has this many widths of tile at most: each is a loop.
_MOST_BANDS = 4
# Finer tiles than this many along an axis skip hardly any more.
_MOST_TILES = 64
_HASH_FLOPS = 60


class Band(NamedTuple):
    """Blocks of queries that each meet the same number of keys."""

    rows: tuple[int, ...]  # The first query of each block.
    keys: tuple[int, ...]  # The first key of each.
    width: int


class Tiling(NamedTuple):
    tile: tuple[int, ...]  # The lengths of the largest.
    # With none, each block of queries finds at run time which tiles of keys it needs.
    bands: tuple[Band, ...]
    share: float  # Of the scores, those that are computed unless a mask's data excludes more.


@functools.lru_cache(maxsize=1024)
def tiling(op: Attention, target: Target) -> Tiling:
    """The fastest that is within the op's limit."""
    limit = min(op.chunk_bytes, target.tile_bytes)
    elements = max(int(limit) // op.wide.itemsize, 1)
    found = list(_candidates(op, target, elements))
    fitting = [x for x in found if math.prod(x.tile) <= elements]
    fitting = fitting or [min(found, key=lambda x: math.prod(x.tile))]
    return min(fitting, key=lambda x: _seconds(op, x, target, is_gradient=bool(op.backward)))


def _candidates(op: Attention, target: Target, elements: int) -> Iterator[Tiling]:
    queries, keys = op.shape[-2:]
    # In whole rows, a mask's data could exclude nothing.
    longest = max(target.longest_masked_tile, keys // _MOST_BANDS)
    by_data = target.skips_at_run_time and masks.reads_a_mask(op) and keys > longest
    halvings = 0 if queries in target.sharded_lengths else math.ceil(math.log2(queries))
    for rows in (-(-queries // 2**i) for i in range(halvings + 1)):
        if by_data and rows > longest and halvings:
            continue
        columns = -(-keys // -(-keys // (longest if by_data and queries < longest else rows)))
        fine = max(rows, -(-queries // _MOST_TILES)), max(columns, -(-keys // _MOST_TILES))
        excluded = masks.excluded_tiles(op, *fine)
        if by_data or (target.skips_at_run_time and excluded.any()):
            tile = _with_batch(op, target, elements, rows, columns, by_data=by_data)
            yield Tiling(tile, (), 1 - float(excluded.mean()))
        else:
            excluded &= excluded.any() and masks.every_row_sees_a_key(op)
            bands = _bands(excluded, fine, rows, op.shape)
            tile = _with_batch(op, target, elements, rows, bands[-1].width)
            computed = sum(len(band.rows) * band.width for band in bands)
            yield Tiling(tile, bands, computed / (-(-queries // rows) * keys))
        if math.prod(tile) <= elements and rows * _MOST_TILES <= queries:
            return


def _bands(
    excluded: np.ndarray, fine: tuple[int, int], rows: int, shape: Sequence[int]
) -> tuple[Band, ...]:
    queries, keys = shape[-2:]
    blocks = []
    for i, (first, last) in enumerate(zip(*masks.spans(queries, rows), strict=True)):
        (seen,) = np.nonzero(~excluded[first // fine[0] : last // fine[0] + 1].all(0))
        start, stop = int(seen[0]) * fine[1], min((int(seen[-1]) + 1) * fine[1], keys)
        blocks.append((stop - start, i * rows, start))
    widest, bands = max(blocks)[0], []
    for _, group in itertools.groupby(sorted(blocks), lambda x: -(-_MOST_BANDS * x[0] // widest)):
        widths, firsts, starts = zip(*group, strict=True)
        bands.append(Band(firsts, tuple(min(x, keys - widths[-1]) for x in starts), widths[-1]))
    return tuple(bands)


def _with_batch(
    op: Attention, target: Target, elements: int, rows: int, columns: int, *, by_data: bool = False
) -> tuple[int, ...]:
    """As many examples and heads as fit. On a mesh, any of those axes may be split."""
    tile = [rows, columns]
    for axis, length in reversed(list(enumerate(op.shape[:-2]))):
        if by_data and any(x.shape[axis] > 1 for x in op.operands[3:]):
            elements //= 4  # A tile is skipped only if all of its examples allow it.
        most = length if target.sharded_lengths else max(elements // math.prod(tile), 1)
        tile.insert(0, next(n for n in range(min(most, length), 0, -1) if length % n == 0))
    return tuple(tile)


def tile_bytes(op: Attention, target: Target) -> int:
    return math.prod(tiling(op, target).tile) * op.wide.itemsize


def scratch_bytes(op: Attention, target: Target) -> int:
    """Tiles, and wide sums for the gradients that are narrow."""
    if op.backward is None:
        return 2 * tile_bytes(op, target)
    narrow = (type for type in op.output_types if type.dtype != op.wide)
    return 4 * tile_bytes(op, target) + op.wide.itemsize * sum(map(size, narrow))


@functools.lru_cache(maxsize=1024)
def cost(op: Attention, target: Target) -> tuple[float, float]:
    """Seconds and FLOPs."""
    tiled, is_gradient = tiling(op, target), bool(op.backward)
    each = sum(_product_flops(op, is_gradient)) + _pointwise_flops(op, tiled.tile, is_gradient)
    seconds = _seconds(op, tiled, target, is_gradient=is_gradient)
    return seconds, tiled.share * math.prod(op.shape) * each


def recomputed_flops(op: Attention, target: Target) -> float:
    """The gradient computes the scores again."""
    if op.backward is None:
        return 0.0
    tiled = tiling(op, target)
    each = _product_flops(op, True)[0] + _pointwise_flops(op, tiled.tile, False)
    return tiled.share * math.prod(op.shape) * each


def is_faster_whole(op: Attention, target: Target, *, has_gradient: bool) -> bool:
    """Whether it is faster to compute every score at once, and to keep the weights."""
    whole, elements = Tiling(op.shape, (Band((0,), (0,), op.shape[-1]),), 1.0), math.prod(op.shape)
    tiled = tiling(op, target)
    # That quirk picks among tiles. It is not worth an array of scores, which would leave the cache.
    target = dataclasses.replace(target, fewest_threaded_elements=0)
    if not tiled.bands and any(x.shape[-2] > 1 for x in op.operands[3:]):
        tiled = tiled._replace(share=1.0)  # Its data may leave rows with no key, which take all.
    plain, fused = (_seconds(op, x, target, is_gradient=False) for x in (whole, tiled))
    if has_gradient:
        plain += _seconds(op, whole, target, is_gradient=True, is_kept=True)
        plain += target.keep_price * elements * op.weight.param_types[0].dtype.itemsize
        fused += _seconds(op, tiled, target, is_gradient=True)
    return plain <= fused


def _product_flops(op: Attention, is_gradient: bool) -> tuple[int, int]:
    """For each score: of its own product, and of the others."""
    depth, width = (type.shape[-1] for type in op.operands[1:3])
    return 2 * depth, 4 * (depth + width) if is_gradient else 2 * width


def _pointwise_flops(op: Attention, tile: Sequence[int], is_gradient: bool) -> float:
    """For each score. A mask that all heads share is worked out once for a tile."""
    shapes = [tuple(tile), *(tuple(map(min, x.shape, tile)) for x in op.operands[3:])]
    shapes += [(*[1] * i, n, *[1] * (len(tile) - i - 1)) for i, n in enumerate(tile)]

    def of_graph(graph: Graph) -> int:
        total, shape_of = 0, dict[Atom, tuple[int, ...]](zip(graph.params, shapes, strict=True))
        for node in graph.nodes:
            shape = np.broadcast_shapes(*(shape_of.get(x, ()) for x in node.inputs))
            shape_of.update(dict.fromkeys(node.outputs, shape))
            each = TRANSCENDENTAL_FLOPS if node.op.name in TRANSCENDENTAL else 1
            total += math.prod(shape) * (_HASH_FLOPS if len(node.outputs) > 1 else each)
        return total

    own = (of_graph(op.score) + of_graph(op.weight)) / math.prod(tile)
    return own + TRANSCENDENTAL_FLOPS + (8 if is_gradient else 3)


def _seconds(
    op: Attention, tiled: Tiling, target: Target, *, is_gradient: bool, is_kept: bool = False
) -> float:
    (scores, rest), (rows, columns) = _product_flops(op, is_gradient), tiled.tile[-2:]
    pointwise = 5 if is_kept else _pointwise_flops(op, tiled.tile, is_gradient)
    # In passes over a tile's scores, and over its slices of the queries, keys, values and sums.
    passes, kernels = ((7, 8) if is_kept else (10, 16)) if is_gradient else (5, 12)
    features = sum(type.shape[-1] for type in op.operands[1:3])
    is_sliced = tiled.tile != op.shape
    slices = (2 if is_gradient else 1) * is_sliced * features * (1 / rows + 1 / columns)
    in_cache = math.prod(tiled.tile) * op.wide.itemsize <= target.chunk_bytes < math.inf
    moved = (passes + slices) * op.score.output_types[0].dtype.itemsize / (2 if in_cache else 1)
    each = (rest + scores * (not is_kept)) / target.matmul_rate(op.operands[0].dtype)
    # Heads that share their keys are rows of one matrix.
    heads = math.prod(n for n, own in zip(tiled.tile[:-2], op.operands[1].shape) if own == 1)
    each *= 2 if heads * rows * columns < target.fewest_threaded_elements else 1
    each += pointwise / target.vector_rate + moved / target.bandwidth
    each += kernels * target.looped_kernel_seconds / math.prod(tiled.tile)
    once = sum(map(nbytes, op.operands)) / target.bandwidth
    return once + tiled.share * math.prod(op.shape) * each


def within(op: Attention, chunk_bytes: float, target: Target) -> Attention:
    """A limit that changes nothing is left out, so that equal layers stay equal."""
    is_over = tile_bytes(op, target) > chunk_bytes
    return dataclasses.replace(op, chunk_bytes=chunk_bytes) if is_over else op
