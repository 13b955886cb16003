"""A model of the memory that XLA needs for some nodes. The driver checks it against XLA's own."""

from collections.abc import Sequence

from anfgrad.ir import ops
from anfgrad.ir.analysis.cost import total_bytes
from anfgrad.ir.analysis.fusion import materialised
from anfgrad.ir.graph import Atom, Graph, Node
from anfgrad.ir.target import Target
from anfgrad.ir.types import nbytes


class MemoryModel:
    def __init__(self, target: Target) -> None:
        self._longest_row = target.longest_fused_row
        self._graphs: dict[Graph, int] = {}

    def of_graph(self, graph: Graph) -> int:
        if graph not in self._graphs:
            self._graphs[graph] = self.peak(graph.nodes, graph.outputs)
        return self._graphs[graph]

    def peak(self, nodes: Sequence[Node], outputs: Sequence[Atom]) -> int:
        """The most bytes that the nodes hold at once, with their outputs but not their inputs."""
        stored = materialised(nodes, outputs, self._longest_row)
        end = dict.fromkeys(outputs, len(nodes))
        for i in reversed(range(len(nodes))):
            node, read_at = nodes[i], i
            for output in node.outputs:
                if output not in stored:  # Its operands must last until its readers run.
                    read_at = max(read_at, end.get(output, i))
            for atom in node.inputs:
                end[atom] = max(read_at, end.get(atom, 0))
        released = [0] * (len(nodes) + 1)
        live = peak = 0
        for i, node in enumerate(nodes):
            for output in node.outputs:
                if output in stored:
                    live += (size := nbytes(output.type))
                    released[end.get(output, i)] += size
            peak = max(peak, live + (self._within(node) if node.op.graphs else 0))
            live -= released[i]
        return peak

    def _within(self, node: Node) -> int:
        inner = max(map(self.of_graph, node.op.graphs))
        is_loop = isinstance(node.op, ops.Scan | ops.While)
        if is_loop:  # A carry that is updated in place needs no second buffer.
            return max(inner - total_bytes(_updated_in_place(node.op.graphs[-1])), 0)
        return max(inner - total_bytes(node.outputs), 0)


def _updated_in_place(body: Graph) -> list[Atom]:
    names = ("dynamic_update_slice", "add", "add_any", "While")
    results = set(body.outputs)
    return [v for node in body.nodes if node.op.name in names for v in node.outputs if v in results]
