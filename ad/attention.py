"""The K graph of an attention. It keeps the operands, the output and each row's log-sum-exp."""

import dataclasses

from anfgrad.ad.kgraph import Flags, Flow, KGraph, unmasked
from anfgrad.ad.subgraphs import Subgraphs
from anfgrad.ir import ops
from anfgrad.ir.attention import Attention, Backward, Pullback
from anfgrad.ir.graph import Graph, selected, single_node
from anfgrad.ir.importer import without_custom_rules


def attention_k(d: Subgraphs, op: Attention, active: Flags) -> KGraph:
    assert op.backward is None, "attention is not fused under a higher derivative"
    indices = (False,) * len(op.shape)
    score = _pullback(d, op.score, (active[0] or active[1], *active[3:], *indices))
    weight = _pullback(d, op.weight, (bool(score.reached), *active[3:], *indices))
    through = {*score.reached, *weight.reached}
    others = (j in through for j in range(1, len(active) - 2))
    reached = unmasked([*(flag and 0 in score.reached for flag in active[:2]), active[2], *others])
    wrt = tuple(selected(range(len(active)), reached))
    gradient = dataclasses.replace(op, backward=Backward(wrt, score, weight))
    backward = single_node(gradient, gradient.input_types, gradient.output_types, None)
    residuals = tuple(range(len(backward.params) - 1))
    return KGraph(None, backward, residuals, (Flow.FULL, Flow.ZERO, Flow.ZERO), reached)


def _pullback(d: Subgraphs, graph: Graph, active: Flags) -> Pullback:
    joint = d.joint(graph, active, (Flow.FULL,), ops.Cell())
    both = Graph((*joint.params, *joint.cotangents), (*joint.forward, *joint.backward), ())
    reached = tuple(selected(range(len(active)), joint.reached))
    return Pullback(without_custom_rules(both.with_outputs(joint.gradients)), reached)
