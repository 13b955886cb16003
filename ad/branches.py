"""The K graph of a `cond` or `switch`. Only the branch that ran is run backward."""

from collections import Counter

from anfgrad.ad.kgraph import (
    Flags,
    Flow,
    Flows,
    KGraph,
    cotangent_types,
    filled,
    unmasked,
    zero,
)
from anfgrad.ad.subgraphs import Subgraphs
from anfgrad.ir import ops
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Graph, Node, fresh, single_node, types_of
from anfgrad.ir.types import Type, strong

# Branches share the places of their kept values: this is the nth place of a type.
Slot = tuple[Type, int]


def cond_k(
    d: Subgraphs, node: Node, op: ops.Cond, active: Flags, seeds: Flows, mark: ops.Mark
) -> KGraph:
    _, operands = op.split_index(active)
    ks = [d.cut(d.joint(branch, tuple(operands), seeds, mark), mark) for branch in op.branches]
    reached = unmasked(map(any, zip(*(k.reached for k in ks), strict=True)))
    (index_type,), operand_types = op.split_index(types_of(node.inputs))
    output_types = types_of(node.outputs)
    kept = [_slots(k) for k in ks]
    slots = list(dict.fromkeys(slot for own in kept for slot in own))
    value_types = [*operand_types, *output_types, *(type for type, _ in slots)]
    shared = len(operand_types) + len(output_types)

    def places(k: KGraph, own: list[Slot]) -> list[int]:
        return [i if i < shared else shared + slots.index(own[i - shared]) for i in k.residuals]

    residuals = sorted({i for k, own in zip(ks, kept, strict=True) for i in places(k, own)})

    def forward(k: KGraph, own: list[Slot]) -> Graph:
        assert k.forward is not None
        builder, params = Builder(), fresh(operand_types)
        results = builder.inline(k.forward, params)
        mine = dict(zip(own, results[len(seeds) :], strict=True))
        padded = [mine.get(slot) or zero(builder, slot[0], node.source) for slot in slots]
        return builder.finish(params, [*results[: len(seeds)], *padded], k.forward.name)

    def backward(k: KGraph, own: list[Slot]) -> Graph:
        builder = Builder()
        values = dict(zip(residuals, fresh(value_types[i] for i in residuals), strict=True))
        given = fresh(cotangent_types(output_types, seeds))
        found = builder.inline(k.backward, [*(values[i] for i in places(k, own)), *given])
        gradients = filled(builder, found, k.reached, reached, operand_types, node.source)
        return builder.finish([*values.values(), *given], gradients, k.backward.name)

    def switch(branches: list[Graph]) -> Graph:
        inputs = [index_type, *branches[0].param_types]
        return single_node(op.with_graphs(branches), inputs, branches[0].output_types, None)

    return KGraph(
        switch(list(map(forward, ks, kept))),
        switch(list(map(backward, ks, kept))),
        (0, *(i + 1 for i in residuals)),
        seeds,
        (Flow.ZERO, *reached),
    )


def _slots(k: KGraph) -> list[Slot]:
    assert k.forward is not None
    taken: Counter[Type] = Counter()
    slots = []
    for type in map(strong, k.forward.output_types[len(k.seeds) :]):
        slots.append((type, taken[type]))
        taken[type] += 1
    return slots
