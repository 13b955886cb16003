"""The options for one segment, each with the bytes that it keeps, its peak and its time."""

import enum
import functools
import itertools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol

from anfgrad.ad.differentiator import Differentiator
from anfgrad.ad.kgraph import Joint
from anfgrad.ir import ops
from anfgrad.ir.analysis.cost import Costs, total_bytes
from anfgrad.ir.analysis.memory import MemoryModel
from anfgrad.ir.attention import Attention
from anfgrad.ir.graph import Atom, Graph, Node, free_vars, live_nodes
from anfgrad.ir.importer import without_custom_rules
from anfgrad.ir.types import nbytes
from anfgrad.passes.chunk import chunk
from anfgrad.passes.microbatch.resize import Resizer, Window
from anfgrad.passes.recompute.loops import LoopPolicy, loop_policies
from anfgrad.passes.recompute.microbatches import Entry, JointSlicer, resized

# Prices for a kept byte, as multiples of what recomputing everything costs for each byte it spares.
_PRICE_STEPS = (0.5, 2.0)


class Aim(enum.Enum):
    """Estimates take long, so a menu leaves out the options that its plan would never take."""

    FASTEST, WITHIN_A_LIMIT, SMALLEST = enum.auto(), enum.auto(), enum.auto()


class Choice(NamedTuple):
    policy: LoopPolicy
    mark: ops.Mark | None  # None runs the backward pass straight after the forward, unfenced.
    chunk_bytes: float = math.inf


class Estimate(NamedTuple):
    choice: Choice
    kept: int  # Bytes that the segment makes and keeps.
    kept_inputs: frozenset[int]
    working: int  # Its peak, less its inputs.
    seconds: float
    flops: float
    cotangents: int = 0  # The bytes that its backward pass is given, which `working` includes.


# A choice, its joint graph, and the forward nodes that it runs again.
_Cut = tuple[Choice, Joint, tuple[Node, ...]]


class Piece(Hashable, Protocol):
    """A segment with its derivative. Equal ones share their menus."""

    @property
    def op(self) -> ops.Call:
        """The forward call, with the mark that the planner has to obey."""

    def joint(self, policy: LoopPolicy, mark: ops.Mark) -> Joint:
        """Always the same object, for the same arguments."""


class OnASlice(NamedTuple):
    """A piece that works on some of the examples."""

    piece: Piece
    entry: Entry
    window: Window


class Menus:
    def __init__(self, differentiator: Differentiator, costs: Costs) -> None:
        self.differentiator, self.costs = differentiator, costs
        self._memory = MemoryModel(costs.target)
        # Stands for a piece where its graphs must not be kept alive.
        numbers = itertools.count()
        self.number: Callable[[Piece | OnASlice], int] = functools.cache(lambda _: next(numbers))
        self.slicer = JointSlicer(costs.target)
        self._resizer = functools.cache(functools.partial(Resizer, costs.target))
        self._cuts = functools.cache(self._all_cuts)
        self._at_size = functools.cache(self._estimates_at_size)

    def estimates(
        self, piece: Piece | OnASlice, is_last: bool, chunk_sizes: tuple[float, ...], aim: Aim
    ) -> list[Estimate]:
        found: dict[tuple[object, ...], Estimate] = {}
        for size in sorted(chunk_sizes):  # Of the sizes that make no difference, the least stays.
            # A segment that needs the thinner of two sizes of slice has no room to keep much.
            is_thin = len(chunk_sizes) > 2 and size == min(chunk_sizes)
            for estimate in self._at_size(piece, is_last, size, Aim.SMALLEST if is_thin else aim):
                found.setdefault((*estimate.choice[:2], *estimate[1:]), estimate)
        return list(found.values())

    def _estimates_at_size(
        self, piece: Piece | OnASlice, is_last: bool, chunk_bytes: float, aim: Aim
    ) -> list[Estimate]:
        found = [self._estimate(*cut, chunk_bytes) for cut in self._cuts(piece, aim)]
        if isinstance(piece, OnASlice):  # It needs a call, to hold its mark.
            return found
        if is_last and isinstance(mark := piece.op.mark, ops.Cell):
            joint = piece.joint(LoopPolicy(), mark)
            nodes = (*joint.forward, *joint.backward)
            whole = self._run(nodes, (*joint.outputs, *joint.gradients), chunk_bytes)
            inputs = frozenset(range(len(joint.params)))
            found.insert(0, Estimate(Choice(LoopPolicy(), None, chunk_bytes), 0, inputs, *whole))
        return found

    def _all_cuts(self, piece: Piece | OnASlice, aim: Aim) -> list[_Cut]:
        """Each distinct one, with the first choice that gives it."""
        if isinstance(piece, OnASlice):
            return [
                (choice, *resized(joint, again, slicing, self._resizer(piece.window)))
                for choice, joint, again in self._cuts(piece.piece, aim)
                if (slicing := self.slicer.slicing(joint, piece.entry))
                and slicing.examples % (piece.window.groups * piece.window.length) == 0
            ]
        op, keep_price = piece.op, self.costs.target.keep_price
        assert op.mark is not None
        made = max(1, sum(total_bytes(n.outputs) for g in op.graph.walk() for n in g.nodes))
        price = max(keep_price, 3 * self.costs.of_graph(op.graph)[0] / made)
        # With its price written out, a cell is fenced on any target, so the plan holds.
        marks: list[ops.Mark] = [ops.Cell(keep_price) if op.mark == ops.Cell() else op.mark]
        if isinstance(op.mark, ops.Cell) and aim is not Aim.FASTEST:
            marks += [*(ops.Cell(step * price) for step in _PRICE_STEPS), ops.Recompute()]
            marks = marks[-2:] if aim is Aim.SMALLEST else marks
        is_kept = isinstance(op.mark, ops.Keep)
        policies = [LoopPolicy()] if is_kept else loop_policies(op.graph, 4 * keep_price)
        cuts: dict[tuple[int, ...], _Cut] = {}
        for policy, mark in itertools.product(policies, marks):
            joint = piece.joint(policy, mark)
            positions = sorted(self.differentiator.recomputed(joint, mark))
            needed = free_vars(joint.backward, joint.gradients)
            again = live_nodes([joint.forward[i] for i in positions], needed)
            cuts.setdefault((id(joint), *map(id, again)), (Choice(policy, mark), joint, again))
        return list(cuts.values())

    def _estimate(
        self, choice: Choice, joint: Joint, again: tuple[Node, ...], chunk_bytes: float
    ) -> Estimate:
        backward = (*again, *joint.backward)
        residuals = set(free_vars(backward, joint.gradients)).difference(joint.cotangents)
        inputs = frozenset(i for i, param in enumerate(joint.params) if param in residuals)
        made = residuals.difference(joint.params)
        own = [var for var in free_vars(backward, joint.gradients) if var in made]
        outputs = (*joint.outputs, *own)
        first = self._run(live_nodes(joint.forward, outputs), outputs, chunk_bytes)
        second = self._run(backward, joint.gradients, chunk_bytes)
        kept = total_bytes(own)
        working = max(first[0], kept + total_bytes(joint.cotangents) + second[0])
        seconds = first[1] + second[1] + kept * self.costs.target.keep_price
        return Estimate(
            choice._replace(chunk_bytes=chunk_bytes),
            kept,
            inputs,
            working,
            seconds,
            first[2] + second[2],
            total_bytes(joint.cotangents),
        )

    def _run(
        self, nodes: tuple[Node, ...], outputs: tuple[Atom, ...], chunk_bytes: float
    ) -> tuple[int, float, float]:
        """Peak bytes, seconds and FLOPs."""
        if largest_value(nodes) > chunk_bytes:
            graph = Graph(free_vars(nodes, outputs), nodes, outputs)
            graph, _ = chunk(without_custom_rules(graph), chunk_bytes, self.costs.target)
            nodes, outputs = graph.nodes, graph.outputs
        return self._memory.peak(nodes, outputs), *self.costs.of_nodes(nodes, outputs)


def largest_value(nodes: tuple[Node, ...]) -> int:
    inner = (n for node in nodes for graph in node.op.graphs for g in graph.walk() for n in g.nodes)
    return max(map(_largest_in, (*nodes, *inner)), default=0)


def _largest_in(node: Node) -> int:
    if isinstance(node.op, Attention):
        return math.prod(node.op.shape) * node.op.wide.itemsize
    return max((nbytes(v.type) for v in node.outputs), default=0)
