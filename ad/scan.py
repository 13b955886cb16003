"""The K graph of a `scan`: a scan that stacks its body's residuals, and a reversed one."""

import dataclasses

from anfgrad.ad.kgraph import (
    Flags,
    Flow,
    Flows,
    Joint,
    KGraph,
    assemble,
    cotangent_type,
    cotangent_types,
    filled,
    grouped,
    unmasked,
    zero,
)
from anfgrad.ad.subgraphs import Subgraphs
from anfgrad.ad.sweep import add_cotangents
from anfgrad.ir import ops
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Atom, Graph, Node, Var, fresh, selected, types_of
from anfgrad.ir.types import stacked


def body_joint(
    d: Subgraphs,
    op: ops.Scan | ops.While,
    body: Graph,
    active: Flags,
    seeds: Flows,
    mark: ops.Mark,
) -> Joint:
    """The joint graph of one trip, seeded at each carry that has a cotangent on any trip."""
    active = d.activity.in_loop(op, active)
    while True:
        joint = d.joint(body, active, seeds, mark, masks_from=op.consts + op.carries)
        fed_back = joint.reached[op.consts : op.consts + op.carries]
        grown = (*map(max, seeds, fed_back), *seeds[op.carries :])
        if grown == seeds:
            return joint
        seeds = grown


def scan_k(
    d: Subgraphs, node: Node, op: ops.Scan, active: Flags, seeds: Flows, mark: ops.Mark
) -> KGraph:
    # The masks of `ys` and `xs` go row by row. A carry's would have to be carried too.
    seeds = (*unmasked(seeds[: op.carries]), *seeds[op.carries :])
    k = d.cut(body_joint(d, op, op.graph, active, seeds, mark), mark, op)
    forward = stacking_forward(node, op, k)
    consts_reached, _, xs_reached = op.split_inputs(k.reached)
    flows = (*consts_reached, *k.seeds[: op.carries], *xs_reached)
    reached = tuple(Flow(flow * is_active) for flow, is_active in zip(flows, active, strict=True))

    builder = Builder()
    residuals = fresh(forward.output_types[len(seeds) :])
    given = fresh(cotangent_types(types_of(node.outputs), seeds))
    cotangents = filled(builder, given, seeds, k.seeds, types_of(node.outputs), node.source)
    sums = [
        zero(builder, cotangent_type(atom.type), node.source)
        for atom in selected(node.inputs[: op.consts], consts_reached)
    ]
    is_const = [position < op.consts for position in k.residuals]
    consts = selected(residuals, is_const)
    xs = selected(residuals, [not flag for flag in is_const])
    carries = len(sums) + sum(k.seeds[: op.carries])
    body = _backward_body(node, op, k, is_const)
    loop = ops.Scan(body, op.length, len(consts), carries, not op.reverse, op.unroll)
    types = cotangent_types(types_of(node.inputs), flows)
    results = builder.emit(loop, [*consts, *sums, *cotangents, *xs], types, node.source)
    gradients = [atom for found in selected(grouped(results, flows), reached) for atom in found]
    backward = builder.finish([*residuals, *given], gradients, "scan_backward")
    return assemble(forward, backward, seeds, reached)


def stacking_forward(node: Node, op: ops.Scan, k: KGraph) -> Graph:
    """`inputs -> (*outputs, *residuals)`. Constants, `xs` and `ys` are not stacked again."""
    assert k.forward is not None
    body, count = k.forward, len(node.inputs)
    values = (*body.params, *body.outputs)
    params, outputs = fresh(types_of(node.inputs)), list(fresh(types_of(node.outputs)))
    rows: list[Atom] = list(body.outputs[: len(outputs)])
    residuals: list[Var] = []
    for position in k.residuals:
        if position < op.consts or op.consts + op.carries <= position < count:
            residuals.append(params[position])
        elif values[position] in rows[op.carries :]:
            residuals.append(outputs[rows.index(values[position], op.carries)])
        else:
            rows.append(values[position])
            outputs.append(Var(stacked(values[position].type, op.length)))
            residuals.append(outputs[-1])
    loop = dataclasses.replace(op, graph=body.with_outputs(rows))
    results = (*outputs[: len(node.outputs)], *residuals)
    return Graph(params, (Node(loop, params, tuple(outputs), node.source),), results)


def _backward_body(node: Node, op: ops.Scan, k: KGraph, is_const: list[bool]) -> Graph:
    """`(*constant residuals, *sums, *cotangents, *stacked residuals) -> (*sums, *cotangents)`"""
    builder = Builder()
    params = fresh(k.backward.param_types)
    residuals, given = params[: len(is_const)], params[len(is_const) :]
    consts_reached, _, xs_reached = op.split_inputs(k.reached)
    wanted = (*consts_reached, *k.seeds[: op.carries], *xs_reached)
    found = builder.inline(k.backward, params)
    gradients = filled(builder, found, k.reached, wanted, op.graph.param_types, node.source)
    sums = fresh(types_of(gradients[: sum(consts_reached)]))
    gradients[: len(sums)] = [
        add_cotangents(builder, total, gradient, node.source)
        for total, gradient in zip(sums, gradients, strict=False)
    ]
    rows = selected(residuals, [not flag for flag in is_const])
    params = (*selected(residuals, is_const), *sums, *given, *rows)
    return builder.finish(params, gradients, k.backward.name)
