"""Shares the repeated runs of nodes in one graph, as cells or as a loop.

Equal symbols only suggest a repeat. Each copy is then extracted from its own nodes, and copies are
shared only if those graphs are equal, so a near miss can never get another's result.
"""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from anfgrad.ir import effects, ops
from anfgrad.ir.analysis.cost import Costs
from anfgrad.ir.analysis.phases import is_jax_backward, jax_gradients
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Atom, Graph, Node, Op
from anfgrad.ir.types import size
from anfgrad.passes.extract import Liveness, as_call, extract
from anfgrad.passes.mirror import mirrored_cuts
from anfgrad.passes.outline.repeats import Repeat, find_repeats
from anfgrad.passes.outline.roll import roll

_FEWEST_TRIPS = 8
# Where the back end puts several calls in a launch, a cell need only be this many kernels long.
_SHORTEST_BUNDLED_CELL = 8
# Steps that share their weights need none stacked, and are rolled up to this many launches long.
_LONGEST_TIME_STEP = 8
# Where the first copy starts, the nodes in each, and a call for each.
Run = tuple[int, int, list[Node]]


def unify_calls(graph: Graph) -> Graph:
    """Make marked calls share a graph where theirs differ only in scalar constants."""
    families: dict[Op, dict[Op, tuple[Atom, ...]]] = defaultdict(dict)
    calls = dict.fromkeys(n.op for n in graph.nodes if isinstance(n.op, ops.Call) and n.op.mark)
    for op in calls if len(calls) > 1 else ():
        general, arguments = extract(
            op.graph.nodes, op.graph.outputs, op.graph.name, lift_scalars=True
        )
        families[op.with_graphs([general])][op] = arguments
    shared = {
        op: (general, arguments)
        for general, family in families.items()
        for op, arguments in family.items()
        if len(family) > 1
    }
    if not shared:
        return graph
    nodes = []
    for node in graph.nodes:
        if isinstance(node.op, ops.Call) and node.op in shared:
            family, arguments = shared[node.op]
            # Equal graphs have their own variables, so the arguments are read by position.
            own = next(op for op in families[family] if op == node.op).graphs[0].params
            given: dict[Atom, Atom] = dict(zip(own, node.inputs, strict=True))
            node = node._replace(op=family, inputs=tuple(given.get(x, x) for x in arguments))
        nodes.append(node)
    return Graph(graph.params, tuple(nodes), graph.outputs, graph.name)


def share_repeats(graph: Graph, costs: Costs, *, chained_only: bool) -> Graph:
    """With `chained_only`, each copy must feed the next, as layers do and `tree.map`s do not."""
    if len(graph.nodes) < costs.target.fewest_shared_nodes:
        return graph
    finder = _Finder(graph, costs, chained_only)
    builder, position = Builder(share=False), 0
    for start, period, calls in sorted(finder.runs(), key=lambda run: run[0]):
        for node in graph.nodes[position:start]:
            builder.copy(node)
        finder.emit(builder, start, period, calls)
        position = start + period * len(calls)
    if not position:
        return graph
    for node in graph.nodes[position:]:
        builder.copy(node)
    return builder.finish_like(graph)


def following_a_gradient(nodes: Sequence[Node]) -> set[int]:
    """The positions of each `J` and of JAX's backward passes, and of all that comes of them."""
    found = {i for _, turn, stop in jax_gradients(nodes) for i in range(turn, stop)}
    made: set[Atom] = set()
    for i, node in enumerate(nodes):
        if i in found or ops.J in node.op.features or not made.isdisjoint(node.inputs):
            found.add(i)
            made.update(node.outputs)
    return found


class _Finder:
    def __init__(self, graph: Graph, costs: Costs, chained_only: bool) -> None:
        self.graph, self.costs, self.chained_only = graph, costs, chained_only
        self.liveness, self.gradients = Liveness(graph), jax_gradients(graph.nodes)
        self.taken = np.zeros(len(graph.nodes), bool)
        target = costs.target
        self.shortest_cell = target.launch_seconds
        if target.launches_overlap_work:
            self.shortest_cell = min(
                self.shortest_cell, _SHORTEST_BUNDLED_CELL * target.kernel_seconds
            )

    def symbols(self) -> np.ndarray:
        """A number for each node. One that follows a gradient matches none: `group` shares those.

        Nor does one of JAX's backward passes, whose runs are found from the forward pass's.
        """
        known: dict[Hashable, int] = {}
        later, symbols = following_a_gradient(self.graph.nodes), []
        for i, (op, inputs, _, _) in enumerate(self.graph.nodes):
            if i in later or effects.UNPORTABLE in op.features:
                symbols.append(-1 - i)
            else:
                symbols.append(known.setdefault((op, *[x.type.shape for x in inputs]), len(known)))
        return np.array(symbols, np.int64)

    def runs(self) -> Iterator[Run]:
        repeats = [r for r in find_repeats(self.symbols()) if self.is_worth_it(r)]
        crossing = self.forward_crossing() if repeats else np.zeros(0)
        for whole in repeats:
            free = np.concatenate([[False], ~self.taken[whole.start : whole.stop], [False]])
            for start, stop in (
                np.flatnonzero(np.diff(free)).reshape(-1, 2) + whole.start
            ).tolist():
                repeat = Repeat(start, stop, whole.period)
                if self.is_worth_it(repeat):
                    start, count = _alignment(repeat, crossing)
                    if calls := self.calls(start, repeat.period, count):
                        yield start, repeat.period, calls
                        yield from self.backward_runs(start, repeat.period, count)

    def forward_crossing(self) -> np.ndarray:
        """Without the residuals of JAX's gradients, which would hide where a layer ends."""
        nodes = list(self.graph.nodes)
        for _, turn, stop in self.gradients:
            nodes[turn:stop] = [node._replace(inputs=()) for node in nodes[turn:stop]]
        return Liveness(dataclasses.replace(self.graph, nodes=tuple(nodes))).crossing()

    def backward_runs(self, start: int, period: int, count: int) -> Iterator[Run]:
        """The nodes that JAX's backward pass has for a run of its forward pass."""
        nodes, end = self.graph.nodes, start + period * count
        for first, turn, stop in self.gradients:
            if not (first < start + period and end <= turn):
                continue
            first = min(first, start)
            cuts = [0, *range(start - first, end - first + 1, period), turn - first]
            edges = mirrored_cuts(nodes[first:turn], cuts, nodes[turn:stop])[-2:0:-1]
            spans = itertools.pairwise(turn + edge for edge in edges)
            for length, same in itertools.groupby(spans, lambda span: span[1] - span[0]):
                (at, _), *others = same
                if length and others and not self.taken[at : at + length * (len(others) + 1)].any():
                    yield at, length, self.copies(at, length, len(others) + 1)

    def calls(self, start: int, period: int, count: int) -> list[Node]:
        nodes = self.graph.nodes
        first = nodes[start : start + period]
        in_cells = self.costs.seconds([node for node in first if isinstance(node.op, ops.Call)])
        seconds = self.costs.seconds(first)
        if in_cells > seconds / 2 >= self.shortest_cell / 2 or (
            seconds < self.shortest_cell and not self.is_long(count, period)
        ):
            return []
        copies = [
            nodes[at : at + period] for at in range(start, start + min(count, 3) * period, period)
        ]
        if self.chained_only and not _is_a_chain(copies):
            return []
        return self.copies(start, period, count)

    def copies(self, start: int, period: int, count: int) -> list[Node]:
        nodes, last_read = self.graph.nodes, self.liveness.last_read
        self.taken[start : start + period * count] = True
        starts = range(start, start + period * count, period)
        # Every copy returns what any copy must, so that the last layer is like the rest.
        exported = sorted(
            {
                (i, j)
                for at in starts
                for i, node in enumerate(nodes[at : at + period])
                for j, output in enumerate(node.outputs)
                if last_read.get(output, 0) >= at + period
            }
        )
        return [
            as_call(
                nodes[at : at + period],
                [nodes[at + i].outputs[j] for i, j in exported],
                "layer",
                ops.Cell(),
                lift_scalars=True,
            )
            for at in starts
        ]

    def is_worth_it(self, repeat: Repeat) -> bool:
        return (repeat.count - 1) * repeat.period >= self.costs.target.fewest_shared_nodes

    def is_long(self, count: int, period: int) -> bool:
        """Whether so many copies are worth a loop."""
        return count >= _FEWEST_TRIPS and count * period >= self.costs.target.fewest_rolled_nodes

    def emit(self, builder: Builder, start: int, period: int, calls: Sequence[Node]) -> None:
        nodes = self.graph.nodes
        counts = Counter(call.op for call in calls)
        for op, same in itertools.groupby(calls, lambda call: call.op):
            run = list(same)
            stop = start + period * len(run)
            seconds = self.costs.seconds(nodes[start : start + period])
            longest = self.shortest_cell
            if _reuses_weights(run):
                longest = self.costs.target.launch_seconds * _LONGEST_TIME_STEP
            rolls = self.is_long(len(run), period) and seconds < longest
            read_later, reverse = set(self.liveness.exported(start, stop)), is_jax_backward(run[0])
            if not (rolls and roll(builder, run, read_later, reverse=reverse)):
                is_cell = counts[op] > 1 and seconds >= self.shortest_cell
                for node in run if is_cell else nodes[start:stop]:
                    builder.copy(node, op if node.op == op else None)
            start = stop


def _alignment(repeat: Repeat, crossing: np.ndarray) -> tuple[int, int]:
    """Where the first copy starts, and how many follow: cut where the fewest bytes cross."""
    start, stop, period = repeat
    widths = crossing[start + period : start + 2 * period]
    offset = int(np.argmin(widths[: (stop - start) % period + 1]))
    narrowest = int(np.argmin(widths))
    if repeat.count > 2 and widths[narrowest] * 4 < widths[offset]:
        offset = narrowest
    return start + offset, (stop - start - offset) // period


def _is_a_chain(copies: Sequence[Sequence[Node]]) -> bool:
    """Whether the first feeds the last. In a `tree.map`, a copy can only feed the next."""
    reached: set[Atom] = {output for node in copies[0] for output in node.outputs}
    least = min(2, max((size(x.type) for x in reached), default=0))
    for copy in copies[1:]:
        given, reached = {x for x in reached if size(x.type) >= least}, set()
        for node in copy:
            if not (given.isdisjoint(node.inputs) and reached.isdisjoint(node.inputs)):
                reached.update(node.outputs)
    return bool(reached)


def _reuses_weights(calls: Sequence[Node]) -> bool:
    """Whether most of what a call reads is the same for the next, as with time steps."""
    pairs = list(zip(calls[0].inputs, calls[-1].inputs, strict=True))
    return 2 * sum(size(a.type) for a, b in pairs if a is b) >= sum(size(a.type) for a, _ in pairs)
