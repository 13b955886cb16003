"""Rough costs of nodes. They only rank choices: measurements have the last word on memory."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from anfgrad.ir import ops
from anfgrad.ir.families import ELEMENTWISE, REDUCTIONS, TRANSCENDENTAL, VIEWS
from anfgrad.ir.graph import Atom, Graph, Node
from anfgrad.ir.types import nbytes, size

# A `while` is costed as if it took this many trips.
_ASSUMED_TRIPS = 16
_TRANSCENDENTAL_FLOPS = 16
# However small a node is, this many cost about as much as one launch.
_NODES_IN_A_DISPATCH = 64
_MOVES = frozenset(
    ["concatenate", "stack", "pad", "gather", "dynamic_slice", "dynamic_update_slice"]
)


@dataclass(frozen=True)
class Machine:
    """What passes know of a device."""

    platform: str
    matmul_rate: float  # FLOPs a second.
    vector_rate: float  # FLOPs a second outside matmuls and convolutions.
    bandwidth: float  # Bytes a second.
    keep_price: float  # The seconds that it costs to keep one byte for the backward pass.
    dispatch: float  # The seconds that it costs to launch one executable.
    link_rate: float = 1e10  # Bytes a second between devices.
    bucket_bytes: float = 25 * 2**20  # Of a message that sums gradients across devices.
    chunk_bytes: float = math.inf  # Larger values are faster in slices, whatever the budget.
    # On a mesh, the lengths of the axes that are split over devices, which no loop should slice.
    sharded_lengths: frozenset[int] = frozenset()


def total_bytes(atoms: Iterable[Atom]) -> int:
    return sum(nbytes(atom.type) for atom in atoms)


def matmul_flops(node: Node) -> int:
    op = node.op
    if not isinstance(op, ops.Prim):
        return 0
    if op.name == "dot_general":
        (contracted, _), _ = op.params["dimension_numbers"]
        depth = math.prod(node.inputs[0].type.shape[axis] for axis in contracted)
    elif op.name == "conv_general_dilated":
        kernel = node.inputs[1].type
        depth = size(kernel) // max(1, kernel.shape[op.params["dimension_numbers"].rhs_spec[0]])
    else:
        return 0
    return 2 * depth * size(node.outputs[0].type)


def is_free(node: Node) -> bool:
    """Whether XLA folds the node into its readers' indexing."""
    name = node.op.name
    return (name in VIEWS and name != "transpose") or name in ("iota", "Zeros", "stop_gradient")


class Costs:
    """Estimated seconds and FLOPs on one machine, memoised for each graph."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._graphs: dict[Graph, tuple[float, float]] = {}
        self._leaves: dict[Hashable, tuple[float, float]] = {}

    def seconds(self, nodes: Iterable[Node]) -> float:
        return self.of_nodes(nodes)[0]

    def of_nodes(self, nodes: Iterable[Node]) -> tuple[float, float]:
        seconds = flops = 0.0
        for more_seconds, more_flops in map(self.of_node, nodes):
            seconds, flops = seconds + more_seconds, flops + more_flops
        return seconds, flops

    def of_graph(self, graph: Graph) -> tuple[float, float]:
        if graph not in self._graphs:
            self._graphs[graph] = self.of_nodes(graph.nodes)
        return self._graphs[graph]

    def of_node(self, node: Node) -> tuple[float, float]:
        op = node.op
        if op.graphs:
            seconds, flops = max(map(self.of_graph, op.graphs))
            repeats = getattr(op, "length", _ASSUMED_TRIPS if isinstance(op, ops.While) else 1)
            repeats *= 3 if isinstance(op, ops.J) else 1
            return seconds * repeats, flops * repeats
        if not isinstance(op, ops.Prim):
            return 0.0, 0.0
        key = (op, *[atom.type for atom in node.inputs])
        if key not in self._leaves:
            seconds, flops = (0.0, 0.0) if is_free(node) else self._of_leaf(node)
            self._leaves[key] = seconds + self.machine.dispatch / _NODES_IN_A_DISPATCH, flops
        return self._leaves[key]

    def _of_leaf(self, node: Node) -> tuple[float, float]:
        machine, name = self.machine, node.op.name
        written, elements = total_bytes(node.outputs), sum(size(v.type) for v in node.outputs)
        if name in ELEMENTWISE:  # It is fused, so it seldom touches memory.
            flops = elements * (_TRANSCENDENTAL_FLOPS if name in TRANSCENDENTAL else 1)
            return flops / machine.vector_rate + written / machine.bandwidth / 4, flops
        if name in _MOVES or name == "transpose":
            return 2 * written / machine.bandwidth, 0.0
        traffic = (total_bytes(node.inputs) + written) / machine.bandwidth
        if flops := matmul_flops(node):
            return flops / machine.matmul_rate + traffic, flops
        if name in REDUCTIONS:
            return traffic, size(node.inputs[0].type)
        # An opaque kernel, a sort, a factorisation: never cheap.
        return 16 * traffic, 16 * elements
