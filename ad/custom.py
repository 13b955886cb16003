"""Users' custom derivative rules, which JAX traces lazily and hides behind opaque objects."""

import dataclasses
from collections.abc import Callable

import jax

from anfgrad.ad.activity import Activity
from anfgrad.ad.kgraph import Flags, Flows, KGraph, cotangent_types, filled, unmasked
from anfgrad.ad.leaves import leaf_k
from anfgrad.ir import ops
from anfgrad.ir.builder import Builder
from anfgrad.ir.errors import CompileError
from anfgrad.ir.graph import Graph, Node, Op, fresh, types_of
from anfgrad.ir.importer import without_custom_rules
from anfgrad.ir.types import is_differentiable


def j_inputs(op: ops.J) -> Flags:
    wrt = set(op.wrt)
    return tuple(i in wrt for i in range(len(op.graph.params)))


def custom_k(node: Node, op: ops.Custom, active: Flags, seeds: Flows) -> KGraph:
    if (active, seeds) not in op.derived:
        # JAX runs a `bwd` anew for each use, and by now what it closes over may have changed.
        takes_zeros = (
            op.original.name == "custom_vjp_call" and not op.original.params["symbolic_zeros"]
        )
        if takes_zeros and seeds != _all_seeds(node):
            k = _with_fewer_seeds(custom_k(node, op, active, _all_seeds(node)), node, seeds)
        else:
            k = leaf_k(node, active, seeds)
        op.derived[active, seeds] = k
    return op.derived[active, seeds]  # type: ignore[no-any-return]


def _all_seeds(node: Node) -> Flows:
    return unmasked(is_differentiable(output.type) for output in node.outputs)


def _with_fewer_seeds(k: KGraph, node: Node, seeds: Flows) -> KGraph:
    builder, types = Builder(share=False), types_of(node.outputs)
    residuals, given = k.backward.params[: len(k.residuals)], fresh(cotangent_types(types, seeds))
    cotangents = filled(builder, given, seeds, k.seeds, types, node.source)
    gradients = builder.inline(k.backward, [*residuals, *cotangents])
    backward = builder.finish([*residuals, *given], gradients, k.backward.name)
    return dataclasses.replace(k, backward=backward, seeds=seeds)


def force_rules(op: ops.J) -> list[KGraph]:
    """Trace the rules now, while any tracer that they close over is still alive."""
    found: list[KGraph] = []

    def note(custom: ops.Custom, k: KGraph | None) -> Op:
        found.extend([k] if k else [])
        return custom

    _visit(op.graph, j_inputs(op), note, Activity())
    return found


def identify_rules(op: ops.J) -> ops.J:
    """Make custom calls equal where their values and first derivatives are.

    That is enough only for a `J` that nothing differentiates again.
    """

    def identify(custom: ops.Custom, k: KGraph | None) -> Op:
        if k is None or k.forward is None or _may_change(k.forward) or _may_change(k.backward):
            return custom
        graphs = without_custom_rules(k.forward), without_custom_rules(k.backward)
        return dataclasses.replace(custom, identity=(*graphs, k.residuals, k.reached))

    if _may_change(op.graph):
        return op
    return op.with_graphs([_visit(op.graph, j_inputs(op), identify, Activity(), inline=True)])


def _may_change(graph: Graph) -> bool:
    """A graph knows a NumPy array by its identity, and so misses a change to its contents."""
    return not all(isinstance(array.value, jax.Array) for array in graph.arrays)


def _visit(
    graph: Graph,
    inputs: Flags,
    change: Callable[[ops.Custom, KGraph | None], Op],
    activity: Activity,
    inline: bool = False,
) -> Graph:
    """Apply `change` to each custom call that a gradient may pass. `inline` opens the others."""
    if ops.Custom not in graph.features:
        return graph
    active = activity.values(graph, inputs)
    builder = Builder(share=False)
    for node in graph.nodes:
        op = node.op
        if ops.Custom not in op.features or isinstance(op, ops.J | ops.Batched):
            builder.copy(node)
            continue
        flags = tuple(atom in active for atom in node.inputs)
        if isinstance(op, ops.Custom):
            if not active.isdisjoint(node.outputs):
                op = change(op, _rule(node, op, flags))
            elif inline:
                op = ops.Call(op.graph)
        else:
            if isinstance(op, ops.Scan | ops.While):
                flags = activity.in_loop(op, flags)
            inner = [
                _visit(g, flags[len(flags) - len(g.params) :], change, activity, inline)
                for g in op.graphs
            ]
            op = op.with_graphs(inner)
        builder.copy(node, op)
    return builder.finish(graph.params, graph.outputs, graph.name)


def _rule(node: Node, op: ops.Custom, active: Flags) -> KGraph | None:
    """None if it cannot be derived. That is an error only if a cotangent does arrive."""
    try:
        return custom_k(node, op, active, _all_seeds(node))
    except CompileError:
        return None
