"""Finds the K graph of any node, once for each structure, activity and set of seeds."""

from collections.abc import Hashable

from anfgrad.ad import branches, calls, scan, while_loop
from anfgrad.ad.any_shape import from_sample
from anfgrad.ad.attention import attention_k
from anfgrad.ad.custom import custom_k
from anfgrad.ad.kgraph import Flags, Flows, KGraph, unmasked
from anfgrad.ad.leaves import barrier_k, leaf_k
from anfgrad.ad.masks import keeps_zeros, with_mask
from anfgrad.ad.subgraphs import Chooser, Subgraphs
from anfgrad.ir import ops
from anfgrad.ir.attention import Attention
from anfgrad.ir.builder import Rewrites
from anfgrad.ir.families import is_barrier
from anfgrad.ir.graph import Node, types_of


class Differentiator(Subgraphs):
    def __init__(self, choose: Chooser, rewrites: Rewrites, *, fences_cells: bool = True) -> None:
        super().__init__(choose, rewrites, fences_cells=fences_cells)
        self._ks: dict[Hashable, KGraph] = {}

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
            case Attention():
                return attention_k(self, op, active)
            case ops.Custom():
                return with_mask(custom_k(node, op, active, unmasked(seeds)), node, seeds)
        if k := from_sample(node, lambda sample: self.k(sample, active, seeds)):
            return k
        return (barrier_k if is_barrier(op) else leaf_k)(node, active, seeds)
