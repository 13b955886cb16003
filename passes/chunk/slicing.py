"""Along which of a primitive's axes the loop can run it in slices, and its op for one slice."""

import math
from collections.abc import Callable

from anfgrad.ir import ops
from anfgrad.ir.analysis.axis_flow import CUMULATIVE, AxisFlow, Kind, axis_flows
from anfgrad.ir.families import ELEMENTWISE, REDUCTIONS
from anfgrad.ir.graph import Node, types_of
from anfgrad.ir.random_bits import can_draw_in_slices
from anfgrad.ir.types import is_distributed, size

# The parameter that spells out the result's shape.
_SHAPE_PARAM = {
    "broadcast_in_dim": "shape",
    "iota": "shape",
    "reshape": "new_sizes",
    "slice": "limit_indices",
    "dynamic_slice": "slice_sizes",
}
_ALONG_ANY_AXIS = (ELEMENTWISE | REDUCTIONS | CUMULATIVE).union(
    _SHAPE_PARAM.keys() - {"dynamic_slice"},
    ("transpose", "squeeze", "split", "concatenate", "pad", "rev"),
    ("bitcast_convert_type", "dot_general"),
)
# These run in slices of their examples, and not of a kernel's features or of a table's rows.
_ALONG_SOME_AXES: dict[str, Callable[[Node, AxisFlow], bool]] = {
    "conv_general_dilated": lambda _, flow: flow.inputs[0] is not None,
    "gather": lambda _, flow: flow.inputs[1] is not None,
    "scatter-add": lambda node, flow: None not in flow.inputs or _fills_a_small_table(node, flow),
    "random_bits": lambda node, _: can_draw_in_slices(node),
}


def _fills_a_small_table(scatter: Node, flow: AxisFlow) -> bool:
    """As a position bias's gradient does. Each slice adds a whole table to the sum."""
    table, _, updates = types_of(scatter.inputs)
    return (
        flow.kind is Kind.SUMMED and table.dtype.itemsize >= 4 and 64 * size(table) <= size(updates)
    )


def sliceable_flows(node: Node) -> list[AxisFlow]:
    if any(is_distributed(atom.type) for atom in (*node.inputs, *node.outputs)):
        return []
    flows = (flow for flow in axis_flows(node) if flow.kind is not Kind.MIXED)
    if allows := _ALONG_SOME_AXES.get(node.op.name):
        return [flow for flow in flows if allows(node, flow)]
    return list(flows) if node.op.name in _ALONG_ANY_AXIS else []


def sliced_op(op: ops.Prim, flow: AxisFlow, length: int) -> ops.Prim:
    """`op` for slices of this length."""
    param, axis = _SHAPE_PARAM.get(op.name), flow.output
    if op.name == "gather" and flow.inputs[1] is None:
        param, axis = "slice_sizes", flow.inputs[0]
    if param is None or axis is None:
        return op
    shape = list(op.params[param])
    shape[axis] = length
    return op.with_params(**{param: tuple(shape)})


def slice_size(length: int, slices: float) -> int:
    """A divisor of `length` if one is near, since a shorter last slice is compiled separately."""
    most = max(1, math.floor(round(length / slices, 6)))
    return next((size for size in range(most, most // 2, -1) if length % size == 0), most)
