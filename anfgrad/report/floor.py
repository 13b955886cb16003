"""Accounts for every byte of a program's peak by the user's lines, and says why each part stays."""

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anfgrad.backend_xla.schedule import Repeat, Schedule
from anfgrad.compiler.program import Program
from anfgrad.ir import ops
from anfgrad.ir.analysis.cost import total_bytes
from anfgrad.ir.analysis.fusion import is_fused
from anfgrad.ir.analysis.memory import MemoryModel, live_bytes
from anfgrad.ir.analysis.titles import line_of
from anfgrad.ir.graph import Atom, Graph, Node
from anfgrad.ir.source import Phase
from anfgrad.ir.types import Type, nbytes
from anfgrad.passes.chunk.slicing import sliceable_flows
from anfgrad.report.live import live_at
from anfgrad.report.makers import Maker, Makers, line_near
from anfgrad.report.residuals import Residuals


class Why(enum.StrEnum):
    RESULT = "a result with a buffer of its own"
    CARRIED = "carried by a loop"
    KEPT = "kept for the backward pass, which recomputes the rest from it"
    WAITING = "a gradient that waits for the others"
    PASSED = "passed whole from one part of the step to the next"
    SLICE = "no larger than a slice"
    UNSLICEABLE = "made or read by `{}`, which cannot run in slices"
    BETWEEN_LOOPS = "passed whole into or out of a loop or a branch"
    WHOLE = "read whole, so slices would save nothing"
    SCRATCH = "XLA's own copies and working space"
    KERNEL = "XLA's working space, beside `{}`, which cannot run in slices"


class Holding(NamedTuple):
    size: int
    type: Type | None  # None for XLA's own space.
    maker: Maker
    why: Why
    culprit: Maker | None = None  # The operation that `why` names.


class Floor:
    """With the step's arguments and captured arrays, the `holdings` add up to its peak."""

    def __init__(self, program: Program) -> None:
        self._program, self._model = program, MemoryModel(program.costs.target)
        self._makers, self._residuals = Makers(), Residuals(program.costs)
        self.holdings = list(self._at_the_peak(program.schedule, is_a_trip=False))

    def _at_the_peak(self, schedule: Schedule, *, is_a_trip: bool) -> Iterator[Holding]:
        if not schedule.steps:
            return
        totals, size = schedule.bytes_at_each_step(), schedule.bytes_on_one_device
        at, given = schedule.peak_step, {*schedule.params, *schedule.constants}
        step, counted = schedule.steps[at], live_at(schedule, at)
        live = [x for x, origin in counted.items() if origin not in given]
        yield from self._between_launches(schedule, at, live, is_a_trip=is_a_trip)
        if isinstance(step, Repeat):
            yield from self._at_the_peak(step.body, is_a_trip=True)
        left = totals[at] - sum(size[x] for x in counted)
        if isinstance(step, Repeat):
            left -= step.temporary_bytes - sum(
                step.body.bytes_on_one_device[x] for x in step.body.constants
            )
        yield from self._scratch(step.part.graph, left, is_modelled=not isinstance(step, Repeat))

    def _between_launches(
        self, schedule: Schedule, at: int, live: Sequence[Atom], *, is_a_trip: bool
    ) -> Iterator[Holding]:
        graph, step = schedule.graph, schedule.steps[at]
        backward, kept = self._residuals.made_in(graph, Phase.BACKWARD), self._residuals.kept(graph)
        in_use = {*step.part.inputs, *step.part.outputs}
        for x in live:
            why = Why.WAITING if x in backward and x not in in_use else Why.PASSED
            if x in graph.outputs and not is_a_trip:
                why = Why.RESULT
            elif x in graph.outputs or (isinstance(step, Repeat) and x in step.part.outputs):
                why = Why.CARRIED
            elif x in kept:
                why = Why.KEPT
            yield Holding(schedule.bytes_on_one_device[x], x.type, self._maker(graph, x), why)

    def _scratch(self, graph: Graph, size: int, *, is_modelled: bool) -> Iterator[Holding]:
        """XLA gives only the size, so our own model says what is in it."""
        modelled = list(self._modelled(graph, {*graph.outputs})) if is_modelled else []
        share = min(1.0, size / (sum(each.size for each in modelled) or 1))
        for each in modelled:
            size -= (own := int(each.size * share))
            yield each._replace(size=own)
        nodes = (node for inner in graph.walk() for node in inner.nodes if _is_unsliceable(node))
        kernel = max(nodes, key=lambda node: total_bytes(node.inputs), default=None)
        if kernel and total_bytes(kernel.inputs) > self._slice_bytes:
            yield Holding(size, None, _named(kernel), Why.KERNEL, _named(kernel))
        else:
            yield Holding(size, None, Maker("", line_of(graph)), Why.SCRATCH)

    def _modelled(self, graph: Graph, counted: set[Atom]) -> Iterator[Holding]:
        """The buffers at the graph's own peak, and those within the node that runs then."""
        nodes = graph.nodes
        buffers = [x for x in self._model.buffers(nodes, graph.outputs) if x.value not in counted]
        live = live_bytes(buffers, len(nodes))
        at = max(
            range(len(nodes)), key=lambda i: live[i] + self._model.within(nodes[i]), default=None
        )
        if at is None:
            return
        for value, first, last in buffers:
            if not first <= at <= last:
                continue
            maker = self._maker(graph, value)
            yield Holding(nbytes(value.type), value.type, maker, *self._why(graph, value))
        if inner := max(nodes[at].op.graphs, key=self._model.of_graph, default=None):
            for each in self._modelled(inner, {*inner.outputs}):
                line = each.maker.line or line_near(nodes[at])
                yield each._replace(maker=each.maker._replace(line=line))

    def _why(self, graph: Graph, value: Atom) -> tuple[Why, Maker | None]:
        if nbytes(value.type) <= self._slice_bytes:
            return Why.SLICE, None
        nodes = [self._makers.producers(graph)[value]]
        views = {value}
        for node in (node for node in graph.nodes if not views.isdisjoint(node.inputs)):
            nodes.append(node)
            views.update(node.outputs if is_fused(node) else ())
        if culprit := next(filter(_is_unsliceable, nodes), None):
            return Why.UNSLICEABLE, _named(culprit)
        is_passed = any(node.op.graphs or isinstance(node.op, ops.Fence) for node in nodes)
        return Why.BETWEEN_LOOPS if is_passed else Why.WHOLE, None

    @property
    def _slice_bytes(self) -> float:
        size = min(self._program.optimised.plan.chunk_bytes, self._program.costs.target.chunk_bytes)
        return (
            size
            if self._program.optimised.chunked
            else self._program.costs.target.smallest_chunk_bytes
        )

    def _maker(self, graph: Graph, value: Atom) -> Maker:
        maker = self._makers.of(graph, value) or Maker("copy", None)
        return maker._replace(line=maker.line or line_of(graph))


def _is_unsliceable(node: Node) -> bool:
    moves = node.op.name in ("dynamic_slice", "dynamic_update_slice", "stack", "unstack")
    return isinstance(node.op, ops.Prim) and not (moves or is_fused(node) or sliceable_flows(node))


def _named(node: Node) -> Maker:
    return Maker(node.op.name, line_near(node))
