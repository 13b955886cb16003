"""What a compiled graph keeps for its backward pass and what it computes again, by source line."""

import functools
from collections import Counter
from collections.abc import Iterable

from anfgrad.ir import ops
from anfgrad.ir.analysis.cost import Costs
from anfgrad.ir.analysis.fusion import is_free
from anfgrad.ir.analysis.phases import is_jax_backward, phase_of
from anfgrad.ir.attention import Attention, tiling
from anfgrad.ir.graph import Atom, Graph, Node
from anfgrad.ir.source import Phase
from anfgrad.ir.types import nbytes
from anfgrad.report.makers import Makers, line_near

# An amount for each `file:line`.
ByLine = Counter[str | None]


class Residuals:
    """Each answer is worked out once for each distinct graph."""

    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self.kept_bytes = functools.cache(self._kept_bytes)
        self.recomputed_bytes = functools.cache(self._recomputed_bytes)
        self.recomputed_seconds = functools.cache(self._recomputed_seconds)
        self.recomputed_flops = functools.cache(self._recomputed_flops)
        self._phases = functools.cache(self._phases_of)
        self._makers = Makers()

    def _phases_of(self, graph: Graph) -> list[Phase]:
        """A loop that holds part of a backward pass, as a chunked one may, counts as part of it."""
        return [
            Phase.BACKWARD
            if (own := _own_phase(node)) is Phase.FORWARD
            and any(Phase.BACKWARD in self._phases(inner) for inner in node.op.graphs)
            else own
            for node in graph.nodes
        ]

    def made_in(self, graph: Graph, phase: Phase) -> set[Atom]:
        nodes = zip(graph.nodes, self._phases(graph), strict=True)
        return {v for node, own in nodes if own is phase for v in node.outputs}

    def kept(self, graph: Graph) -> set[Atom]:
        """The buffers that the graph's forward nodes make and its later phases read."""
        return self._handed_on(graph, Phase.FORWARD, (Phase.BACKWARD, Phase.RECOMPUTED))

    def kept_within(self, node: Node) -> ByLine:
        """The bytes that a gradient inside the node keeps, such as one for each microbatch."""
        inner = node.op.graphs if _own_phase(node) is Phase.FORWARD else ()
        most = max(map(self.kept_bytes, inner), key=Counter.total, default=Counter())
        return _lifted(most, node, 1)

    def _kept_bytes(self, graph: Graph) -> ByLine:
        within = max(map(self.kept_within, graph.nodes), key=Counter.total, default=Counter())
        return self._by_line(graph, self.kept(graph)) + within

    def _recomputed_bytes(self, graph: Graph) -> ByLine:
        """Of the buffers that the backward pass reads, those that were not kept."""
        found = self._by_line(graph, self._handed_on(graph, Phase.RECOMPUTED, (Phase.BACKWARD,)))
        for node in graph.nodes:
            if node.op.graphs and phase_of(node) is not Phase.RECOMPUTED:
                inner = max(map(self.recomputed_bytes, node.op.graphs), key=Counter.total)
                found.update(_lifted(inner, node, getattr(node.op, "length", 1)))
        return found

    def _recomputed_seconds(self, graph: Graph, is_recomputed: bool = False) -> ByLine:
        found: ByLine = Counter()
        for node in graph.nodes:
            again = is_recomputed or phase_of(node) is Phase.RECOMPUTED
            seconds = self._costs.of_node(node)[0]
            if node.op.graphs and seconds:
                inner = max(node.op.graphs, key=self._costs.of_graph)
                trips = seconds / self._costs.of_graph(inner)[0]
                found.update(_lifted(self.recomputed_seconds(inner, again), node, trips))
            elif again:
                found.update(_lifted(Counter([None]), node, seconds))
        return found

    def _recomputed_flops(self, graph: Graph) -> float:
        total = 0.0
        for node in graph.nodes:
            flops = self._costs.of_node(node)[1]
            if phase_of(node) is Phase.RECOMPUTED:
                total += flops
            elif isinstance(node.op, Attention):
                total += tiling.recomputed_flops(node.op, self._costs.target)
            elif node.op.graphs and flops:
                inner = max(node.op.graphs, key=self._costs.of_graph)
                total += flops * self.recomputed_flops(inner) / self._costs.of_graph(inner)[1]
        return total

    def _handed_on(self, graph: Graph, maker: Phase, readers: Iterable[Phase]) -> set[Atom]:
        phases = self._phases(graph)
        pending = [
            x for node, own in zip(graph.nodes, phases) if own in readers for x in node.inputs
        ]
        if not pending:
            return set()
        made, producers = self.made_in(graph, maker), self._makers.producers(graph)
        stored, seen = self._costs.materialised(graph.nodes, graph.outputs), set()
        while pending:
            if (atom := pending.pop()) in made and atom not in seen:
                seen.add(atom)
                # What XLA fuses into its reader holds its operands in its place.
                pending += () if atom in stored else _operands_of(producers[atom], atom)
        return {atom for atom in seen & stored if not is_free(producers[atom])}

    def _by_line(self, graph: Graph, atoms: set[Atom]) -> ByLine:
        found: ByLine = Counter()
        for atom in (v for node in graph.nodes for v in node.outputs if v in atoms):
            maker = self._makers.of(graph, atom)
            found[maker.line if maker else None] += nbytes(atom.type)
        return found


def _operands_of(node: Node, output: Atom) -> tuple[Atom, ...]:
    if isinstance(node.op, ops.Fence):
        return (node.inputs[node.outputs.index(output)],)
    return node.inputs


def _own_phase(node: Node) -> Phase:
    phase = phase_of(node)
    return Phase.BACKWARD if phase is Phase.FORWARD and is_jax_backward(node) else phase


def _lifted(amounts: ByLine, node: Node, times: float) -> ByLine:
    """Amounts from inside a node. What has no line there, as in a library, takes the node's."""
    lifted: ByLine = Counter()
    for line, amount in amounts.items():
        lifted.update({line or line_near(node): amount * times})
    return lifted
