"""Users' custom derivative rules, which JAX traces lazily and hides behind opaque objects."""

import dataclasses
from collections.abc import Callable

import jax

from anfgrad.ad.activity import Activity
from anfgrad.ad.kgraph import Flags, Flows, KGraph, cotangent_types, filled, traced_rule, unmasked
from anfgrad.ad.leaves import LateRuleError, leaf_k
from anfgrad.ir import ops
from anfgrad.ir.builder import Builder
from anfgrad.ir.errors import CompileError
from anfgrad.ir.graph import Atom, Graph, Node, Op, fresh, types_of
from anfgrad.ir.importer import without_custom_rules
from anfgrad.ir.jax_compat import takes_every_cotangent
from anfgrad.ir.types import is_differentiable


def j_inputs(op: ops.J) -> Flags:
    wrt = set(op.wrt)
    return tuple(i in wrt for i in range(len(op.graph.params)))


def custom_k(node: Node, op: ops.Custom, active: Flags, seeds: Flows) -> KGraph:
    if seeds == all_seeds(node):
        return traced_rule(op, active) or leaf_k(node, active, seeds)
    # JAX runs a `bwd` anew for each use, and by now what it closes over may have changed.
    if takes_every_cotangent(op.original.primitive, op.original.params):
        return _with_fewer_seeds(custom_k(node, op, active, all_seeds(node)), node, seeds)
    return leaf_k(node, active, seeds)


def all_seeds(node: Node) -> Flows:
    return unmasked(is_differentiable(output.type) for output in node.outputs)


def _with_fewer_seeds(k: KGraph, node: Node, seeds: Flows) -> KGraph:
    builder, types = Builder(share=False), types_of(node.outputs)
    residuals, given = k.backward.params[: len(k.residuals)], fresh(cotangent_types(types, seeds))
    cotangents = filled(builder, given, seeds, k.seeds, types, node.source)
    gradients = builder.inline(k.backward, [*residuals, *cotangents])
    backward = builder.finish([*residuals, *given], gradients, k.backward.name)
    return dataclasses.replace(k, backward=backward, seeds=seeds)


def with_traced_rules(op: ops.J) -> tuple[ops.J, list[KGraph], list[LateRuleError]]:
    """Traces each custom rule now, before its closure can change.

    Gives `op` with those rules in it, the rules, and an error for each that is needed but late.
    """
    found: list[KGraph] = []

    def note(custom: ops.Custom, k: KGraph) -> Op:
        found.append(k)
        return custom

    visitor = _Visitor(note)
    traced = op.with_graphs([visitor.visit(op.graph, j_inputs(op))])
    reached = _reached(op) if visitor.late else set()
    return (
        traced,
        found,
        [error for node, error in visitor.late if not reached.isdisjoint(node.outputs)],
    )


def _reached(op: ops.J) -> set[Atom]:
    """The values of its graph that a cotangent may reach."""
    active = Activity().values(op.graph, j_inputs(op))
    reached = active.intersection(op.graph.outputs[i] for i in op.seeded)
    for node in reversed(op.graph.nodes):
        if not reached.isdisjoint(node.outputs):
            reached.update(active.intersection(node.inputs))
    return reached


def identify_rules(op: ops.J) -> ops.J:
    """Make custom calls equal where their values and first derivatives are.

    That is enough only for a `J` that nothing differentiates again.
    """

    def identify(custom: ops.Custom, k: KGraph) -> Op:
        if k.forward is None or _may_change(k.forward) or _may_change(k.backward):
            return custom
        graphs = without_custom_rules(k.forward), without_custom_rules(k.backward)
        return dataclasses.replace(custom, identity=(*graphs, k.residuals, k.reached))

    if _may_change(op.graph):
        return op
    return op.with_graphs([_Visitor(identify, inline=True).visit(op.graph, j_inputs(op))])


def _may_change(graph: Graph) -> bool:
    """A graph knows a NumPy array by its identity, and so misses a change to its contents."""
    return not all(isinstance(array.value, jax.Array) for array in graph.arrays)


class _Visitor:
    """Traces the rule of each custom call that a gradient may pass, and applies `change` to it.

    With `inline`, the other custom calls become plain ones.
    """

    def __init__(self, change: Callable[[ops.Custom, KGraph], Op], *, inline: bool = False) -> None:
        self._change, self._inline, self._activity = change, inline, Activity()
        self._changed: dict[tuple[ops.Custom, Flags], Op] = {}
        # Each error, with the node of the outermost graph that holds its call.
        self.late: list[tuple[Node, LateRuleError]] = []

    def visit(self, graph: Graph, inputs: Flags) -> Graph:
        if ops.Custom not in graph.features:
            return graph
        active = self._activity.values(graph, inputs)
        builder = Builder(share=False)
        for node in graph.nodes:
            op = node.op
            if ops.Custom not in op.features or isinstance(op, ops.J | ops.Batched):
                builder.copy(node)
                continue
            flags = tuple(atom in active for atom in node.inputs)
            if not isinstance(op, ops.Custom):
                if isinstance(op, ops.Scan | ops.While):
                    flags = self._activity.in_loop(op, flags)
                _, operands = op.split_index(flags)
                count = len(self.late)
                op = op.with_graphs([self.visit(inner, tuple(operands)) for inner in op.graphs])
                self.late[count:] = [(node, error) for _, error in self.late[count:]]
            elif any(flags) and any(all_seeds(node)):
                op = self._changed.get((op, flags)) or self._with_rule(node, op, flags)
            elif self._inline:
                op = ops.Call(op.graph)
            builder.copy(node, op)
        return builder.finish(graph.params, graph.outputs, graph.name)

    def _with_rule(self, node: Node, op: ops.Custom, active: Flags) -> Op:
        try:
            k = custom_k(node, op, active, all_seeds(node))
        except LateRuleError as error:
            self.late.append((node, error))
            return op
        except CompileError:  # That is an error only if a cotangent does arrive.
            return op
        changed = self._change(dataclasses.replace(op, rule=k, rule_for=active), k)
        return self._changed.setdefault((op, active), changed)
