"""Traces a value to the user's operation that makes it, through our own loops, calls and fences."""

from typing import NamedTuple

from anfgrad.ir import ops
from anfgrad.ir.attention import Attention
from anfgrad.ir.graph import Atom, Graph, Node
from anfgrad.ir.source import where

# These only pass a value on: by the position of the operand.
_PASSING = {"reshape": 0, "squeeze": 0, "copy": 0, "dynamic_update_slice": 1}
_NAMES = {ops.Scan: "scan", ops.While: "while_loop", ops.Cond: "cond"}


class Maker(NamedTuple):
    operation: str
    line: str | None


def line_near(node: Node) -> str | None:
    """Its own line or, for a loop that a pass made, the first one inside it."""
    inside = (n for graph in node.op.graphs for inner in graph.walk() for n in inner.nodes)
    return where(node.source) or next(filter(None, (where(n.source) for n in inside)), None)


class Makers:
    def __init__(self) -> None:
        self._producers: dict[int, tuple[Graph, dict[Atom, Node]]] = {}

    def producers(self, graph: Graph) -> dict[Atom, Node]:
        if id(graph) not in self._producers:  # Equal graphs have variables of their own.
            self._producers[id(graph)] = graph, {v: n for n in graph.nodes for v in n.outputs}
        return self._producers[id(graph)][1]

    def of(self, graph: Graph, value: Atom, *, in_loop: bool = False) -> Maker | None:
        """None for a value that the graph is given."""
        if (node := self.producers(graph).get(value)) is None:
            return None
        op, position, found = node.op, node.outputs.index(value), None
        if op.graphs and not isinstance(op, ops.Custom):
            inner = op.graphs[-1:] if isinstance(op, ops.While) else op.graphs
            is_loop = isinstance(op, ops.Scan | ops.While)
            each = (self.of(g, g.outputs[position], in_loop=is_loop) for g in inner)
            found = next(filter(None, each), None)
        elif isinstance(op, ops.Fence):
            found = self.of(graph, node.inputs[position], in_loop=in_loop)
        elif op.name in _PASSING:
            found = self.of(graph, node.inputs[_PASSING[op.name]], in_loop=in_loop)
        elif in_loop and op.name in ("add", "add_any") and node.inputs[0] in graph.params:
            found = self.of(graph, node.inputs[1])  # One term of a sum over the trips.
        if found:
            return found._replace(line=found.line or line_near(node))
        name = op.name if isinstance(op, ops.Prim | Attention) else _NAMES.get(type(op), "copy")
        return Maker(name, line_near(node))
