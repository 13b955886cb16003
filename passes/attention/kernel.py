"""Hands an attention to the target's fused kernel, through `jax.nn.dot_product_attention`.

The kernel scales the products and masks them, and no more. It keeps a row's log-sum-exp as one
number, in which a row with no visible key is lost, so it is never given such a row.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from anfgrad.ir.attention import Attention, depending_on, masks
from anfgrad.ir.evaluator import pointwise
from anfgrad.ir.graph import Atom
from anfgrad.ir.target import Target

_WIDEST_HEAD = 128
_SAME = ("convert_element_type", "copy", "name")


class Unsuited(Exception):
    """Its message says what the kernel lacks."""


class KernelCall(NamedTuple):
    implementation: str
    scale: float
    is_causal: bool
    window: int | None  # How many earlier keys a query sees.
    has_mask: bool  # Whether those two leave anything to an array.
    # What a row with no visible key gives, as a multiple of the values' mean. None if it has one.
    empty_rows: float | None

    def skipped_share(self, length: int) -> float:
        """Before the kernel rounds it to its own tiles."""
        seen = length if self.window is None else self.window + 1
        return 1 - (seen - seen * (seen - 1) / 2 / length) / length if self.is_causal else 0.0


@functools.lru_cache(maxsize=256)
def kernel_call(op: Attention, target: Target) -> KernelCall:
    assert target.attention_kernel is not None
    queries, keys, values = op.operands[:3]
    if not queries.dtype == keys.dtype == values.dtype or queries.dtype.itemsize != 2:
        raise Unsuited("takes only float16 or bfloat16")
    if not (depth := keys.shape[-1]) == values.shape[-1] <= _WIDEST_HEAD or depth % 8:
        raise Unsuited(f"takes heads of one size, a multiple of 8 up to {_WIDEST_HEAD}")
    shared = [n == 1 for n, full in zip(keys.shape, op.shape[:-2], strict=False) if full > 1]
    if (
        queries.shape[:-1] != op.shape[:-1]
        or keys.shape != values.shape
        or shared != sorted(shared)
    ):
        raise Unsuited("lets only heads share their keys and values")
    if any(node.op.name not in _SAME for node in op.weight.nodes) or op.unshifted is not None:
        raise Unsuited("has no such dropout or softmax")
    scale, fills = _scale_and_fills(op)
    is_causal, window = _causal_window(op)
    if _is_all(op, is_causal, window):
        return KernelCall(target.attention_kernel, scale, is_causal, window, False, None)
    if fills is None or not all(fill <= masks.strong_fill(op) for fill in fills):
        raise Unsuited("takes no bias or weak mask")
    if any(n % 2 for n in op.shape[-2:]):
        raise Unsuited("takes a mask only at even lengths")
    empty_rows = None
    if not masks.every_row_sees_a_key(op):
        if len(fills) > 1:
            raise Unsuited("takes masks of one fill")
        empty_rows = 1.0 if math.isfinite(*fills) else math.nan
    return KernelCall(target.attention_kernel, scale, is_causal, None, True, empty_rows)


def _scale_and_fills(op: Attention) -> tuple[float, set[float] | None]:
    """The slope of a visible score, and what the others are: None if anything is added to it."""
    graph, (queries, keys) = op.score, op.shape[-2:]
    ranges = masks.value_ranges(op, (0, queries - 1), (0, keys - 1))
    scores = depending_on(graph, graph.params[:1])

    def number(atom: Atom) -> float:
        low, high = map(float, ranges[atom])
        return low if low == high else math.nan

    scale, fills, adds = 1.0, set[float](), False
    for node in (node for node in graph.nodes if node.outputs[0] in scores):
        name, flags = node.op.name, [x in scores for x in node.inputs]
        others = [number(x) for x in node.inputs if x not in scores]
        if sum(flags) > 1 or (name in ("div", "sub") and not flags[0]):
            scale = math.nan
        elif name in ("mul", "div") and others[0] > 0:
            factor = others[0] if name == "mul" else 1 / others[0]
            scale, fills = scale * factor, {fill * factor for fill in fills}
        elif name == "select_n" and len(flags) == 3 and not flags[0]:
            fills.add(others[-1])
        elif name in ("add", "sub"):
            adds = True
        elif (
            name not in _SAME
            or not jnp.issubdtype(node.outputs[0].type.dtype, jnp.floating)
            or node.outputs[0].type.dtype.itemsize < 2
        ):
            scale = math.nan
    if not math.isfinite(scale):
        raise Unsuited("only scales and masks the scores")
    return scale, None if adds else fills


def _causal_window(op: Attention) -> tuple[bool, int | None]:
    """Whether no query sees a later key, and how far back the last query sees."""
    length, strong = op.shape[-1], masks.strong_fill(op)
    rows = np.arange(length)
    if op.shape[-2] != length:
        return False, None
    later = masks.score_range(op, (rows[:-1],) * 2, (rows[1:], length - 1))
    if not (later.high <= strong).all():
        return False, None
    hidden = masks.score_range(op, (length - 1,) * 2, (rows, rows)).high <= strong
    return True, length - 1 - int(hidden.sum()) if hidden.any() else None


def _is_all(op: Attention, is_causal: bool, window: int | None) -> bool:
    """Whether each query sees just those keys, with nothing added to their scores."""
    rows, last = np.arange(op.shape[-2]), op.shape[-1] - 1
    first = 0 * rows if window is None else np.maximum(rows - window, 0)
    seen = masks.score_range(op, (rows, rows), (first, rows if is_causal else last), product=0)
    before = masks.score_range(op, (rows, rows), (0, first - 1)).high[first > 0]
    is_plain = (seen.low == 0).all() and (seen.high == 0).all()
    return bool(is_plain and (before <= masks.strong_fill(op)).all() and (window or 0) >= 0)


def by_kernel(queries: Array, keys: Array, values: Array, *rest: Any) -> Array:
    """The first three are `(examples, length, heads, features)`, and the others as the op's.

    After them come the op, its `KernelCall`, and how many of its axes are those of examples.
    """
    *others, op, call, split = rest
    mask = sees = None
    if call.has_mask:
        rank = len(op.shape)
        indices = [
            lax.iota(np.int32, n).reshape(-1, *[1] * (rank - i - 1)) for i, n in enumerate(op.shape)
        ]
        zero = jnp.zeros([1] * rank, op.score.param_types[0].dtype)
        mask = pointwise(op.score, [zero, *others, *indices])[0] == 0
        groups = [(mask.shape[at], op.shape[at]) for at in (slice(split), slice(split, -2))]
        kept = [full if max(own, default=1) > 1 else own for own, full in groups]
        mask = jnp.broadcast_to(mask, (*kept[0], *kept[1], *op.shape[-2:]))
        mask = mask.reshape(*map(math.prod, kept), *op.shape[-2:])
    if mask is not None and call.empty_rows is not None:
        sees = mask.any(-1, keepdims=True)
        mask |= ~sees
    output = jax.nn.dot_product_attention(
        queries,
        keys,
        values,
        mask=mask,
        scale=call.scale,
        is_causal=call.is_causal,
        local_window_size=None if call.window is None else (call.window, 0),
        implementation=call.implementation,
    )
    if sees is not None:
        mean = values.mean(1, np.float32, keepdims=True) * jnp.where(sees.all(), 1, call.empty_rows)
        mean = jnp.repeat(mean.astype(output.dtype), queries.shape[2] // keys.shape[2], 2)
        output = jnp.where(sees.swapaxes(1, 2), output, mean)
    return output.astype(op.dtype)
