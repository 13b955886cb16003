"""Finds a gradient from `jax.grad` that the planner has to leave as it is."""

from typing import NamedTuple

from anfgrad.ir import ops
from anfgrad.ir.analysis.phases import jax_gradients
from anfgrad.ir.graph import Graph
from anfgrad.passes.recompute.recovery import obstacle
from anfgrad.report.makers import line_near


class Unplanned(NamedTuple):
    line: str | None

    def __str__(self) -> str:
        place = f" at {self.line}" if self.line else ""
        return f"jax.grad cannot be planned, for a ref, a callback or a print{place}"


def unplanned_gradient(traced: Graph) -> Unplanned | None:
    pending, seen = [traced], {traced}
    while pending:
        graph = pending.pop()
        for gradient in jax_gradients(graph.nodes):
            if node := obstacle(graph, gradient):
                return Unplanned(line_near(node))
        # Within a `J`, it is part of a forward pass that is planned as a whole.
        inner = {g for n in graph.nodes if not isinstance(n.op, ops.J) for g in n.op.graphs} - seen
        pending += inner
        seen |= inner
    return None
