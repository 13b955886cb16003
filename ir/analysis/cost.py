"""Rough costs of nodes. They only rank choices: measurements have the last word on memory."""

import math
from collections.abc import Hashable, Iterable, Sequence, Set

from anfgrad.ir import ops
from anfgrad.ir.analysis.fusion import is_free, is_fused, materialised
from anfgrad.ir.attention import Attention, tiling
from anfgrad.ir.families import ELEMENTWISE, REDUCTIONS, TRANSCENDENTAL, TRANSCENDENTAL_FLOPS
from anfgrad.ir.graph import Atom, Graph, Node
from anfgrad.ir.target import Target
from anfgrad.ir.types import nbytes, size

# A `while` is costed as if it took this many trips.
_ASSUMED_TRIPS = 16
_MOVES = frozenset(
    ["concatenate", "stack", "pad", "gather", "dynamic_slice", "dynamic_update_slice"]
) | {"get", "swap", "psum", "all_gather", "all_to_all", "reduce_scatter", "ppermute"}
# These only say where a value lies. Any traffic between devices is estimated with the strategy.
_PLACEMENTS = frozenset({"sharding_constraint", "reshard", "device_put", "pvary"})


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


class Costs:
    """Estimated seconds and FLOPs on one target, memoised for each graph."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._graphs: dict[Graph, tuple[float, float]] = {}
        self._leaves: dict[Hashable, tuple[float, float]] = {}

    def is_fused(self, node: Node) -> bool:
        return is_fused(node, self.target.longest_fused_row)

    def materialised(self, nodes: Sequence[Node], outputs: Iterable[Atom]) -> set[Atom]:
        return materialised(nodes, outputs, self.target.longest_fused_row)

    def seconds(self, nodes: Sequence[Node]) -> float:
        """Of a run of nodes, whose last gives its result."""
        return self.of_nodes(nodes, nodes[-1].outputs if nodes else ())[0]

    def of_nodes(self, nodes: Sequence[Node], outputs: Iterable[Atom]) -> tuple[float, float]:
        seconds = flops = 0.0
        stored = self.materialised(nodes, outputs)
        for node in nodes:
            more_seconds, more_flops = self.of_node(node)
            seconds += more_seconds + self.to_store(node, stored)
            flops += more_flops
        return seconds, flops

    def of_graph(self, graph: Graph) -> tuple[float, float]:
        if graph not in self._graphs:
            self._graphs[graph] = self.of_nodes(graph.nodes, graph.outputs)
        return self._graphs[graph]

    def to_store(self, node: Node, stored: Set[Atom]) -> float:
        """The further seconds that a fused node takes if it ends a kernel, as `stored` says."""
        if stored.isdisjoint(node.outputs) or not self.is_fused(node):
            return 0.0
        target = self.target
        passes = 0 if self._is_copy(node) else target.passes_if_stored
        return target.kernel_seconds + passes * total_bytes(node.outputs) / target.bandwidth

    def _is_copy(self, node: Node) -> bool:
        """A transpose is one, unless it moves whole rows on a target that fuses those."""
        if not (isinstance(node.op, ops.Prim) and node.op.name == "transpose"):
            return False
        *others, last = node.op.params["permutation"] or [0]
        return not self.target.longest_fused_row or last != len(others)

    def of_node(self, node: Node) -> tuple[float, float]:
        """A fused node is costed as one within a kernel."""
        op = node.op
        if isinstance(op, ops.Custom) and self.is_fused(node):
            return self.of_nodes(op.graph.nodes, ())
        if op.graphs:
            seconds, flops = max(map(self.of_graph, op.graphs))
            repeats = getattr(op, "length", _ASSUMED_TRIPS if isinstance(op, ops.While) else 1)
            repeats *= 3 if isinstance(op, ops.J) else 1
            return seconds * repeats, flops * repeats
        if isinstance(op, Attention):
            return tiling.cost(op, self.target)
        if not isinstance(op, ops.Prim):
            return 0.0, 0.0
        key = (op, *[atom.type for atom in node.inputs])
        if key not in self._leaves:
            seconds, flops = (0.0, 0.0) if is_free(node) else self._of_leaf(node)
            start = 0.0 if self.is_fused(node) else self.target.kernel_seconds
            self._leaves[key] = start + seconds, flops
        return self._leaves[key]

    def _of_leaf(self, node: Node) -> tuple[float, float]:
        target, name = self.target, node.op.name
        written, elements = total_bytes(node.outputs), sum(size(v.type) for v in node.outputs)
        if name in ELEMENTWISE:
            flops = elements * (TRANSCENDENTAL_FLOPS if name in TRANSCENDENTAL else 1)
            moved = target.passes_if_fused * written
            return flops / target.vector_rate + moved / target.bandwidth, flops
        if name in _MOVES or self._is_copy(node):
            return 2 * written / target.bandwidth, 0.0
        if name == "transpose" or name in _PLACEMENTS:
            return 0.0, 0.0
        traffic = (total_bytes(node.inputs) + written) / target.bandwidth
        if flops := matmul_flops(node):
            return flops / target.matmul_rate(node.inputs[0].type.dtype) + traffic, flops
        if name in REDUCTIONS:
            flops = size(node.inputs[0].type)
            return flops / target.vector_rate if self.is_fused(node) else traffic, flops
        # An opaque kernel, a sort, a factorisation: never cheap.
        return 16 * traffic, 16 * elements
