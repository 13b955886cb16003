"""The K graph of a call: a call of the callee's forward graph, and one of its backward graph."""

import dataclasses

from anfgrad.ad.kgraph import Flags, Flows, KGraph
from anfgrad.ad.subgraphs import Subgraphs
from anfgrad.ir import ops
from anfgrad.ir.graph import Graph, single_node


def call_k(d: Subgraphs, op: ops.Call, active: Flags, seeds: Flows, mark: ops.Mark) -> KGraph:
    joint = d.joint(op.graph, active, seeds, mark, masks_from=0)
    if mark == ops.Recompute(outputs=True):
        k = d.cut(joint, mark, replay=True)
        assert k.forward is not None
        return dataclasses.replace(k, forward=_call(op, k.forward, ops.Recompute()))
    is_fenced = d.fences_cells if mark == ops.Cell() else not isinstance(mark, ops.Keep)
    k = d.cut(joint, mark, fence=is_fenced)
    assert k.forward is not None
    if mark == ops.Recompute(is_nest=True):
        return k
    # The forward call keeps a user's mark, for an enclosing region or a higher derivative to read.
    forward = _call(op, k.forward, ops.Cell() if isinstance(mark, ops.Cell) else mark)
    backward = _call(op, k.backward, None if isinstance(mark, ops.Keep) else ops.Cell())
    return dataclasses.replace(k, forward=forward, backward=backward)


def _call(like: ops.Call, graph: Graph, mark: ops.Mark | None) -> Graph:
    op = dataclasses.replace(like, graph=graph, mark=mark)
    return single_node(op, graph.param_types, graph.output_types, None)
