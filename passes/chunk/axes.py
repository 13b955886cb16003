"""Along which axes a primitive can run in slices."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from anfgrad.ir import ops
from anfgrad.ir.axes import other_axes
from anfgrad.ir.families import ELEMENTWISE, REDUCTIONS
from anfgrad.ir.graph import Node
from anfgrad.ir.types import is_array, is_distributed
from anfgrad.passes.chunk.random_bits import is_counted

Shape = tuple[int, ...]
Params = Mapping[str, Any]


class Split(NamedTuple):
    """One way to slice a node."""

    inputs: tuple[int | None, ...]  # The axis of each operand, or None if every slice reads it all.
    output: int | None  # The axis of the results, or None if the slices' results are summed.


def splits(node: Node) -> list[Split]:
    op, types = node.op, [atom.type for atom in (*node.inputs, *node.outputs)]
    if not isinstance(op, ops.Prim) or not all(
        is_array(t) and not is_distributed(t) for t in types
    ):
        return []
    rule = _elementwise if op.name in ELEMENTWISE else _RULES.get(op.name)
    if op.name == "random_bits" and not is_counted(node):
        return []
    shapes = [atom.type.shape for atom in node.inputs]
    return list(rule(op.params, node.outputs[0].type.shape, *shapes)) if rule else []


def lengths(node: Node, split: Split) -> list[int]:
    """Those of the axes that `split` slices. Only a reshape's can differ."""
    pairs = [*zip(node.inputs, split.inputs, strict=True), (node.outputs[0], split.output)]
    return [atom.type.shape[axis] for atom, axis in pairs if axis is not None]


def sliced_op(op: ops.Prim, split: Split, length: int) -> ops.Prim:
    """`op` for slices of this length. Only those that spell out a shape need to change."""
    setting = _SHAPE_SETTINGS.get(op.name)
    if setting is None or split.output is None:
        return op
    shape = list(op.params[setting])
    shape[split.output] = length
    return op.with_params(**{setting: tuple(shape)})


_SHAPE_SETTINGS = {
    "broadcast_in_dim": "shape",
    "iota": "shape",
    "reshape": "new_sizes",
    "slice": "limit_indices",
}


def _elementwise(_: Params, out: Shape, *shapes: Shape) -> Iterator[Split]:
    for axis, n in enumerate(out):
        yield Split(tuple(axis if shape and shape[axis] == n else None for shape in shapes), axis)


def _untouched(touched: Callable[[Params, Shape, Shape], Any]) -> Callable[..., Iterator[Split]]:
    def rule(params: Params, out: Shape, *shapes: Shape) -> Iterator[Split]:
        axes = touched(params, out, shapes[0])
        return (split for split in _elementwise(params, out, *shapes) if split.output not in axes)

    return rule


def _broadcast(params: Params, out: Shape, x: Shape) -> Iterator[Split]:
    source = {axis: i for i, axis in enumerate(params["broadcast_dimensions"]) if x[i] == out[axis]}
    return (Split((source.get(axis),), axis) for axis in range(len(out)))


def _transpose(params: Params, out: Shape, x: Shape) -> Iterator[Split]:
    return (Split((old,), new) for new, old in enumerate(params["permutation"]))


def _reshape(params: Params, out: Shape, x: Shape) -> Iterator[Split]:
    """Axes that start at the same stride can be cut into the same number of equal parts."""
    old = {math.prod(x[:axis]): axis for axis, n in enumerate(x) if n > 1}
    for axis, n in enumerate(out if params.get("dimensions") is None else ()):
        source = old.get(math.prod(out[:axis]))
        if source is not None and math.gcd(n, x[source]) > 1:
            yield Split((source,), axis)


def _squeeze(params: Params, out: Shape, x: Shape) -> Iterator[Split]:
    return _reshape({}, out, x)


def _reduce(params: Params, out: Shape, x: Shape) -> Iterator[Split]:
    return (Split((old,), new) for new, old in enumerate(other_axes(len(x), params["axes"])))


def _sum(params: Params, out: Shape, x: Shape) -> Iterator[Split]:
    yield from _reduce(params, out, x)
    yield from (Split((axis,), None) for axis in params["axes"])


def _dot(params: Params, out: Shape, lhs: Shape, rhs: Shape) -> Iterator[Split]:
    contracted, batch = params["dimension_numbers"]
    kept = [
        *zip(*batch, strict=True),
        *((axis, None) for axis in other_axes(len(lhs), contracted[0], batch[0])),
        *((None, axis) for axis in other_axes(len(rhs), contracted[1], batch[1])),
    ]
    yield from (Split(pair, axis) for axis, pair in enumerate(kept))
    yield from (Split(pair, None) for pair in zip(*contracted, strict=True))


def _convolution(params: Params, out: Shape, lhs: Shape, rhs: Shape) -> Iterator[Split]:
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    if params["batch_group_count"] == 1:
        yield Split((lhs_spec[0], None), out_spec[0])
        if params["feature_group_count"] == 1:
            yield Split((lhs_spec[1], rhs_spec[1]), None)


def _gather(params: Params, out: Shape, operand: Shape, indices: Shape) -> Iterator[Split]:
    numbers = params["dimension_numbers"]
    paired = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    for index_axis, axis in enumerate(other_axes(len(out), numbers.offset_dims)):
        yield Split((paired.get(index_axis), index_axis), axis)


def _scatter_add(params: Params, out: Shape, *shapes: Shape) -> Iterator[Split]:
    numbers = params["dimension_numbers"]
    update_axes = other_axes(len(shapes[2]), numbers.update_window_dims)
    for axis, index_axis in zip(
        numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True
    ):
        yield Split((axis, index_axis, update_axes[index_axis]), axis)


def _random_bits(_: Params, out: Shape, keys: Shape) -> Iterator[Split]:
    return (Split((axis if axis < len(keys) else None,), axis) for axis in range(len(out)))


def _bitcast(params: Params, out: Shape, x: Shape) -> Iterator[Split]:
    return _elementwise(params, out, x) if out == x else iter(())


def _resized(_: Params, out: Shape, x: Shape) -> list[int]:
    return [axis for axis, n in enumerate(out) if n != x[axis]]


def _padded(params: Params, out: Shape, x: Shape) -> list[int]:
    return [axis for axis, padding in enumerate(params["padding_config"]) if any(padding)]


def _named(setting: str) -> Callable[..., Iterator[Split]]:
    return _untouched(lambda params, out, x: [params[setting]])


_RULES: dict[str, Callable[..., Iterator[Split]]] = {
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(
        ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "split"), _named("axis")
    ),
    "reduce_sum": _sum,
    "iota": _elementwise,
    "random_bits": _random_bits,
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast,
    "transpose": _transpose,
    "reshape": _reshape,
    "squeeze": _squeeze,
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "gather": _gather,
    "scatter-add": _scatter_add,
    "slice": _untouched(_resized),
    "pad": _untouched(_padded),
    "rev": _untouched(lambda params, out, x: params["dimensions"]),
    "concatenate": _named("dimension"),
}
