"""What an attention's mask excludes, as far as its graph shows at compile time.

These take each product of a query and a key to be within `USUAL`, as it is in any model that
trains. A tile that is skipped at run time is checked against the real scores instead.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from anfgrad.ir.attention import Attention
from anfgrad.ir.attention.intervals import Interval, anything, intervals
from anfgrad.ir.graph import Atom

USUAL = 2.0**14
_STRONG_FILL = -1e8


def strong_fill(op: Attention) -> float:
    """A score that is no higher than this counts as excluded."""
    dtypes = {x.type.dtype for x in (*op.score.reads, *op.score.outputs)}
    least = (0.45 * float(jnp.finfo(d).min) for d in dtypes if jnp.issubdtype(d, jnp.floating))
    return max(_STRONG_FILL, *least)


def value_ranges(
    op: Attention, queries: Sequence[Any], keys: Sequence[Any], product: float = USUAL
) -> dict[Atom, Interval]:
    """Over the whole batch, between the first and the last of these queries and of these keys."""
    dtype, *others = (type.dtype for type in op.score.param_types[: len(op.operands) - 2])
    indices = [*((0, n - 1) for n in op.shape[:-2]), queries, keys]
    params = [Interval(np.asarray(-product, dtype), np.asarray(product, dtype))]
    params += map(anything, others)
    params += [Interval(*(np.asarray(end, np.int32) for end in ends)) for ends in indices]
    return intervals(op.score, params, np)


def score_range(
    op: Attention, queries: Sequence[Any], keys: Sequence[Any], product: float = USUAL
) -> Interval:
    ends = value_ranges(op, queries, keys, product)[op.score.outputs[0]]
    shape = np.broadcast_shapes(*map(np.shape, (*queries, *keys)))
    return Interval(*(np.broadcast_to(end.astype(np.float64), shape) for end in ends))


def spans(length: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last index of each tile along an axis. The last may overlap another."""
    starts = np.minimum(np.arange(0, length, size), length - size)
    return starts, starts + size - 1


def ceilings(op: Attention, rows: int, columns: int, product: float = USUAL) -> np.ndarray:
    """The most that a score can be in each tile, or NaN."""
    queries = [end[:, None] for end in spans(op.shape[-2], rows)]
    return np.asarray(score_range(op, queries, spans(op.shape[-1], columns), product).high)


def excluded_tiles(op: Attention, rows: int, columns: int) -> np.ndarray:
    return ceilings(op, rows, columns) <= strong_fill(op)


def every_row_sees_a_key(op: Attention) -> bool:
    """The keys that are tried are the first, the last, and the query's own on either diagonal."""
    queries, keys = op.shape[-2:]
    rows = np.arange(queries)[:, None]
    tried = np.clip(np.hstack([0 * rows, rows, rows + keys - queries, rows + keys]), 0, keys - 1)
    lowest = score_range(op, (rows, rows), (tried, tried)).low
    return bool((lowest > 0.75 * strong_fill(op)).any(1).all())


def reads_a_mask(op: Attention) -> bool:
    """Whether the scores depend on a length, or on an entry for each query or for each key."""
    pairs = zip(op.operands[3:], op.score.params[1:], strict=False)
    read = (type for type, param in pairs if param in op.score.reads)
    return any(max(type.shape[-2:]) > 1 or type.dtype.kind == "i" for type in read)
