"""Hands an attention to the target's fused kernel, through `jax.nn.dot_product_attention`.

The kernel scales the products and masks them, and no more. It keeps a row's log-sum-exp as one
number, in which a row with no visible key is lost, so it is never given such a row.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from anfgrad.ir.attention import Attention, depending_on, masks
from anfgrad.ir.attention.intervals import Interval, intervals
from anfgrad.ir.evaluator import pointwise
from anfgrad.ir.graph import Graph, free_vars, live_nodes
from anfgrad.ir.target import Target
from anfgrad.passes.attention.match import is_float

_WIDEST_HEAD = 128
_MOST_MASKS = 6
# Added to a score of up to this size, a fill such as -1e9 leaves nothing of it.
_ABSORBED = 16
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
    empty_rows: float | None = None
    is_added: bool = False  # If the mask is, such a row's scores still get a gradient.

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
    scale, ways = _scale_and_ways(op)
    fills, (is_causal, window) = _fills(op, scale), _causal_window(op)
    if _is_all(op, is_causal, window):
        return KernelCall(target.attention_kernel, scale, is_causal, window, False)
    if any(n % 2 for n in op.shape[-2:]):
        raise Unsuited("takes a mask only at even lengths")
    call = KernelCall(target.attention_kernel, scale, is_causal, None, True)
    if masks.every_row_sees_a_key(op):
        return call
    if len(fills) != 1 or len(ways) != 1 or math.isnan(fill := fills.pop()):
        raise Unsuited("takes a mask that may hide a whole row only if it has one fill")
    return call._replace(
        empty_rows=1.0 if math.isfinite(fill) else math.nan, is_added="add" in ways
    )


def _scale_and_ways(op: Attention) -> tuple[float, set[str]]:
    """The slope of a visible score, and whether masks are applied by "add", "select_n" or both."""
    graph, (queries, keys) = op.score, op.shape[-2:]
    ranges = masks.value_ranges(op, (0, queries - 1), (0, keys - 1))
    scores, scale, ways = depending_on(graph, graph.params[:1]), 1.0, set()
    for node in (node for node in graph.nodes if node.outputs[0] in scores):
        name, flags = node.op.name, [x in scores for x in node.inputs]
        others = [ranges[x] for x in node.inputs if x not in scores]
        if (
            sum(flags) > 1
            or (name in ("div", "sub") and not flags[0])
            or not is_float(node.outputs[0])
        ):
            scale = math.nan
        elif name in ("mul", "div") and 0 < (factor := float(others[0].low)) == float(
            others[0].high
        ):
            scale = scale * factor if name == "mul" else scale / factor
        elif name in ("add", "sub", "select_n"):
            ways.add("add" if name == "sub" else name)
        elif name not in _SAME:
            scale = math.nan
    if not math.isfinite(scale):
        raise Unsuited("only scales and masks the scores")
    return scale, ways


def _fills(op: Attention, scale: float) -> set[float]:
    """What a score can be, if not its scaled product. It is NaN for one that is low, but varies.

    Each boolean that the scores depend on is tried both ways.
    """
    graph = op.score
    numeric = (n for n in graph.nodes if n.outputs[0].type.dtype != np.bool_)
    nodes = live_nodes(list(numeric), graph.outputs)
    free = [x for x in free_vars(nodes) if x is not graph.params[0]]
    if len(free) > _MOST_MASKS or any(x.type.dtype != np.bool_ for x in free):
        raise Unsuited("takes no bias or weak mask")
    cases = np.array(list(itertools.product([False, True], repeat=len(free))), bool)
    products = np.array(
        [[-_ABSORBED / scale], [0], [_ABSORBED / scale]], graph.param_types[0].dtype
    )
    points = [Interval(x, x) for x in (products, *cases.T)]
    found = intervals(Graph((graph.params[0], *free), nodes, graph.outputs), points, np)
    low, zero, high = np.broadcast_to(found[graph.outputs[0]].high, (3, len(cases))).astype(float)
    is_hidden = high <= masks.strong_fill(op)
    if not (is_hidden | ((low < 0) & (zero == 0))).all():
        raise Unsuited("takes no bias or weak mask")
    return {float(x) for x in np.where(low == high, high, math.nan)[is_hidden]}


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
        empty = _evenly_mixed(queries, keys, values, call) * jnp.where(
            sees.all(), 1, call.empty_rows
        )
        output = jnp.where(sees.swapaxes(1, 2), output, empty.astype(output.dtype))
    return output.astype(op.dtype)


def _evenly_mixed(queries: Array, keys: Array, values: Array, call: KernelCall) -> Array:
    """What a row gives whose scores are all equal, and its slope if the scores have a gradient."""
    groups, mean = queries.shape[2] // keys.shape[2], values.mean(1, np.float32, keepdims=True)
    if not call.is_added:
        return jnp.repeat(mean, groups, 2)
    centred = lax.stop_gradient(values - mean.astype(values.dtype))
    slope = jnp.einsum("bshd,bshe->bhde", keys, centred) * (call.scale / keys.shape[1])
    moved = jnp.einsum("bthd,bhde->bthe", queries, jnp.repeat(slope, groups, 1))
    return jnp.repeat(mean, groups, 2) + _only_its_gradient(moved)


@jax.custom_vjp
def _only_its_gradient(x: Array) -> Array:
    return jnp.zeros_like(x)


_only_its_gradient.defvjp(lambda x: (jnp.zeros_like(x), None), lambda _, ct: (ct,))
