"""What a compiled graph shows about the user's lines."""

from typing import NamedTuple

from anfgrad.compiler.budget import show_bytes
from anfgrad.ir import ops
from anfgrad.ir.analysis.cost import Costs
from anfgrad.ir.analysis.phases import Phase, phase_of
from anfgrad.ir.graph import Graph, Node
from anfgrad.ir.source import where
from anfgrad.ir.types import Type, nbytes, show

JAX_GRAD_ADVICE = "jax.grad, which cannot be planned: use ag.grad or ag.value_and_grad."


class Tensor(NamedTuple):
    type: Type
    operation: str
    line: str | None

    def __str__(self) -> str:
        size = show_bytes(nbytes(self.type))
        return f"{size:>10}  {show(self.type)} {self.operation}  {self.line or ''}"


def line_near(node: Node) -> str | None:
    """Its own line or, for a loop that a pass made, the first one inside it."""
    inside = (n for graph in node.op.graphs for inner in graph.walk() for n in inner.nodes)
    return where(node.source) or next(filter(None, (where(n.source) for n in inside)), None)


def largest_tensors(graph: Graph, costs: Costs, count: int) -> list[Tensor]:
    """The largest values that get a buffer and are no result, one for each line and size."""

    callers: dict[Graph, Node] = {}
    stored: list[tuple[Type, Node, Graph]] = []
    for inner in graph.walk():
        buffers = costs.materialised(inner.nodes, inner.outputs).difference(graph.outputs)
        for node in inner.nodes:
            callers.update(dict.fromkeys(node.op.graphs, node))
            if not isinstance(node.op, ops.Call | ops.Cond):
                stored += [(v.type, node, inner) for v in node.outputs if v in buffers]

    found: dict[tuple[str | None, int], Tensor] = {}
    for type, node, inner in sorted(stored, key=lambda entry: -nbytes(entry[0])):
        if len(found) == count or not nbytes(type):
            break
        line = line_near(node) or line_near(callers.get(inner, node))
        found.setdefault((line, nbytes(type)), Tensor(type, node.op.name, line))
    return list(found.values())


def is_jax_backward(node: Node) -> bool:
    """JAX's reverse mode leaves its mark on the names of nodes."""
    names = str(node.source.name_stack) if node.source else ""
    return "transpose(" in names and "jvp(" in names


def jax_gradient_line(graph: Graph) -> str | None:
    """A line that `jax.grad` differentiated, if any. Our own derived rules bear JAX's mark too."""
    pending, seen = [graph], {graph}
    while pending:
        for node in pending.pop().nodes:
            if phase_of(node.source) is not Phase.FORWARD:
                continue
            if is_jax_backward(node):
                return where(node.source) or "an unknown line"
            pending += [inner for inner in node.op.graphs if inner not in seen]
            seen.update(node.op.graphs)
    return None


def budget_advice(
    graph: Graph, costs: Costs, budget: int, minimum: int, fixed: int, *, is_asked: bool
) -> str:
    """Unless the budget `is_asked` for, it is the device's memory."""
    tensors, card = largest_tensors(graph, costs, 5), None if is_asked else costs.target.name
    limit = show_bytes(budget)
    room = f"the {limit} that it may use of the {card}" if card else f"a memory_budget of {limit}"
    lines = [
        f"{graph.name} does not fit in {room}. The smallest "
        f"budget that works is {minimum} bytes ({show_bytes(minimum)}). Its arguments and results "
        f"take {show_bytes(fixed)}{', and its largest other tensors are:' if tensors else '.'}",
        *map(str, tensors),
    ]
    if line := jax_gradient_line(graph):
        lines.append(f"The gradient of {line} comes from {JAX_GRAD_ADVICE}")
    more = "Spread it over more devices with `parallel=`" if card else "Raise the budget"
    lines.append(f"{more}, donate the arguments that the step replaces, or use a smaller batch.")
    return "\n".join(lines)
