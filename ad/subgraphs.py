"""Differentiates the graph within a call, a branch or a loop, for that node's own rule."""

import abc
from collections.abc import Collection, Hashable, Sequence
from typing import Protocol

from anfgrad.ad.activity import Activity
from anfgrad.ad.cut import can_recompute, cut
from anfgrad.ad.kgraph import Flags, Flows, Joint, KGraph
from anfgrad.ad.sweep import sweep
from anfgrad.ir import ops
from anfgrad.ir.builder import Builder, Rewrites
from anfgrad.ir.graph import Atom, Graph, Node


class Chooser(Protocol):
    def __call__(self, joint: Joint, mark: ops.Mark, loop: ops.Scan | None) -> Collection[int]:
        """The positions of the forward nodes to recompute. `loop` is given for a loop's body."""


class Subgraphs(abc.ABC):
    """Each answer is worked out once for each structure, activity and set of seeds."""

    def __init__(self, choose: Chooser, rewrites: Rewrites, *, fences_cells: bool = True) -> None:
        """Without `fences_cells`, a cell is fenced only if its mark gives a price."""
        self.fences_cells = fences_cells
        self.activity = Activity()
        self._choose = choose
        self._rewrites = rewrites
        self._joints: dict[Hashable, Joint] = {}
        self._recomputed: dict[Hashable, tuple[Joint, Collection[int]]] = {}

    def joint(
        self,
        graph: Graph,
        active: Flags,
        seeds: Flows,
        mark: ops.Mark,
        *,
        masks_from: int | None = None,
    ) -> Joint:
        """The parameters from position `masks_from` on may get gradients with masks."""
        plain = len(graph.params) if masks_from is None else masks_from
        in_region = isinstance(mark, ops.Recompute)
        key = (graph, active, seeds, in_region, plain)
        if key not in self._joints:

            def k_of(node: Node, active: Flags, seeds: Flows) -> KGraph:
                # What cannot be recomputed whole still recomputes the parts that can be.
                return self.k(node, active, seeds, in_region and not can_recompute(node.op))

            builder = Builder({**self._rewrites, ops.Call: [_open_call] if in_region else []})
            values = self.activity.values(graph, active)
            self._joints[key] = sweep(builder, graph, values, seeds, k_of, unmasked_params=plain)
        return self._joints[key]

    def recomputed(
        self, joint: Joint, mark: ops.Mark, loop: ops.Scan | None = None
    ) -> Collection[int]:
        key = (id(joint), mark, loop)
        if key not in self._recomputed:
            # Held here, the joint cannot die and leave its `id` to another.
            self._recomputed[key] = joint, self._choose(joint, mark, loop)
        return self._recomputed[key][1]

    def cut(
        self, joint: Joint, mark: ops.Mark, loop: ops.Scan | None = None, **how: bool
    ) -> KGraph:
        return cut(joint, self.recomputed(joint, mark, loop), **how)

    @abc.abstractmethod
    def k(self, node: Node, active: Flags, seeds: Flows, recomputed: bool = False) -> KGraph:
        """The K graph of one node, which lies in a region that is `recomputed` or not."""


def _open_call(builder: Builder, node: Node) -> Sequence[Atom] | None:
    """Within a recomputed region, inline a call that holds kept values, for the cut to see."""
    op = node.op
    assert isinstance(op, ops.Call)
    if isinstance(op.mark, ops.Keep) or can_recompute(op) or ops.Fence in op.features:
        return None
    return builder.inline(op.graph, node.inputs)
