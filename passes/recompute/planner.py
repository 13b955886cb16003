"""Plans each `J` to fit an allowance, by putting marks on segments of its forward graph.

The marks then decide how `ad` cuts each segment's K graph.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from anfgrad.ad.custom import j_inputs
from anfgrad.ad.differentiator import Differentiator
from anfgrad.ad.expand import is_innermost_j
from anfgrad.ad.kgraph import unmasked
from anfgrad.ir import ops
from anfgrad.ir.builder import Builder
from anfgrad.ir.cost import Costs, total_bytes
from anfgrad.ir.graph import Atom, Graph, Node, Var
from anfgrad.passes.extract import Liveness, as_call
from anfgrad.passes.group import open_lone_calls
from anfgrad.passes.recompute.chain import Chain, Option, Segment, peak_of, seconds_of
from anfgrad.passes.recompute.loops import deepen, with_mark
from anfgrad.passes.recompute.menus import Choice, Menus, largest_value
from anfgrad.passes.recompute.segments import boundaries

# No plan may take more than this many times the FLOPs of the fastest.
MOST_FLOPS = 4.0
# Slices are tried at these shares of the allowance.
_CHUNK_SHARES = (1 / 8, 1 / 32)
_SMALLEST_CHUNK = 2**14
_MOST_SLICES = 256


@dataclass
class Plan:
    """What the planner expects of the marks that it placed."""

    peak: float = 0.0  # The gradient's working bytes, by the model.
    chunk_bytes: float = math.inf
    is_fastest: bool = True
    is_smallest: bool = True
    gradients: int = 0


class Planner:
    """One serves every attempt at a step, so that a second attempt reuses the menus."""

    def __init__(self, differentiator: Differentiator, costs: Costs) -> None:
        self.differentiator, self.costs = differentiator, costs
        self.menus = Menus(differentiator, costs)
        self._problems: dict[tuple[Graph, tuple[int, ...], tuple[int, ...]], _Problem] = {}

    def plan(self, graph: Graph, allowance: float, plan: Plan) -> Graph:
        """An allowance of zero asks for the smallest plan. `plan` is updated."""
        if ops.J not in graph.features:
            return graph
        builder = Builder(share=False)
        for node in graph.nodes:
            op = node.op
            if isinstance(op, ops.J) and is_innermost_j(op):
                if allowance == math.inf and not self._is_faster_if_planned(op.graph):
                    builder.copy(node)
                    continue
                key = (op.graph, op.wrt, op.seeded)
                if key not in self._problems:
                    self._problems[key] = _Problem(op, self)
                op = op.with_graphs([self._problems[key].solve(allowance, plan)])
            elif isinstance(op, ops.Batched):
                each = Plan()
                op = op.with_graphs([self.plan(op.graph, allowance / op.length, each)])
                _merge(plan, each, op.length)
            elif ops.J in op.features:
                op = op.with_graphs([self.plan(inner, allowance, plan) for inner in op.graphs])
            builder.copy(node, op)
        return builder.finish_like(graph)

    def _is_faster_if_planned(self, graph: Graph) -> bool:
        """Where memory is slow enough for slices to pay, so does recomputing cheap values."""
        return _made_bytes(graph) > 8 * self.costs.machine.chunk_bytes

    def chunk_bytes(self, graph: Graph, allowance: float, plan: Plan) -> float:
        """The size of slices. For a step with no gradient of ours, they are the whole plan."""
        default = self.costs.machine.chunk_bytes
        if not plan.gradients and allowance < math.inf:
            largest = largest_value(graph.nodes)
            least = max(largest / _MOST_SLICES, _SMALLEST_CHUNK)
            plan.chunk_bytes = max(allowance * _CHUNK_SHARES[0], least)
            plan.is_fastest = plan.chunk_bytes >= min(largest, default)
            plan.is_smallest = plan.chunk_bytes == least
        return min(plan.chunk_bytes, default)


def _made_bytes(graph: Graph) -> int:
    return sum(
        max(map(_made_bytes, node.op.graphs)) * getattr(node.op, "length", 1)
        if node.op.graphs
        else total_bytes(node.outputs)
        for node in graph.nodes
    )


def _merge(plan: Plan, other: Plan, copies: int = 1) -> None:
    plan.peak = max(plan.peak, other.peak * copies)
    plan.chunk_bytes = min(plan.chunk_bytes, other.chunk_bytes * copies)
    plan.is_fastest &= other.is_fastest
    plan.is_smallest &= other.is_smallest
    plan.gradients += other.gradients


class _Problem:
    """One `J`, with each way to cut it into segments."""

    def __init__(self, op: ops.J, planner: Planner) -> None:
        self.default = planner.costs.machine.chunk_bytes
        graph = open_lone_calls(op.graph)
        active = planner.differentiator.activity.values(graph, j_inputs(op))
        useful: set[Atom] = {graph.outputs[i] for i in op.seeded}
        for node in reversed(graph.nodes):
            if not useful.isdisjoint(node.outputs):
                useful.update(node.inputs)
        cuts = dict.fromkeys(tuple(boundaries(graph, around_largest=x)) for x in (False, True))
        self.layouts = [_Segments(graph, each, active, useful, planner) for each in cuts]
        self.largest = largest_value(graph.nodes)

    def solve(self, allowance: float, plan: Plan) -> Graph:
        default = self.default
        # The last layout leaves the largest values inside segments, where they can be chunked.
        first = self.layouts[-1 if self.largest > default else 0]
        fastest = first.chain(default, allowance == math.inf).fastest
        if peak_of(fastest) <= allowance:
            _merge(plan, Plan(peak_of(fastest), default, True, False, 1))
            return first.rebuilt(fastest)
        most_flops = MOST_FLOPS * sum(option.flops for option in fastest)
        least = min(layout.chain(default).least_peak() for layout in self.layouts)
        ways = self._ways(allowance or least / 4)
        limit, is_smallest = allowance, False
        while True:
            found = [
                (seconds_of(options), -size, layout, options)
                for layout, size in ways
                if (options := layout.chain(size).fastest_within(limit)) is not None
                and sum(option.flops for option in options) <= most_flops
            ]
            if found:
                break
            if not is_smallest:
                ways, is_smallest = self._ways(least / 4), True
                limit = min(layout.chain(size).least_peak() for layout, size in ways)
            limit = limit * 1.03 + 1
        _, size, layout, options = min(found, key=lambda entry: entry[:2])
        _merge(plan, Plan(peak_of(options), -size, False, is_smallest, 1))
        return layout.rebuilt(options)

    def _ways(self, allowance: float) -> list[tuple["_Segments", float]]:
        """Each layout, with each size of slice that is worth trying."""
        sizes = {
            2 ** math.floor(math.log2(max(allowance * s, _SMALLEST_CHUNK))) for s in _CHUNK_SHARES
        }
        smaller = sorted(size for size in sizes if size < min(self.largest, self.default))
        return list(itertools.product(self.layouts, [self.default, *smaller]))


class _Segments:
    """A forward graph that is cut at `cuts`."""

    def __init__(
        self,
        graph: Graph,
        cuts: Sequence[int],
        active: set[Atom],
        useful: set[Atom],
        planner: Planner,
    ) -> None:
        self.graph, self.cuts, self.planner = graph, cuts, planner
        self.active, self.useful = active, useful
        self.liveness = Liveness(graph)
        self.calls = [
            with_mark(graph.nodes[start:stop], self.liveness.exported(start, stop), ops.Cell())
            for start, stop in itertools.pairwise(cuts)
        ]
        self._chains: dict[tuple[float, bool], Chain] = {}

    def chain(self, chunk_bytes: float, any_size: bool = False) -> Chain:
        if (way := (chunk_bytes, any_size)) not in self._chains:
            crossing = self.liveness.crossing()
            held: set[Atom] = {*self.graph.params}
            segments = []
            for i, call in enumerate(self.calls):
                fresh = [isinstance(x, Var) and x not in held for x in call.inputs]
                held.update(call.inputs)
                segments.append(self._segment(i, call, fresh, crossing[self.cuts[i]], way))
            self._chains[way] = Chain(segments)
        return self._chains[way]

    def _segment(
        self, i: int, call: Node, is_new: Sequence[bool], entering: float, way: tuple[float, bool]
    ) -> Segment:
        active = tuple(atom in self.active for atom in call.inputs)
        seeds = unmasked(v in self.active and v in self.useful for v in call.outputs)
        is_last = i == len(self.calls) - 1
        menu = []
        for e in self.planner.menus.estimates(call.op, active, seeds, is_last, *way):
            # An input is charged to the first segment that reads it; parameters exist anyway.
            kept = e.kept + total_bytes(call.inputs[j] for j in e.kept_inputs if is_new[j])
            peak = max(kept, entering + e.working)
            menu.append(Option(i, i + 1, kept, peak, e.seconds, e.flops, e.choice))
        return Segment(menu, entering, *self.planner.costs.of_node(call))

    def rebuilt(self, options: Sequence[Option]) -> Graph:
        return dataclasses.replace(self.graph, nodes=tuple(self._nodes(options)))

    def _nodes(self, options: Sequence[Option]) -> list[Node]:
        nodes = []
        for option in options:
            span = self.cuts[option.start], self.cuts[option.stop]
            if option.nested:
                inner = self._nodes(option.nested)
                nodes.append(as_call(inner, self.liveness.exported(*span), "nest", ops.Recompute()))
                continue
            choice: Choice = option.choice
            call = self.calls[option.start]
            if choice.mark is None:
                nodes += self.graph.nodes[slice(*span)]
            else:
                nodes.append(
                    call._replace(op=ops.Call(deepen(call.op.graphs[0], choice.depth), choice.mark))
                )
        return nodes
