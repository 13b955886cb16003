"""Which axes of a primitive's operands and results are one dimension of the model.

A link only steers shardings. A missing or a loose one costs communication, never correctness.
"""

from collections.abc import Callable, Iterator

from anfgrad.ir import ops
from anfgrad.ir.axes import other_axes
from anfgrad.ir.graph import Node
from anfgrad.ir.types import is_array
from anfgrad.passes.chunk.axes import Params, Shape, Split, splits


def links(node: Node) -> list[Split]:
    """The ways to slice a node, and those that only XLA's partitioner can carry out."""
    op = node.op
    if not isinstance(op, ops.Prim) or op.name not in _MORE:
        return splits(node)
    if not all(is_array(atom.type) for atom in node.inputs):
        return []
    shapes = [atom.type.shape for atom in node.inputs]
    return [*splits(node), *_MORE[op.name](op.params, node.outputs[0].type.shape, *shapes)]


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


def _same_lengths(_: Params, out: Shape, *shapes: Shape) -> Iterator[Split]:
    for axis, n in enumerate(out):
        if all(shape[axis] == n for shape in shapes if len(shape) == len(out)):
            yield Split(tuple(axis if len(shape) == len(out) else None for shape in shapes), axis)


def _along(setting: str) -> Callable[..., Iterator[Split]]:
    def rule(params: Params, out: Shape, *shapes: Shape) -> Iterator[Split]:
        yield Split((params[setting],) * len(shapes), params[setting])

    return rule


def _stack(params: Params, out: Shape, *shapes: Shape) -> Iterator[Split]:
    for axis in range(len(out) - 1):
        yield Split((axis,) * len(shapes), axis + (axis >= params["axis"]))


def _unstack(params: Params, out: Shape, x: Shape) -> Iterator[Split]:
    return (Split((axis + (axis >= params["axis"]),), axis) for axis in range(len(out)))


def _output_features(params: Params, out: Shape, lhs: Shape, rhs: Shape) -> Iterator[Split]:
    _, rhs_spec, out_spec = params["dimension_numbers"]
    if params["batch_group_count"] == params["feature_group_count"] == 1:
        yield Split((None, rhs_spec[0]), out_spec[1])


def _gathered_rows(params: Params, out: Shape, operand: Shape, _: Shape) -> Iterator[Split]:
    numbers = params["dimension_numbers"]
    kept = other_axes(len(operand), numbers.collapsed_slice_dims, numbers.operand_batching_dims)
    for old, new in zip(kept, numbers.offset_dims, strict=True):
        if operand[old] == out[new]:
            yield Split((old, None), new)


def _scattered_rows(params: Params, out: Shape, *shapes: Shape) -> Iterator[Split]:
    numbers, updates = params["dimension_numbers"], shapes[2]
    kept = other_axes(len(out), numbers.inserted_window_dims, numbers.operand_batching_dims)
    for axis, window in zip(kept, numbers.update_window_dims, strict=True):
        if out[axis] == updates[window] and axis not in numbers.scatter_dims_to_operand_dims:
            yield Split((axis, None, window), axis)
    for index_axis, axis in enumerate(other_axes(len(updates), numbers.update_window_dims)):
        if index_axis not in numbers.scatter_indices_batching_dims:
            yield Split((None, index_axis, axis), None)


_MORE: dict[str, Callable[..., Iterator[Split]]] = {
    **dict.fromkeys(
        (
            *("dynamic_slice", "dynamic_update_slice", "sort", "top_k", "tile"),
            *("reduce_window_max", "reduce_window_min", "reduce_window_sum"),
            *("select_and_scatter_add", "sharding_constraint", "bitcast_convert_type"),
        ),
        _same_lengths,
    ),
    "split": _along("axis"),
    "concatenate": _along("dimension"),
    "stack": _stack,
    "unstack": _unstack,
    "conv_general_dilated": _output_features,
    "gather": _gathered_rows,
    "scatter-add": _scattered_rows,
}
