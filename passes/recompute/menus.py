"""The options for one segment, each with the bytes that it keeps, its peak and its time."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from anfgrad.ad.differentiator import Differentiator
from anfgrad.ad.kgraph import Flags, Flows, Joint
from anfgrad.ir import ops
from anfgrad.ir.analysis.cost import Costs, total_bytes
from anfgrad.ir.analysis.memory import MemoryModel
from anfgrad.ir.graph import Atom, Graph, Node, free_vars, live_nodes
from anfgrad.ir.importer import without_custom_rules
from anfgrad.ir.jax_compat import PURE_CALLBACK
from anfgrad.ir.types import nbytes
from anfgrad.passes.chunk import chunk
from anfgrad.passes.recompute.loops import LoopPolicy, loop_policies, with_loop_policy

# Prices for a kept byte, as multiples of what recomputing everything costs for each byte it spares.
_PRICE_STEPS = (0.5, 2.0)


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


class Menus:
    """Memoised on the segment's graph, so equal segments are solved once."""

    def __init__(self, differentiator: Differentiator, costs: Costs) -> None:
        self._differentiator, self._costs = differentiator, costs
        self._memory = MemoryModel(costs.target)
        self._cuts = functools.cache(self._all_cuts)
        self._at_size = functools.cache(self._estimates_at_size)

    def estimates(
        self,
        op: ops.Call,
        active: Flags,
        seeds: Flows,
        is_last: bool,
        chunk_sizes: tuple[float, ...],
        any_size: bool,
    ) -> list[Estimate]:
        """With `any_size`, the options that only trade time for memory are left out."""
        found: dict[tuple[object, ...], Estimate] = {}
        for size in sorted(chunk_sizes):  # Of the sizes that make no difference, the least stays.
            for estimate in self._at_size(op, active, seeds, is_last, size, any_size):
                found.setdefault((*estimate.choice[:2], *estimate[1:]), estimate)
        return list(found.values())

    def _estimates_at_size(
        self,
        op: ops.Call,
        active: Flags,
        seeds: Flows,
        is_last: bool,
        chunk_bytes: float,
        any_size: bool,
    ) -> list[Estimate]:
        cuts = self._cuts(op, active, seeds, any_size)
        found = [self._estimate(*cut, chunk_bytes) for cut in cuts]
        if is_last and isinstance(op.mark, ops.Cell):
            joint = self._differentiator.joint(op.graph, active, seeds, op.mark, masks_from=0)
            nodes = (*joint.forward, *joint.backward)
            whole = self._run(nodes, (*joint.outputs, *joint.gradients), chunk_bytes)
            working, seconds, flops = whole
            inputs = frozenset(range(len(joint.params)))
            found.insert(
                0,
                Estimate(
                    Choice(LoopPolicy(), None, chunk_bytes), 0, inputs, working, seconds, flops
                ),
            )
        return found

    def _all_cuts(
        self, op: ops.Call, active: Flags, seeds: Flows, any_size: bool
    ) -> list[tuple[Choice, Joint, tuple[Node, ...]]]:
        assert op.mark is not None
        if isinstance(op.mark, ops.Keep):
            return list(self._cuts_at(op.graph, active, seeds, LoopPolicy(), [op.mark]))
        made = max(1, sum(total_bytes(n.outputs) for g in op.graph.walk() for n in g.nodes))
        price = max(self._costs.target.keep_price, 3 * self._costs.of_graph(op.graph)[0] / made)
        # With its price written out, a cell is fenced on any target, so the plan holds.
        is_open = op.mark == ops.Cell()
        marks: list[ops.Mark] = [ops.Cell(self._costs.target.keep_price) if is_open else op.mark]
        if isinstance(op.mark, ops.Cell) and not any_size:
            marks += [*(ops.Cell(step * price) for step in _PRICE_STEPS), ops.Recompute()]
        tried = loop_policies(op.graph, 4 * self._costs.target.keep_price)
        distinct = {with_loop_policy(op.graph, policy): policy for policy in tried}
        return [
            cut
            for graph, policy in distinct.items()
            for cut in self._cuts_at(graph, active, seeds, policy, marks)
        ]

    def _cuts_at(
        self, graph: Graph, active: Flags, seeds: Flows, policy: LoopPolicy, marks: list[ops.Mark]
    ) -> Iterator[tuple[Choice, Joint, tuple[Node, ...]]]:
        seen = set()
        for mark in marks:
            # The joint graph depends on the mark only where something cannot be recomputed.
            is_plain = not graph.effects and graph.features.isdisjoint((ops.Keep, PURE_CALLBACK))
            joint = self._differentiator.joint(
                graph, active, seeds, ops.Cell() if is_plain else mark, masks_from=0
            )
            recomputed = [
                joint.forward[i] for i in sorted(self._differentiator.recomputed(joint, mark))
            ]
            again = live_nodes(recomputed, free_vars(joint.backward, joint.gradients))
            if (key := tuple(map(id, again))) not in seen:
                seen.add(key)
                yield Choice(policy, mark), joint, again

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
        seconds = first[1] + second[1] + kept * self._costs.target.keep_price
        return Estimate(
            choice._replace(chunk_bytes=chunk_bytes),
            kept,
            inputs,
            working,
            seconds,
            first[2] + second[2],
        )

    def _run(
        self, nodes: tuple[Node, ...], outputs: tuple[Atom, ...], chunk_bytes: float
    ) -> tuple[int, float, float]:
        """Peak bytes, seconds and FLOPs."""
        if largest_value(nodes) > chunk_bytes:
            graph = Graph(free_vars(nodes, outputs), nodes, outputs)
            unsliced = self._costs.target.sharded_lengths
            graph, _ = chunk(without_custom_rules(graph), chunk_bytes, unsliced)
            nodes, outputs = graph.nodes, graph.outputs
        return self._memory.peak(nodes, outputs), *self._costs.of_nodes(nodes, outputs)


def largest_value(nodes: tuple[Node, ...]) -> int:
    inner = (n for node in nodes for graph in node.op.graphs for g in graph.walk() for n in g.nodes)
    return max((nbytes(v.type) for node in (*nodes, *inner) for v in node.outputs), default=0)
