"""What takes a step's memory, by the user's lines, and the advice when a budget is refused."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from anfgrad.compiler.budget import show_bytes
from anfgrad.compiler.program import Program
from anfgrad.compiler.room import Room
from anfgrad.compiler.search import NoPlanFitsError
from anfgrad.ir import ops
from anfgrad.ir.analysis.cost import Costs
from anfgrad.ir.analysis.phases import is_jax_backward, phase_of
from anfgrad.ir.errors import MemoryBudgetError
from anfgrad.ir.graph import Graph, Node
from anfgrad.ir.source import Phase, where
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


def jax_gradient_line(graph: Graph) -> str | None:
    """A line that `jax.grad` differentiated, if any.

    Only forward nodes count, since a rule that we derive from `jax.vjp` looks the same.
    """
    pending, seen = [graph], {graph}
    while pending:
        for node in pending.pop().nodes:
            if phase_of(node) is not Phase.FORWARD:
                continue
            if is_jax_backward(node):
                return where(node.source) or "an unknown line"
            pending += [inner for inner in node.op.graphs if inner not in seen]
            seen.update(node.op.graphs)
    return None


@contextlib.contextmanager
def with_budget_advice() -> Iterator[None]:
    """Around a search, so that its failure tells the user what takes the memory."""
    try:
        yield
    except NoPlanFitsError as error:
        advice = _budget_advice(error.smallest, error.room)
        raise MemoryBudgetError(advice, error.smallest.peak_bytes) from None


def _budget_advice(smallest: Program, room: Room) -> str:
    graph, costs, minimum = smallest.graph, smallest.costs, smallest.peak_bytes
    tensors, card = largest_tensors(graph, costs, 5), None if smallest.budget else costs.target.name
    limit = show_bytes(room.limit)
    memory = f"the {limit} that it may use of the {card}" if card else f"a memory_budget of {limit}"
    ending = ", and its largest other tensors are:" if tensors else "."
    lines = [
        f"{graph.name} does not fit in {memory}. The smallest "
        f"budget that works is {minimum} bytes ({show_bytes(minimum)}). Its arguments and results "
        f"take {show_bytes(room.fixed_bytes)}{ending}",
        *map(str, tensors),
    ]
    if line := jax_gradient_line(graph):
        lines.append(f"The gradient of {line} comes from {JAX_GRAD_ADVICE}")
    more = "Shard it over more devices with `parallel=`" if card else "Raise the budget"
    lines.append(f"{more}, donate the arguments that the step replaces, or use a smaller batch.")
    return "\n".join(lines)
