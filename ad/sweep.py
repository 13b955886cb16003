"""Reverse mode over one graph, given a K graph for each of its nodes."""

from collections.abc import Callable, Sequence

from jax import lax

from anfgrad.ad.kgraph import Flags, Flow, Flows, Joint, KGraph, cotangent_types, grouped
from anfgrad.ir import jax_compat, ops
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Atom, Graph, Node, Var, free_vars, fresh, live_nodes, types_of
from anfgrad.ir.importer import apply
from anfgrad.ir.source import Source

# A cotangent, followed by its mask if it has one.
Cotangent = Sequence[Atom]


def add_cotangents(builder: Builder, a: Atom, b: Atom, source: Source) -> Atom:
    return apply(builder, jax_compat.add_cotangents, [a, b], source)


def sweep(
    builder: Builder,
    graph: Graph,
    active: set[Atom],
    seeds: Flows,
    k_of: Callable[[Node, Flags, Flows], KGraph],
    *,
    unmasked_params: int,
) -> Joint:
    """The gradients of the first `unmasked_params` parameters come without their masks."""
    ks = _choose(graph, active, seeds, k_of)
    state = _Sweep(builder)
    residuals = [state.forward(node, k) for node, k in zip(graph.nodes, ks, strict=True)]
    outputs, forward_count = builder.read(graph.outputs), len(builder.nodes)

    cotangents = fresh(cotangent_types(graph.output_types, seeds))
    for output, cotangent in zip(graph.outputs, grouped(cotangents, seeds), strict=True):
        if cotangent and output in active:
            state.accumulate(output, cotangent, None)
    for node, k, kept in zip(graph.nodes[::-1], ks[::-1], residuals[::-1], strict=True):
        if k is not None:
            state.backward(node, k, kept)

    found = [state.cotangents.get(param, ()) for param in graph.params]
    found[:unmasked_params] = [cotangent[:1] for cotangent in found[:unmasked_params]]
    gradients = tuple(atom for cotangent in found for atom in cotangent)
    backward = live_nodes(builder.nodes[forward_count:], gradients)
    forward = live_nodes(builder.nodes[:forward_count], (*outputs, *free_vars(backward, gradients)))
    reached = tuple(Flow(len(cotangent)) for cotangent in found)
    return Joint(
        graph.params, forward, outputs, cotangents, backward, gradients, seeds, reached, graph.name
    )


def _choose(
    graph: Graph, active: set[Atom], seeds: Flows, k_of: Callable[[Node, Flags, Flows], KGraph]
) -> list[KGraph | None]:
    """A K graph for each node that a cotangent reaches. Zeros are never built."""
    flows: dict[Atom, Flow] = {}

    def reach(atoms: Sequence[Atom], arriving: Flows) -> None:
        for atom, flow in zip(atoms, arriving, strict=True):
            if flow and atom in active:
                flows[atom] = min(flow, flows.get(atom, flow))

    reach(graph.outputs, seeds)
    ks: list[KGraph | None] = []
    for node in reversed(graph.nodes):
        k = None
        if not flows.keys().isdisjoint(node.outputs):
            arriving = tuple([flows.get(output, Flow.ZERO) for output in node.outputs])
            k = k_of(node, tuple([atom in active for atom in node.inputs]), arriving)
            reach(node.inputs, k.reached)
        ks.append(k)
    return ks[::-1]


class _Sweep:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.cotangents: dict[Atom, Cotangent] = {}
        # For `recompute(outputs=True)`: each dropped output's replay, residuals and siblings.
        self.dropped: dict[Atom, tuple[Graph, Sequence[Atom], Sequence[Atom]]] = {}
        self.recomputed: dict[Atom, Atom] = {}
        self.fenced: dict[Sequence[Atom], Sequence[Atom]] = {}

    def forward(self, node: Node, k: KGraph | None) -> Sequence[Atom]:
        """Emit the node's forward half, and return its residuals."""
        builder = self.builder
        inputs = builder.read(node.inputs)
        if k is None or k.forward is None:
            builder.copy(node)
            results: Sequence[Atom] = builder.read(node.outputs)
        else:
            results = builder.inline(k.forward, inputs, _template_source(node))
            builder.replace(node.outputs, results[: len(node.outputs)])
        if k is None:
            return ()
        values = (*inputs, *results)
        residuals = tuple([values[i] for i in k.residuals])
        if k.replay is not None:
            outputs = results[: len(node.outputs)]
            for output in set(outputs).difference(values[: len(inputs)], residuals):
                self.dropped[output] = (k.replay, residuals, outputs)
        return residuals

    def backward(self, node: Node, k: KGraph, residuals: Sequence[Atom]) -> None:
        given = [
            atom
            for output, flow in zip(node.outputs, k.seeds, strict=True)
            for atom in self.cotangents.pop(output, ())[:flow]
        ]
        if k.replay is not None:
            residuals = self._behind_fence(residuals, given, node.source)
        elif self.dropped:
            residuals = [self._fetch(atom, given, node.source) for atom in residuals]
        gradients = self.builder.inline(k.backward, [*residuals, *given], _template_source(node))
        for atom, cotangent in zip(node.inputs, grouped(gradients, k.reached), strict=True):
            if cotangent and isinstance(atom, Var):
                self.accumulate(atom, cotangent, node.source)

    def accumulate(self, atom: Atom, new: Cotangent, source: Source) -> None:
        old = self.cotangents.get(atom)
        if old is not None:
            total = [add_cotangents(self.builder, old[0], new[0], source)]
            if len(old) == len(new) == Flow.MASKED:
                total.append(apply(self.builder, lax.bitwise_or, [old[1], new[1]], source))
            new = total
        self.cotangents[atom] = new

    def _fetch(self, wanted: Atom, given: list[Atom], source: Source) -> Atom:
        """A forward value, recomputed if it was dropped, as may be the values that it came from."""
        pending = [wanted]
        while pending:
            if pending[-1] not in self.dropped or pending[-1] in self.recomputed:
                pending.pop()
                continue
            replay, residuals, outputs = self.dropped[pending[-1]]
            missing = [r for r in residuals if r in self.dropped and r not in self.recomputed]
            if not missing:
                values = self.builder.inline(replay, self._behind_fence(residuals, given, source))
                self.recomputed.update(
                    (old, new)
                    for old, new in zip(outputs, values, strict=True)
                    if old in self.dropped
                )
            pending += missing
        return self.recomputed.get(wanted, wanted)

    def _behind_fence(
        self, residuals: Sequence[Atom], given: list[Atom], source: Source
    ) -> Sequence[Atom]:
        """One fence serves a call's replay and its backward graph, so that they share their work.

        `given` is replaced by its fenced copy. If that were unread, pruning would drop it from the
        fence, and the replay would no longer wait for the cotangents.
        """
        if residuals not in self.fenced:
            operands = [*(self._fetch(atom, given, source) for atom in residuals), *given]
            passed = self.builder.emit(ops.Fence(), operands, types_of(operands), source)
            self.fenced[residuals], given[:] = passed[: len(residuals)], passed[len(residuals) :]
        return self.fenced[residuals]


def _template_source(node: Node) -> Source:
    """A rule's nodes take the line of the node that they differentiate; a call's keep their own."""
    mark = getattr(node.op, "mark", None)
    is_inlined_call = isinstance(mark, ops.Recompute) and (mark.outputs or mark.is_nest)
    return None if is_inlined_call else node.source
