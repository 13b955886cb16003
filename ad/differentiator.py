"""Finds the K graph of any node, once for each structure, activity and set of seeds."""

from collections.abc import Collection, Hashable
from typing import Protocol

from anfgrad.ad import branches, calls, scan, while_loop
from anfgrad.ad.activity import Activity
from anfgrad.ad.any_shape import from_sample
from anfgrad.ad.custom import custom_k
from anfgrad.ad.cut import can_rebuild, cut
from anfgrad.ad.kgraph import Flags, Flows, Joint, KGraph, unmasked
from anfgrad.ad.leaves import barrier_k, leaf_k
from anfgrad.ad.masks import keeps_zeros, with_mask
from anfgrad.ad.sweep import sweep
from anfgrad.ir import ops
from anfgrad.ir.builder import Builder, Rewrites
from anfgrad.ir.families import is_barrier
from anfgrad.ir.graph import Graph, Node, types_of


class Chooser(Protocol):
    def __call__(self, joint: Joint, mark: ops.Mark, loop: ops.Scan | None) -> Collection[int]:
        """The positions of the forward nodes to rebuild. `loop` is given for a loop's body."""


class Differentiator:
    def __init__(self, choose: Chooser, rewrites: Rewrites, *, fences_cells: bool = True) -> None:
        """Without `fences_cells`, XLA may merge what a cell rebuilds, unless a mark asks for it."""
        self.fences_cells = fences_cells
        self.activity = Activity()
        self._choose = choose
        self._rewrites = rewrites
        self._ks: dict[Hashable, KGraph] = {}
        self._joints: dict[Hashable, Joint] = {}
        self._rebuilt: dict[Hashable, Collection[int]] = {}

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
        recomputed = isinstance(mark, ops.Recompute)
        key = (graph, active, seeds, recomputed, plain)
        if key not in self._joints:

            def k_of(node: Node, active: Flags, seeds: Flows) -> KGraph:
                # What cannot be rebuilt whole still rebuilds the parts that can be.
                return self.k(node, active, seeds, recomputed and not can_rebuild(node.op))

            builder = Builder({**self._rewrites, ops.Call: [calls.open_up] if recomputed else []})
            values = self.activity.values(graph, active)
            self._joints[key] = sweep(builder, graph, values, seeds, k_of, unmasked_params=plain)
        return self._joints[key]

    def rebuilt(
        self, joint: Joint, mark: ops.Mark, loop: ops.Scan | None = None
    ) -> Collection[int]:
        key = (id(joint), mark, loop)  # Every joint lives as long as we do.
        if key not in self._rebuilt:
            self._rebuilt[key] = self._choose(joint, mark, loop)
        return self._rebuilt[key]

    def cut(
        self, joint: Joint, mark: ops.Mark, loop: ops.Scan | None = None, **how: bool
    ) -> KGraph:
        return cut(joint, self.rebuilt(joint, mark, loop), **how)

    def k(self, node: Node, active: Flags, seeds: Flows, recomputed: bool = False) -> KGraph:
        key = (node.op, types_of(node.inputs), active, seeds, recomputed, keeps_zeros(node))
        if key not in self._ks:
            self._ks[key] = self._build(node, active, seeds, recomputed)
        return self._ks[key]

    def _build(self, node: Node, active: Flags, seeds: Flows, recomputed: bool) -> KGraph:
        mark = ops.Recompute() if recomputed else ops.Cell()
        match op := node.op:
            case ops.Call():
                own = op.mark is not None and not (recomputed and isinstance(op.mark, ops.Cell))
                return calls.call_k(self, op, active, seeds, op.mark if own and op.mark else mark)
            case ops.Cond():
                return branches.cond_k(self, node, op, active, unmasked(seeds), mark)
            case ops.Scan():
                return scan.scan_k(self, node, op, active, seeds, mark)
            case ops.While():
                return while_loop.while_k(self, node, op, active, unmasked(seeds))
            case ops.Custom():
                return with_mask(custom_k(node, op, active, unmasked(seeds)), node, seeds)
        if k := from_sample(node, lambda sample: self.k(sample, active, seeds)):
            return k
        return (barrier_k if is_barrier(op) else leaf_k)(node, active, seeds)
