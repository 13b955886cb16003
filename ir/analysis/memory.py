"""A model of the memory that XLA needs for some nodes, for the planner and for the report.

It takes the nodes in order, and knows nothing of XLA's scheduler. So the search checks each plan
against XLA's own analysis.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from anfgrad.ir import ops
from anfgrad.ir.analysis.cost import matmul_flops, total_bytes
from anfgrad.ir.analysis.fusion import materialised
from anfgrad.ir.attention import Attention, tiling
from anfgrad.ir.families import IN_PLACE
from anfgrad.ir.graph import Atom, Graph, Node, Var
from anfgrad.ir.target import Target
from anfgrad.ir.types import nbytes, size


class Buffer(NamedTuple):
    value: Var
    first: int  # The positions of the nodes between which it is live, both included.
    last: int


class MemoryModel:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._graphs: dict[Graph, int] = {}

    def of_graph(self, graph: Graph) -> int:
        if graph not in self._graphs:
            self._graphs[graph] = self.peak(graph.nodes, graph.outputs)
        return self._graphs[graph]

    def peak(self, nodes: Sequence[Node], outputs: Sequence[Atom]) -> int:
        """The most bytes that the nodes hold at once, with their outputs but not their inputs."""
        live = live_bytes(self.buffers(nodes, outputs), len(nodes))
        return max((held + self.within(node) for held, node in zip(live, nodes)), default=0)

    def buffers(self, nodes: Sequence[Node], outputs: Sequence[Atom]) -> list[Buffer]:
        stored = materialised(nodes, outputs, self._target.longest_fused_row)
        last_read = dict.fromkeys(outputs, len(nodes) - 1)
        found = []
        for i in reversed(range(len(nodes))):
            node, read_at = nodes[i], i
            for output in node.outputs:
                if output in stored:
                    found.append(Buffer(output, i, last_read.get(output, i)))
                else:  # It is fused into its readers, so its operands must last until they run.
                    read_at = max(read_at, last_read.get(output, i))
            for j, atom in enumerate(node.inputs):
                is_overwritten = j in _overwritten(node)
                last_read[atom] = max(read_at - is_overwritten, last_read.get(atom, 0))
        return found

    def within(self, node: Node) -> int:
        """What a node holds while it runs, beyond its operands and results."""
        if isinstance(node.op, Attention):
            return tiling.scratch_bytes(node.op, self._target)
        if not node.op.graphs:
            return self._scratch(node) if matmul_flops(node) else 0
        inner = max(map(self.of_graph, node.op.graphs))
        is_loop = isinstance(node.op, ops.Scan | ops.While)
        # A carry that is updated in place needs no second buffer.
        counted = _updated_in_place(node.op.graphs[-1]) if is_loop else node.outputs
        return max(inner - total_bytes(counted), 0)

    def _scratch(self, product: Node) -> int:
        narrow = [x for x in (*product.inputs, *product.outputs) if x.type.dtype.itemsize < 4]
        copies = sum(4 * size(x.type) for x in narrow) if self._target.widens_products else 0
        return copies + (image_copy_bytes(product) if self._target.copies_images else 0)


def image_copy_bytes(node: Node) -> int:
    if not (isinstance(node.op, ops.Prim) and node.op.name == "conv_general_dilated"):
        return 0
    return nbytes(node.inputs[0].type) * math.prod(node.op.params["lhs_dilation"])


def live_bytes(buffers: Sequence[Buffer], count: int) -> list[int]:
    """The bytes of those buffers that are live while each of `count` nodes runs."""
    change = [0] * (count + 1)
    for value, first, last in buffers:
        change[first] += (size := nbytes(value.type))
        change[last + 1] -= size
    return list(itertools.accumulate(change[:count]))


def _overwritten(node: Node) -> range:
    """The positions of the operands whose buffers its results take."""
    if isinstance(op := node.op, ops.Scan):
        return range(op.consts, op.consts + op.carries)
    return range(op.name in IN_PLACE)


def _updated_in_place(body: Graph) -> list[Var]:
    names = ("dynamic_update_slice", "add", "add_any", "While", "Scan")
    results = set(body.outputs)
    return [v for node in body.nodes if node.op.name in names for v in node.outputs if v in results]
