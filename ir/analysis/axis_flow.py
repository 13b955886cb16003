"""How each axis flows through a primitive: the one table for slicing and for sharding.

An axis that no flow names is one that the primitive mixes in some other way, or reduces by anything
but a sum. So is every axis of a primitive that the table lacks.
"""

import enum
import math
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

from anfgrad.ir import ops
from anfgrad.ir.attention import Attention
from anfgrad.ir.axes import other_axes
from anfgrad.ir.families import ELEMENTWISE, REDUCTIONS
from anfgrad.ir.graph import Node
from anfgrad.ir.jax_compat import CUDNN_ATTENTION, Params
from anfgrad.ir.types import is_array

Shape = tuple[int, ...]


class Kind(enum.Enum):
    CARRIED = "each index of the results depends on that index of the operands alone"
    RESHAPED = "the same, for equal parts of two axes whose lengths differ"
    SUMMED = "the result is a sum over the indices"
    MIXED = "the results have the axis too, but elements move along it"


class AxisFlow(NamedTuple):
    inputs: tuple[int | None, ...]  # The axis of each operand, or None for one that lacks it.
    output: int | None  # The axis of the results, or None if it is summed.
    kind: Kind = Kind.CARRIED


AxisFlows = Iterator[AxisFlow]
Rule = Callable[..., AxisFlows]  # `(params, the result's shape, *the operands' shapes)`


def axis_flows(node: Node) -> list[AxisFlow]:
    op = node.op
    if isinstance(op, Attention):
        return list(_attention(op))
    rule = _elementwise if op.name in ELEMENTWISE else _RULES.get(op.name)
    if not (rule and isinstance(op, ops.Prim)):
        return []
    if not all(is_array(atom.type) for atom in (*node.inputs, *node.outputs)):
        return []
    flows = rule(op.params, node.outputs[0].type.shape, *(x.type.shape for x in node.inputs))
    return [
        AxisFlow(tuple(map(_int, inputs)), _int(output), kind) for inputs, output, kind in flows
    ]


def _int(axis: int | None) -> int | None:
    """JAX's parameters may hold NumPy's integers."""
    return None if axis is None else int(axis)


def lengths(node: Node, flow: AxisFlow) -> list[int]:
    """Those of the axes that `flow` names."""
    pairs = [*zip(node.inputs, flow.inputs, strict=True), (node.outputs[0], flow.output)]
    return [atom.type.shape[axis] for atom, axis in pairs if axis is not None]


def reshaped_groups(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The runs of axes that a reshape merges or splits, without those of length 1."""
    left, right = ([axis for axis, n in enumerate(shape) if n > 1] for shape in (old, new))
    while left and right and 0 not in old:
        a, b = [left.pop(0)], [right.pop(0)]
        before, after = old[a[0]], new[b[0]]
        while before != after:
            if before < after:
                a.append(left.pop(0))
                before *= old[a[-1]]
            else:
                b.append(right.pop(0))
                after *= new[b[-1]]
        yield a, b


def _summed(*inputs: int | None) -> AxisFlow:
    return AxisFlow(inputs, None, Kind.SUMMED)


def _elementwise(_: Params, out: Shape, *shapes: Shape) -> AxisFlows:
    for axis, n in enumerate(out):
        yield AxisFlow(tuple(axis if s and s[axis] == n else None for s in shapes), axis)


def _elementwise_but(touched: Callable[[Params, Shape, Shape], Container[int]]) -> Rule:
    def rule(params: Params, out: Shape, *shapes: Shape) -> AxisFlows:
        axes = touched(params, out, shapes[0])
        return (flow for flow in _elementwise(params, out, *shapes) if flow.output not in axes)

    return rule


def _resized(_: Params, out: Shape, x: Shape) -> list[int]:
    return [axis for axis, n in enumerate(out) if n != x[axis]]


def _padded(params: Params, out: Shape, x: Shape) -> list[int]:
    return [axis for axis, padding in enumerate(params["padding_config"]) if any(padding)]


def _joined_along(setting: str) -> Rule:
    def rule(params: Params, out: Shape, *shapes: Shape) -> AxisFlows:
        axis = params[setting]
        yield from (flow for flow in _elementwise(params, out, *shapes) if flow.output != axis)
        yield AxisFlow((axis,) * len(shapes), axis, Kind.MIXED)

    return rule


def _of_equal_length(is_mixed: Callable[[Params, int], bool] = lambda *_: False) -> Rule:
    """For the axes that are as long in the results as in each operand but the scalars."""

    def rule(params: Params, out: Shape, *shapes: Shape) -> AxisFlows:
        for axis, n in enumerate(out):
            if all(shape[axis] == n for shape in shapes if shape):
                kind = Kind.MIXED if is_mixed(params, axis) else Kind.CARRIED
                yield AxisFlow(tuple(axis if shape else None for shape in shapes), axis, kind)

    return rule


def _is_windowed(params: Params, axis: int) -> bool:
    steps = (params[name][axis] for name in ("window_dimensions", "window_strides"))
    return max(steps) > 1 or any(params["padding"][axis])


def _bitcast(params: Params, out: Shape, x: Shape) -> AxisFlows:
    """A change of width adds or removes a last axis."""
    return (AxisFlow((axis,), axis) for axis in range(min(len(out), len(x))))


def _random_bits(_: Params, out: Shape, keys: Shape) -> AxisFlows:
    return (AxisFlow((axis if axis < len(keys) else None,), axis) for axis in range(len(out)))


def _broadcast(params: Params, out: Shape, x: Shape) -> AxisFlows:
    source = {axis: i for i, axis in enumerate(params["broadcast_dimensions"]) if x[i] == out[axis]}
    return (AxisFlow((source.get(axis),), axis) for axis in range(len(out)))


def _transpose(params: Params, out: Shape, x: Shape) -> AxisFlows:
    return (AxisFlow((old,), new) for new, old in enumerate(params["permutation"]))


def _reshape(params: Params, out: Shape, x: Shape) -> AxisFlows:
    """The leading axes of two groups can be cut into the same number of equal parts."""
    for (old, *_), (new, *_) in reshaped_groups(x, out) if params.get("dimensions") is None else ():
        if math.gcd(x[old], out[new]) > 1:
            yield AxisFlow((old,), new, Kind.CARRIED if x[old] == out[new] else Kind.RESHAPED)


def _stack(params: Params, out: Shape, *shapes: Shape) -> AxisFlows:
    for axis in range(len(out) - 1):
        yield AxisFlow((axis,) * len(shapes), axis + (axis >= params["axis"]))


def _unstack(params: Params, out: Shape, x: Shape) -> AxisFlows:
    return (AxisFlow((axis + (axis >= params["axis"]),), axis) for axis in range(len(out)))


def _reduce(params: Params, out: Shape, x: Shape) -> AxisFlows:
    return (AxisFlow((old,), new) for new, old in enumerate(other_axes(len(x), params["axes"])))


def _sum(params: Params, out: Shape, x: Shape) -> AxisFlows:
    yield from _reduce(params, out, x)
    yield from map(_summed, params["axes"])


def _dot(params: Params, out: Shape, lhs: Shape, rhs: Shape) -> AxisFlows:
    contracted, batch = params["dimension_numbers"]
    kept = [
        *zip(*batch, strict=True),
        *((axis, None) for axis in other_axes(len(lhs), contracted[0], batch[0])),
        *((None, axis) for axis in other_axes(len(rhs), contracted[1], batch[1])),
    ]
    yield from (AxisFlow(pair, axis) for axis, pair in enumerate(kept))
    yield from map(_summed, *contracted)


def _convolution(params: Params, out: Shape, lhs: Shape, rhs: Shape) -> AxisFlows:
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    if params["batch_group_count"] == 1:
        yield AxisFlow((lhs_spec[0], None), out_spec[0])
    if params["feature_group_count"] == 1:
        yield _summed(lhs_spec[1], rhs_spec[1])
        if params["batch_group_count"] == 1:
            yield AxisFlow((None, rhs_spec[0]), out_spec[1])


def _attention(op: Attention) -> AxisFlows:
    """A gradient that lacks the axis is a sum over it."""
    for axis, n in enumerate(op.shape[:-2]):
        yield AxisFlow(tuple(axis if x.shape[axis] == n else None for x in op.input_types), axis)


def _cudnn_attention(params: Params, out: Shape, *shapes: Shape) -> AxisFlows:
    """Along its examples, unless it draws bits, sums a bias's gradient, or packs or pages rows."""
    _, has_bias_gradient = params["variadic_args"]
    if not (params["dropout_rate"] or has_bias_gradient or any(map(math.prod, shapes[6:10]))):
        yield AxisFlow(tuple(0 if shape[:1] == out[:1] else None for shape in shapes), 0)


def _gather(params: Params, out: Shape, operand: Shape, indices: Shape) -> AxisFlows:
    numbers = params["dimension_numbers"]
    paired = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    for index_axis, axis in enumerate(other_axes(len(out), numbers.offset_dims)):
        yield AxisFlow((paired.get(index_axis), index_axis), axis)
    kept = other_axes(len(operand), numbers.collapsed_slice_dims, numbers.operand_batching_dims)
    for old, new in zip(kept, numbers.offset_dims, strict=True):
        if operand[old] == out[new]:
            yield AxisFlow((old, None), new)


def _scatter_add(params: Params, out: Shape, *shapes: Shape) -> AxisFlows:
    """Where the indices are summed over, the operand is one more term, to be counted once."""
    numbers, updates = params["dimension_numbers"], shapes[2]
    update_axes = other_axes(len(updates), numbers.update_window_dims)
    for axis, index_axis in zip(
        numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True
    ):
        yield AxisFlow((axis, index_axis, update_axes[index_axis]), axis)
    kept = other_axes(len(out), numbers.inserted_window_dims, numbers.operand_batching_dims)
    for axis, window in zip(kept, numbers.update_window_dims, strict=True):
        if out[axis] == updates[window] and axis not in numbers.scatter_dims_to_operand_dims:
            yield AxisFlow((axis, None, window), axis)
    for index_axis, axis in enumerate(update_axes):
        if index_axis not in numbers.scatter_indices_batching_dims:
            yield _summed(None, index_axis, axis)


CUMULATIVE = frozenset({"cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"})
_WINDOWS = ("reduce_window_max", "reduce_window_min", "reduce_window_sum", "select_and_scatter_add")

_RULES: dict[str, Rule] = {
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(CUMULATIVE, _elementwise_but(lambda params, *_: [params["axis"]])),
    **dict.fromkeys(_WINDOWS, _of_equal_length(_is_windowed)),
    **dict.fromkeys(CUDNN_ATTENTION, _cudnn_attention),
    "reduce_sum": _sum,
    "iota": _elementwise,
    "threefry2x32": _elementwise,
    "sharding_constraint": _elementwise,
    "random_bits": _random_bits,
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast,
    "transpose": _transpose,
    "reshape": _reshape,
    "squeeze": lambda _, out, x: _reshape({}, out, x),
    "stack": _stack,
    "unstack": _unstack,
    "split": _joined_along("axis"),
    "concatenate": _joined_along("dimension"),
    "slice": _elementwise_but(_resized),
    "pad": _elementwise_but(_padded),
    "rev": _elementwise_but(lambda params, *_: params["dimensions"]),
    "tile": _of_equal_length(),
    "dynamic_slice": _of_equal_length(),
    "dynamic_update_slice": _of_equal_length(),
    "sort": _of_equal_length(lambda params, axis: axis == params["dimension"]),
    "top_k": _of_equal_length(lambda params, axis: axis == params["axis"]),
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "gather": _gather,
    "scatter-add": _scatter_add,
}
