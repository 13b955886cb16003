"""Which values depend differentiably on the inputs that get a gradient."""

from collections.abc import Sequence

from anfgrad.ad.kgraph import Flags
from anfgrad.ad.rules import RULES
from anfgrad.ir import effects, ops
from anfgrad.ir.families import is_barrier
from anfgrad.ir.graph import Atom, Graph, Node, selected
from anfgrad.ir.types import is_differentiable, is_ref


class Activity:
    def __init__(self) -> None:
        self._known: dict[tuple[Graph, Flags], Flags] = {}

    def values(self, graph: Graph, inputs: Flags) -> set[Atom]:
        active: set[Atom] = set(selected(graph.params, inputs))
        for node in graph.nodes:
            if not active.isdisjoint(node.inputs):
                flags = tuple([atom in active for atom in node.inputs])
                active.update(selected(node.outputs, self._of_node(node, flags)))
                if effects.UNPORTABLE in node.op.features:  # It may write what it read to a ref.
                    active.update(atom for atom in node.inputs if is_ref(atom.type))
        return active

    def outputs(self, graph: Graph, inputs: Flags) -> Flags:
        if (graph, inputs) not in self._known:
            active = self.values(graph, inputs)
            self._known[graph, inputs] = tuple(atom in active for atom in graph.outputs)
        return self._known[graph, inputs]

    def in_loop(self, op: ops.Scan | ops.While, inputs: Sequence[bool]) -> Flags:
        """The body's inputs that are active on any trip."""
        body, flags = op.graphs[-1], tuple(inputs)
        end = op.consts + op.carries
        while True:
            stepped = self.outputs(body, flags)[: op.carries]
            carried = map(bool.__or__, flags[op.consts : end], stepped)
            grown = (*flags[: op.consts], *carried, *flags[end:])
            if grown == flags:
                return flags
            flags = grown

    def _of_node(self, node: Node, inputs: Flags) -> Sequence[bool]:
        op = node.op
        if isinstance(op, ops.Call):
            return self.outputs(op.graph, inputs)
        if isinstance(op, ops.Cond):
            _, operands = op.split_index(inputs)
            each = [self.outputs(branch, tuple(operands)) for branch in op.branches]
            return [any(flags) for flags in zip(*each, strict=True)]
        if isinstance(op, ops.Scan | ops.While):
            flags = self.in_loop(op, inputs)
            ys = self.outputs(op.graphs[-1], flags)[op.carries :]
            return (*flags[op.consts : op.consts + op.carries], *ys)
        if is_barrier(op):
            return inputs
        # A step function has no tangent. A custom call always counts, even if its rule gives none,
        # so that the rule's own forward pass takes its place, as in JAX.
        rule = RULES.get(op.primitive) if isinstance(op, ops.Prim) else None
        is_flat = rule and not any(map(rule.pullback_for, selected(range(len(inputs)), inputs)))
        passes = op.name != "stop_gradient" and not is_flat
        return [passes and (is_differentiable(v.type) or is_ref(v.type)) for v in node.outputs]
