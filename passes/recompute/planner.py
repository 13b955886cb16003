"""Plans each gradient to fit an allowance: each `J`, and each that JAX has already expanded.

As in Rockmate (Zhao et al., 2023), each segment has a menu of options, and a dynamic program over
the chain of segments picks from them. It sees one gradient at a time, treats it as a chain however
its values skip, and never reorders it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

from anfgrad.ad.differentiator import Differentiator
from anfgrad.ad.expand import is_innermost_j
from anfgrad.ir import ops
from anfgrad.ir.analysis.cost import Costs, total_bytes
from anfgrad.ir.analysis.phases import JaxGradient
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Graph, Node, Op
from anfgrad.passes.recompute.chain import Option, peak_of, seconds_of
from anfgrad.passes.recompute.gradients import held_by_a_join
from anfgrad.passes.recompute.marking import segmentations_of_j
from anfgrad.passes.recompute.menus import Choice, Menus, largest_value
from anfgrad.passes.recompute.recovery import Recovery, recoverable_gradients
from anfgrad.passes.recompute.segmentation import Segmentation

# No plan may take more than this many times the FLOPs of the fastest.
MOST_FLOPS = 4.0
# A value of less than this share of the allowance is left whole.
LARGE_SHARE = 1 / 32
# Slices are tried at these shares of it.
_CHUNK_SHARES = (1 / 8, LARGE_SHARE)
_MOST_SLICES = 256
# Plans whose peaks are within this factor count as equally small.
_STEP = 1.03
# An allowance that nothing fits. It gives the smallest plan, with the thinnest slices.
SMALLEST = 0
# Nothing will differentiate or batch what these hold.
_PLAIN_HOLDERS = (ops.Call, ops.Cond, ops.Scan, ops.While)


@dataclass(frozen=True)
class Plan:
    """What the planner expects of the marks that it placed."""

    peak: float = 0.0  # The gradient's working bytes, by the model.
    chunk_bytes: float = math.inf  # Outside the calls that have a size of their own.
    is_fastest: bool = True
    is_smallest: bool = True
    gradients: int = 0

    def merged(self, other: "Plan") -> "Plan":
        """The plan of a step that runs both, one after the other."""
        return Plan(
            max(self.peak, other.peak),
            min(self.chunk_bytes, other.chunk_bytes),
            self.is_fastest and other.is_fastest,
            self.is_smallest and other.is_smallest,
            self.gradients + other.gradients,
        )


class Planner:
    """One serves every attempt at a step, so that a second attempt reuses the menus.

    An allowance is the working memory that a gradient may use. Under a `vmap`, the graph and the
    allowance are those of one of its `lanes`.
    """

    def __init__(self, differentiator: Differentiator, costs: Costs) -> None:
        self.differentiator, self.costs = differentiator, costs
        self._menus = Menus(differentiator, costs)
        self._recovery = Recovery(self._menus)
        self._problems: dict[Hashable, _Problem] = {}

    def plan(self, graph: Graph, allowance: float, lanes: int = 1) -> tuple[Graph, Plan]:
        """Put marks in each innermost `J`."""
        if ops.J not in graph.features:
            return graph, Plan()
        builder, plan = Builder(share=False), Plan()
        for i, node in enumerate(graph.nodes):
            op, own = node.op, Plan()
            if isinstance(op, ops.J) and is_innermost_j(op):
                op, own = self._plan_j(op, graph.nodes[i:], allowance, lanes)
            elif isinstance(op, ops.Batched):
                inner, own = self.plan(op.graph, allowance / op.length, lanes * op.length)
                op = op.with_graphs([inner])
            elif ops.J in op.features:
                op, own = _within(graph, node, allowance, functools.partial(self.plan, lanes=lanes))
            plan = plan.merged(own)
            builder.copy(node, None if op is node.op else op)
        return builder.finish_like(graph), plan

    def _plan_j(
        self, op: ops.J, nodes: Sequence[Node], allowance: float, lanes: int
    ) -> tuple[Op, Plan]:
        """`nodes` are the `J`'s own and all that follow it."""
        if not self._is_worth_planning(op.graph.nodes, allowance):
            return op, Plan()
        gradients = nodes[0].outputs[-len(op.wrt) :] if op.gives_gradients else ()
        joined = held_by_a_join(nodes[1:], gradients)
        held = tuple(i for i, x in zip(op.wrt, gradients, strict=False) if x in joined)
        if (key := (op.graph, op.wrt, op.seeded, held)) not in self._problems:
            self._problems[key] = _Problem(segmentations_of_j(op, held, self._menus))
        problem = self._problems[key]
        planned, plan = problem.solve(allowance, lanes)
        return op.with_graphs([dataclasses.replace(problem.graph, nodes=tuple(planned))]), plan

    def plan_jax_gradients(self, graph: Graph, allowance: float) -> tuple[Graph, Plan]:
        """Cut again each gradient that `jax.grad` left in the graph, or in its loops and calls."""

        @functools.cache
        def transform(graph: Graph, allowance: float) -> tuple[Graph, Plan]:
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
        self, graph: Graph, gradient: JaxGradient, allowance: float
    ) -> tuple[Graph, Plan]:
        if self._is_worth_planning(graph.nodes[gradient.start : gradient.turn], allowance):
            nodes, plan = _Problem(self._recovery.segmentations(graph, gradient)).solve(
                allowance, 1
            )
        else:
            nodes, plan = self._recovery.with_cells_cut(graph, gradient), Plan()
        nodes = (*graph.nodes[: gradient.start], *nodes, *graph.nodes[gradient.stop :])
        return graph if nodes == graph.nodes else dataclasses.replace(graph, nodes=nodes), plan

    def plan_slices(self, graph: Graph, allowance: float) -> Plan:
        """For a step with no gradient of ours, where only the size of slices can be chosen."""
        if allowance == math.inf:
            return Plan()
        largest = largest_value(graph.nodes)
        least = max(largest / _MOST_SLICES, self.costs.target.smallest_chunk_bytes)
        size = max(allowance * _CHUNK_SHARES[0], least)
        is_fastest = size >= min(largest, self.costs.target.chunk_bytes)
        return Plan(chunk_bytes=size, is_fastest=is_fastest, is_smallest=size == least)

    def _is_worth_planning(self, forward: Sequence[Node], allowance: float) -> bool:
        """Where memory is slow enough for slices to pay, so does recomputing cheap values."""
        return allowance < math.inf or _made_bytes(forward) > 8 * self.costs.target.chunk_bytes


def _made_bytes(nodes: Sequence[Node]) -> int:
    return sum(
        max(_made_bytes(inner.nodes) for inner in node.op.graphs) * getattr(node.op, "length", 1)
        if node.op.graphs
        else total_bytes(node.outputs)
        for node in nodes
    )


def _within(
    graph: Graph, node: Node, allowance: float, plan: Callable[[Graph, float], tuple[Graph, Plan]]
) -> tuple[Op, Plan]:
    """Plan a node's graphs, in the room left by what a loop carries, such as a sum of gradients."""
    op, held = node.op, 0
    if isinstance(op, ops.Scan | ops.While):
        params = set(graph.params)
        held = total_bytes(x for x in node.inputs[op.consts :][: op.carries] if x not in params)
    graphs, plans = zip(*(plan(g, max(allowance - held, SMALLEST)) for g in op.graphs), strict=True)
    merged = functools.reduce(Plan.merged, plans)
    peak = merged.peak + held if merged.gradients else 0
    return op.with_graphs(graphs), dataclasses.replace(merged, peak=peak)


class _Problem:
    """One gradient, with each way to cut it into segments."""

    def __init__(self, segmentations: Sequence[Segmentation]) -> None:
        self.segmentations, self.graph = segmentations, segmentations[0].graph
        target = segmentations[0].menus.costs.target
        self.default, self.least = target.chunk_bytes, target.smallest_chunk_bytes
        self.largest = largest_value(self.graph.nodes)

    def solve(self, allowance: float, lanes: int) -> tuple[Sequence[Node], Plan]:
        first = self.segmentations[-1 if self.largest > self.default else 0]
        fastest = first.chain((self.default,), allowance == math.inf).fastest
        if peak_of(fastest) <= allowance:
            plan = Plan(peak_of(fastest) * lanes, self.default * lanes, True, False, 1)
            return first.planned(fastest, lanes), plan
        most_flops = MOST_FLOPS * sum(option.flops for option in fastest)
        least = min(each.chain((self.default,)).least_peak() for each in self.segmentations)
        # The smallest plans have one size of slice. Segments that chose their own would fill the
        # limit by the model, which leaves out kernels' scratch space.
        thinnest = self._chunk_sizes(least / 3)[:1]
        limit = min(each.chain(thinnest).least_peak() for each in self.segmentations)
        found = None
        if allowance > limit * _STEP:
            sizes = self._chunk_sizes(allowance)
            found = self._fastest(sizes, allowance, most_flops) or self._fastest(
                (*thinnest, *sizes), allowance, most_flops
            )
        is_smallest = found is None
        while found is None:
            limit = limit * _STEP + 1
            found = self._fastest(thinnest, limit, most_flops)
        segments, options = found
        # A segment that is inlined has no call to hold its size of slice, so the step takes that.
        choices = list(_choices(options))
        inlined = [choice for choice in choices if not _stays_a_call(choice.mark)]
        size = min(choice.chunk_bytes for choice in inlined or choices)
        plan = Plan(peak_of(options) * lanes, size * lanes, False, is_smallest, 1)
        return segments.planned(options, lanes), plan

    def _fastest(
        self, sizes: tuple[float, ...], limit: float, most_flops: float
    ) -> tuple[Segmentation, list[Option]] | None:
        found = [
            (segments, options)
            for segments in self.segmentations
            if (options := segments.chain(sizes).fastest_within(limit)) is not None
            and sum(option.flops for option in options) <= most_flops
        ]
        if not found:
            return None
        segments, options = min(found, key=lambda entry: seconds_of(entry[1]))
        return segments, segments.with_fewer_variants(options, sizes, limit)

    def _chunk_sizes(self, allowance: float) -> tuple[float, ...]:
        """Those that are worth trying. Each segment picks its own."""
        sizes = {2 ** math.floor(math.log2(max(allowance * s, self.least))) for s in _CHUNK_SHARES}
        return (*sorted(n for n in sizes if n < min(self.largest, self.default)), self.default)


def _choices(options: Sequence[Option]) -> Iterator[Choice]:
    for option in options:
        yield from _choices(option.nested) if option.nested else [option.choice]


def _stays_a_call(mark: ops.Mark | None) -> bool:
    return isinstance(mark, ops.Cell) or mark == ops.Recompute()
