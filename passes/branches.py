"""Splits one branch over an optimizer's whole update into a branch for each layer's part of it.

The branch is first opened: both sides are inlined, and selects choose between their results. Once
the nodes are in groups, each group's selects become a branch again. Work that all groups need, such
as a global norm, then runs on either side. The host never waits for the predicate.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence

from jax import lax

from anfgrad.ir import ops
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Atom, Graph, Node
from anfgrad.ir.importer import apply
from anfgrad.ir.jax_compat import PURE_CALLBACK, WITH_A_PROGRAM
from anfgrad.ir.types import is_array, is_distributed
from anfgrad.passes.extract import extract
from anfgrad.passes.narrow import feeding_calls
from anfgrad.passes.order import in_dependency_order

# Run on values that the predicate would have kept from them, these could fail or never end.
_PARTIAL = frozenset({ops.While, ops.Call, PURE_CALLBACK, "ffi_call", *WITH_A_PROGRAM})
# A smaller branch is no update of many layers.
_FEWEST_RESULTS = 8


def with_branches_opened(graph: Graph) -> tuple[Graph, set[Atom]]:
    """And the results of the selects."""
    selects: set[Atom] = set()
    # A branch may hold another.
    while ops.Cond in graph.features and (opened := _opened(graph, selects)) is not graph:
        graph = opened
    return graph, selects


def _opened(graph: Graph, selects: set[Atom]) -> Graph:
    builder, feeding = Builder(share=False), feeding_calls(graph.nodes)
    for node in graph.nodes:
        if not (_may_open(node) and feeding.isdisjoint(node.outputs)):
            builder.copy(node)
            continue
        (index,), operands = node.op.split_index(builder.read(node.inputs))
        cases = [builder.inline(branch, operands) for branch in node.op.graphs]
        for output, values in zip(node.outputs, zip(*cases, strict=True), strict=True):
            selects.add(chosen := apply(builder, lax.select_n, [index, *values], node.source))
            builder.replace([output], [chosen])
    return builder.finish_like(graph)


def _may_open(node: Node) -> bool:
    op = node.op
    return (
        isinstance(op, ops.Cond)
        and op.platforms is None
        and not op.effects
        and op.features.isdisjoint(_PARTIAL)
        and len(node.outputs) >= _FEWEST_RESULTS
        and all(is_array(v.type) and not is_distributed(v.type) for v in node.outputs)
    )


def with_branches_closed(
    nodes: Sequence[Node], outputs: Iterable[Atom], selects: Container[Atom]
) -> Sequence[Node]:
    """One branch for the `selects` on each predicate, with all that only one side needs."""
    outputs = set(outputs)
    while True:
        chosen: list[Node] = []
        later: set[Atom] = set()  # A select that follows from another needs a branch of its own.
        for node in nodes:
            is_select = node.op.name == "select_n" and node.outputs[0] in selects
            if not later.isdisjoint(node.inputs):
                later.update(node.outputs)
            elif is_select and (not chosen or node.inputs[0] is chosen[0].inputs[0]):
                chosen.append(node)
                later.update(node.outputs)
        if not chosen:
            return nodes
        nodes = _with_one_branch(nodes, outputs, chosen)


def _with_one_branch(
    nodes: Sequence[Node], outputs: Iterable[Atom], selects: Sequence[Node]
) -> Sequence[Node]:
    # The sides that read each value, with None for a reader outside them.
    sides: dict[Atom, set[int | None]] = defaultdict(set, {x: {None} for x in outputs})
    chosen = set(map(id, selects))
    inside: list[Node] = []
    rest: list[Node] = []
    for node in reversed(nodes):
        read_by: Iterable[int | None] = [None, *range(len(node.inputs) - 1)]
        if id(node) not in chosen:
            own = set().union(*(sides[v] for v in node.outputs))
            is_fixed = node.op.effects or ops.Call in node.op.features
            side = own.pop() if len(own) == 1 and not is_fixed else None
            (rest if side is None else inside).append(node)
            read_by = [side] * len(node.inputs)
        elif node is selects[-1]:
            position = len(rest)
        for atom, side in zip(node.inputs, read_by, strict=True):
            sides[atom].add(side)
    cases = list(zip(*(node.inputs[1:] for node in selects), strict=True))
    graph, operands = extract(inside[::-1], [x for case in cases for x in case], "branch")
    count = len(selects)
    starts = range(0, len(graph.outputs), count)
    op = ops.Cond(tuple(graph.with_outputs(graph.outputs[i : i + count]) for i in starts))
    results = tuple(node.outputs[0] for node in selects)
    rest.insert(position, Node(op, (selects[0].inputs[0], *operands), results, selects[0].source))
    return in_dependency_order(rest[::-1])
