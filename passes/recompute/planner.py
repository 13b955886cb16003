"""Plans each `J` to fit an allowance, by putting marks on segments of its forward graph.

The marks then decide how `ad` cuts each segment's K graph. As in Rockmate (Zhao et al., 2023), each
segment has a menu of options, and a dynamic program over the chain of segments picks from them.
It sees one gradient at a time, treats it as a chain however its values skip, and never reorders it.
"""

import dataclasses
import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from anfgrad.ad.custom import j_inputs
from anfgrad.ad.differentiator import Differentiator
from anfgrad.ad.expand import is_innermost_j
from anfgrad.ad.kgraph import unmasked
from anfgrad.ir import ops
from anfgrad.ir.analysis.cost import Costs, total_bytes
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Atom, Graph, Node, Op
from anfgrad.passes.extract import Liveness, as_call
from anfgrad.passes.group import open_lone_calls
from anfgrad.passes.recompute.chain import Chain, Option, Segment, peak_of, seconds_of
from anfgrad.passes.recompute.loops import with_loop_policy, with_mark
from anfgrad.passes.recompute.menus import Choice, Estimate, Menus, largest_value
from anfgrad.passes.recompute.segments import boundaries

# No plan may take more than this many times the FLOPs of the fastest.
MOST_FLOPS = 4.0
# Slices are tried at these shares of the allowance.
_CHUNK_SHARES = (1 / 8, 1 / 32)
_SMALLEST_CHUNK = 2**14
_MOST_SLICES = 256
# A plan may take this much more time, to be quicker to compile.
_SLIGHT = 0.005
# Allowances that nothing fits. One gives the fastest of the smallest plans, and the other the
# smallest plan with the thinnest slices, which may measure smaller still.
SMALLEST, THINNEST = 1, 0
# The sizes of slice on a menu, and whether memory is unlimited.
_MenuKey = tuple[tuple[float, ...], bool]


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
    """One serves every attempt at a step, so that a second attempt reuses the menus."""

    def __init__(self, differentiator: Differentiator, costs: Costs) -> None:
        self.differentiator, self.costs = differentiator, costs
        self.menus = Menus(differentiator, costs)
        self._problems: dict[tuple[Graph, tuple[int, ...], tuple[int, ...]], _Problem] = {}

    def plan(self, graph: Graph, allowance: float, lanes: int = 1) -> tuple[Graph, Plan]:
        """`allowance` is the working memory that a gradient may use.

        Under a `vmap`, the graph and the allowance are those of one of its `lanes`.
        """
        if ops.J not in graph.features:
            return graph, Plan()
        builder, plan = Builder(share=False), Plan()
        for node in graph.nodes:
            op = node.op
            if isinstance(op, ops.J) and is_innermost_j(op):
                is_needed = allowance < math.inf or self._is_faster_if_planned(op.graph)
                planned = [self._problem(op).solve(allowance, lanes)] if is_needed else []
            elif isinstance(op, ops.Batched):
                planned = [self.plan(op.graph, allowance / op.length, lanes * op.length)]
            else:
                inner = op.graphs if ops.J in op.features else ()
                planned = [self.plan(each, allowance, lanes) for each in inner]
            plan = functools.reduce(Plan.merged, (own for _, own in planned), plan)
            builder.copy(node, op.with_graphs([new for new, _ in planned]) if planned else None)
        return builder.finish_like(graph), plan

    def plan_slices(self, graph: Graph, allowance: float) -> Plan:
        """For a step with no gradient of ours, where only the size of slices can be chosen."""
        if allowance == math.inf:
            return Plan()
        largest = largest_value(graph.nodes)
        least = max(largest / _MOST_SLICES, _SMALLEST_CHUNK)
        size = max(allowance * _CHUNK_SHARES[0], least)
        is_fastest = size >= min(largest, self.costs.target.chunk_bytes)
        return Plan(chunk_bytes=size, is_fastest=is_fastest, is_smallest=size == least)

    def _problem(self, op: ops.J) -> "_Problem":
        if (key := (op.graph, op.wrt, op.seeded)) not in self._problems:
            self._problems[key] = _Problem(op, self)
        return self._problems[key]

    def _is_faster_if_planned(self, graph: Graph) -> bool:
        """Where memory is slow enough for slices to pay, so does recomputing cheap values."""
        return _made_bytes(graph) > 8 * self.costs.target.chunk_bytes


def _made_bytes(graph: Graph) -> int:
    return sum(
        max(map(_made_bytes, node.op.graphs)) * getattr(node.op, "length", 1)
        if node.op.graphs
        else total_bytes(node.outputs)
        for node in graph.nodes
    )


class _Problem:
    """One `J`, with each way to cut it into segments."""

    def __init__(self, op: ops.J, planner: Planner) -> None:
        self.default = planner.costs.target.chunk_bytes
        graph = open_lone_calls(op.graph)
        active = planner.differentiator.activity.values(graph, j_inputs(op))
        useful: set[Atom] = {graph.outputs[i] for i in op.seeded}
        for node in reversed(graph.nodes):
            if not useful.isdisjoint(node.outputs):
                useful.update(node.inputs)
        cuts = dict.fromkeys(tuple(boundaries(graph, around_largest=x)) for x in (False, True))
        self.segmentations = [_Segments(graph, each, active, useful, planner) for each in cuts]
        self.largest = largest_value(graph.nodes)

    def solve(self, allowance: float, lanes: int) -> tuple[Graph, Plan]:
        default = (self.default,)
        # The last segmentation has the largest values inside segments, where they can be chunked.
        first = self.segmentations[-1 if self.largest > self.default else 0]
        fastest = first.chain(default, allowance == math.inf).fastest
        if peak_of(fastest) <= allowance:
            plan = Plan(peak_of(fastest) * lanes, self.default * lanes, True, False, 1)
            return first.marked(fastest, lanes), plan
        most_flops = MOST_FLOPS * sum(option.flops for option in fastest)
        least = min(segments.chain(default).least_peak() for segments in self.segmentations)
        menus = [] if allowance == THINNEST else [self._chunk_sizes(allowance)]
        limit, is_smallest = allowance, False
        while True:
            found = [
                (segments, sizes, options)
                for segments, sizes in itertools.product(self.segmentations, menus)
                if (options := segments.chain(sizes).fastest_within(limit)) is not None
                and sum(option.flops for option in options) <= most_flops
            ]
            if found:
                break
            if not is_smallest:
                # The smallest plans have one size of slice. Segments that chose their own would
                # fill the limit by the model, which leaves out kernels' scratch space.
                menus, is_smallest = [(size,) for size in self._chunk_sizes(least / 3)], True
                chains = (each.chain(sizes) for each in self.segmentations for sizes in menus)
                limit = min(chain.least_peak() for chain in chains)
            limit = limit * 1.03 + 1
        if allowance == THINNEST:
            found = [entry for entry in found if entry[1] == min(sizes for _, sizes, _ in found)]
        segments, sizes, options = min(found, key=lambda entry: seconds_of(entry[2]))
        options = segments.with_fewer_variants(options, sizes, limit)
        # A segment that is inlined has no call to hold its size of slice, so the step takes that.
        choices = list(_choices(options))
        inlined = [choice for choice in choices if not _stays_a_call(choice.mark)]
        size = min(choice.chunk_bytes for choice in inlined or choices)
        plan = Plan(peak_of(options) * lanes, size * lanes, False, is_smallest, 1)
        return segments.marked(options, lanes), plan

    def _chunk_sizes(self, allowance: float) -> tuple[float, ...]:
        """Those that are worth trying. Each segment picks its own."""
        sizes = {
            2 ** math.floor(math.log2(max(allowance * s, _SMALLEST_CHUNK))) for s in _CHUNK_SHARES
        }
        return (*sorted(n for n in sizes if n < min(self.largest, self.default)), self.default)


def _choices(options: Sequence[Option]) -> Iterator[Choice]:
    for option in options:
        yield from _choices(option.nested) if option.nested else [option.choice]


def _stays_a_call(mark: ops.Mark | None) -> bool:
    return isinstance(mark, ops.Cell) or mark == ops.Recompute()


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
        self._chains: dict[_MenuKey, Chain] = {}

    def chain(self, chunk_sizes: tuple[float, ...], any_size: bool = False) -> Chain:
        if (key := (chunk_sizes, any_size)) not in self._chains:
            crossing = self.liveness.crossing()
            menus = [self._estimates(call, key) for call in self.calls]
            # An input is charged to the first segment that may keep it; parameters exist anyway.
            keepers: dict[Atom, list[int]] = defaultdict(list)
            for i, (call, menu) in enumerate(zip(self.calls, menus, strict=True)):
                for j in {j for estimate in menu for j in estimate.kept_inputs}:
                    keepers[call.inputs[j]].append(i)
            for x in keepers.keys() & {*self.graph.params, *self.graph.arrays}:
                del keepers[x]
            segments = [
                self._segment(i, menu, keepers, crossing[self.cuts[i]])
                for i, menu in enumerate(menus)
            ]
            self._chains[key] = Chain(segments)
        return self._chains[key]

    def _estimates(self, call: Node, key: _MenuKey) -> list[Estimate]:
        assert isinstance(call.op, ops.Call)
        active = tuple(atom in self.active for atom in call.inputs)
        seeds = unmasked(v in self.active and v in self.useful for v in call.outputs)
        return self.planner.menus.estimates(call.op, active, seeds, call is self.calls[-1], *key)

    def _segment(
        self,
        i: int,
        estimates: Sequence[Estimate],
        keepers: Mapping[Atom, list[int]],
        entering: float,
    ) -> Segment:
        call, menu = self.calls[i], []
        own = {j: x for j, x in enumerate(call.inputs) if x in keepers and keepers[x][0] == i}
        for e in estimates:
            # An input that a later segment may keep is charged here, whichever option is taken.
            inputs = {x for j, x in own.items() if j in e.kept_inputs or keepers[x][-1] > i}
            kept = e.kept + total_bytes(inputs)
            peak = max(kept, entering + e.working)
            menu.append(Option(i, i + 1, kept, peak, e.seconds, e.flops, e.choice))
        return Segment(menu, entering, *self.planner.costs.of_node(call))

    def with_fewer_variants(
        self, options: list[Option], chunk_sizes: tuple[float, ...], limit: float
    ) -> list[Option]:
        """Each way to run a layer is more executables to compile, so a rare one has to pay."""
        segments, most = self.chain(chunk_sizes).segments, seconds_of(options) * (1 + _SLIGHT)
        layers: dict[Op, list[int]] = defaultdict(list)
        for i, option in enumerate(options):
            if not option.nested:
                layers[self.calls[option.start].op].append(i)
        for positions in layers.values():
            (usual, _), *rare = Counter(options[i].choice for i in positions).most_common()
            for choice, _ in reversed(rare):
                plainer = list(options)
                for i in (i for i in positions if options[i].choice == choice):
                    menu = segments[options[i].start].menu
                    plainer[i] = next((o for o in menu if o.choice == usual), options[i])
                if seconds_of(plainer) <= most and peak_of(plainer) <= limit:
                    options = plainer
        return options

    def marked(self, options: Sequence[Option], lanes: int) -> Graph:
        return dataclasses.replace(self.graph, nodes=tuple(self._nodes(options, lanes)))

    def _nodes(self, options: Sequence[Option], lanes: int) -> list[Node]:
        nodes = []
        for option in options:
            span = self.cuts[option.start], self.cuts[option.stop]
            if option.nested:
                inner = self._nodes(option.nested, lanes)
                nodes.append(as_call(inner, self.liveness.exported(*span), "nest", ops.Recompute()))
                continue
            choice: Choice = option.choice
            call = self.calls[option.start]
            if choice.mark is None:
                nodes += self.graph.nodes[slice(*span)]
            else:
                graph = with_loop_policy(call.op.graphs[0], choice.policy)
                size = min(choice.chunk_bytes * lanes, self.planner.costs.target.chunk_bytes)
                nodes.append(call._replace(op=ops.Call(graph, choice.mark, size)))
        return nodes
