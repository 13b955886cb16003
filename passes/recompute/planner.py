"""Plans each gradient to fit an allowance: each `J`, and each that JAX has already expanded.

As in Rockmate (Zhao et al., 2023), each segment has a menu of options, and a dynamic program over
the chain of segments picks from them. It sees one gradient at a time, treats it as a chain however
its values skip, and never reorders it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence

from anfgrad.ad.differentiator import Differentiator
from anfgrad.ad.expand import is_innermost_j
from anfgrad.ir import ops
from anfgrad.ir.analysis.cost import Costs, total_bytes
from anfgrad.ir.analysis.phases import JaxGradient
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Graph, Node, Op
from anfgrad.passes.recompute.gradients import held_by_a_join
from anfgrad.passes.recompute.marking import segmentations_of_j
from anfgrad.passes.recompute.menus import Menus, largest_value
from anfgrad.passes.recompute.problem import CHUNK_SHARES, Allowance, Plan, Problem
from anfgrad.passes.recompute.recovery import Recovery, recoverable_gradients

_MOST_SLICES = 256
# Nothing will differentiate or batch what these hold.
_PLAIN_HOLDERS = (ops.Call, ops.Cond, ops.Scan, ops.While)


class Planner:
    """One serves every attempt at a step, so that a second attempt reuses the menus.

    Under a `vmap`, the graph and the allowance are those of one of its `lanes`.
    """

    def __init__(self, differentiator: Differentiator, costs: Costs) -> None:
        self.differentiator, self.costs = differentiator, costs
        self._menus = Menus(differentiator, costs)
        self._recovery = Recovery(self._menus)
        self._problems: dict[Hashable, Problem] = {}

    def plan(self, graph: Graph, allowance: Allowance, lanes: int = 1) -> tuple[Graph, Plan]:
        """Put marks in each innermost `J`."""
        if ops.J not in graph.features:
            return graph, Plan()
        builder, plan = Builder(share=False), Plan()
        for i, node in enumerate(graph.nodes):
            op, own = node.op, Plan()
            if isinstance(op, ops.J) and is_innermost_j(op):
                op, own = self._plan_j(op, graph.nodes[i:], allowance, lanes)
            elif isinstance(op, ops.Batched):
                inner, own = self.plan(op.graph, allowance.times(1 / op.length), lanes * op.length)
                op = op.with_graphs([inner])
            elif ops.J in op.features:
                op, own = _within(graph, node, allowance, functools.partial(self.plan, lanes=lanes))
            plan = plan.merged(own)
            builder.copy(node, None if op is node.op else op)
        return builder.finish_like(graph), plan

    def _plan_j(
        self, op: ops.J, nodes: Sequence[Node], allowance: Allowance, lanes: int
    ) -> tuple[Op, Plan]:
        """`nodes` are the `J`'s own and all that follow it."""
        if not self._is_worth_planning(op.graph.nodes, allowance):
            return op, Plan()
        gradients = nodes[0].outputs[-len(op.wrt) :] if op.gives_gradients else ()
        joined = held_by_a_join(nodes[1:], gradients)
        held = tuple(i for i, x in zip(op.wrt, gradients, strict=False) if x in joined)
        if (key := (op.graph, op.wrt, op.seeded, held)) not in self._problems:
            cut = functools.partial(segmentations_of_j, op, held, self._menus)
            self._problems[key] = Problem(cut(), functools.partial(cut, within_layers=True))
        problem = self._problems[key]
        planned, plan = problem.solve(allowance, lanes)
        return op.with_graphs([dataclasses.replace(problem.graph, nodes=tuple(planned))]), plan

    def plan_jax_gradients(self, graph: Graph, allowance: Allowance) -> tuple[Graph, Plan]:
        """Cut again each gradient that `jax.grad` left in the graph, or in its loops and calls."""

        @functools.cache
        def transform(graph: Graph, allowance: Allowance) -> tuple[Graph, Plan]:
            builder, plan = Builder(share=False), Plan()
            for node in graph.nodes:
                op = node.op
                if isinstance(op, _PLAIN_HOLDERS) and not (node.source and node.source.jax_pass):
                    op, own = _within(graph, node, allowance, transform)
                    plan = plan.merged(own)
                builder.copy(node, None if op == node.op else op)
            graph = builder.finish_like(graph)
            for gradient in reversed(recoverable_gradients(graph)):
                graph, own = self._plan_recovered(graph, gradient, allowance)
                plan = plan.merged(own)
            return graph, plan

        return transform(graph, allowance)

    def _plan_recovered(
        self, graph: Graph, gradient: JaxGradient, allowance: Allowance
    ) -> tuple[Graph, Plan]:
        if self._is_worth_planning(graph.nodes[gradient.start : gradient.turn], allowance):
            nodes, plan = Problem(self._recovery.segmentations(graph, gradient)).solve(allowance, 1)
        else:
            nodes, plan = self._recovery.with_cells_cut(graph, gradient), Plan()
        nodes = (*graph.nodes[: gradient.start], *nodes, *graph.nodes[gradient.stop :])
        return graph if nodes == graph.nodes else dataclasses.replace(graph, nodes=nodes), plan

    def plan_slices(self, graph: Graph, allowance: Allowance) -> Plan:
        """For a step with no gradient of ours, where only the size of slices can be chosen."""
        if allowance.size == math.inf:
            return Plan()
        largest = largest_value(graph.nodes)
        least = max(largest / _MOST_SLICES, self.costs.target.smallest_chunk_bytes)
        size = max(allowance.size * CHUNK_SHARES[0], least)
        is_fastest = size >= min(largest, self.costs.target.chunk_bytes)
        return Plan(chunk_bytes=size, is_fastest=is_fastest, is_smallest=size == least)

    def _is_worth_planning(self, forward: Sequence[Node], allowance: Allowance) -> bool:
        """Where memory is slow enough for slices to pay, so does recomputing cheap values."""
        return allowance.size < math.inf or _made_bytes(forward) > 8 * self.costs.target.chunk_bytes


def _made_bytes(nodes: Sequence[Node]) -> int:
    return sum(
        max(_made_bytes(inner.nodes) for inner in node.op.graphs) * getattr(node.op, "length", 1)
        if node.op.graphs
        else total_bytes(node.outputs)
        for node in nodes
    )


def _within(
    graph: Graph,
    node: Node,
    allowance: Allowance,
    plan: Callable[[Graph, Allowance], tuple[Graph, Plan]],
) -> tuple[Op, Plan]:
    """Plan a node's graphs, in the room left by what a loop carries, such as a sum of gradients."""
    op, held = node.op, 0
    if isinstance(op, ops.Scan | ops.While):
        params = set(graph.params)
        held = total_bytes(x for x in node.inputs[op.consts :][: op.carries] if x not in params)
    graphs, plans = zip(*(plan(g, allowance.less(held)) for g in op.graphs), strict=True)
    merged = functools.reduce(Plan.merged, plans)
    peak = merged.peak + held if merged.gradients else 0
    return op.with_graphs(graphs), dataclasses.replace(merged, peak=peak)
