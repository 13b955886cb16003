"""Narrows what calls, branches and loops take and give: no constants, and nothing unused.

All calls of one cell in a graph are narrowed alike, so that they go on sharing it.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Container, Sequence

from anfgrad.ir import ops
from anfgrad.ir.builder import Builder, map_graphs, memoised, specialise
from anfgrad.ir.graph import Atom, Graph, Node, Op, is_scalar, selected

Kept = list[bool]
# A narrower op, and which of the old inputs and outputs it has.
Narrowed = tuple[Op, Kept, Kept]
_NARROWABLE = frozenset({ops.Call, ops.Cond, ops.Scan, ops.While, ops.Fence})


def _call_sites(graph: Graph) -> dict[Op, list[Node]]:
    sites: dict[Op, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.op, ops.Call | ops.Cond | ops.Scan | ops.While):
            sites[node.op].append(node)
    return sites


def specialise_constants(graph: Graph) -> Graph:
    """Move a scalar that every call passes into the callee, where it can be folded."""

    def specialised(op: Op, nodes: list[Node]) -> tuple[Op, Container[int]]:
        # A position for each input that the graphs take, but for a loop's carry and rows.
        _, positions = op.split_index(range(len(nodes[0].inputs))[: getattr(op, "consts", None)])
        known = {
            i: atom
            for i in positions
            if is_scalar(atom := nodes[0].inputs[i]) and all(n.inputs[i] is atom for n in nodes)
        }
        if known:
            by_param = {j: known[i] for j, i in enumerate(positions) if i in known}
            op = op.with_graphs([specialise(inner, by_param) for inner in op.graphs])
            if isinstance(op, ops.Scan | ops.While):
                op = dataclasses.replace(op, consts=op.consts - len(known))
        return map_graphs(op, transform_inner) or op, known

    def transform(graph: Graph) -> Graph:
        if graph.features.isdisjoint(_NARROWABLE):
            return graph
        changes = {op: specialised(op, nodes) for op, nodes in _call_sites(graph).items()}
        builder = Builder(share=False)
        for node in graph.nodes:
            if node.op.graphs and node.op in changes:
                op, known = changes[node.op]
                inputs = tuple(atom for i, atom in enumerate(node.inputs) if i not in known)
                builder.add(Node(op, inputs, node.outputs, node.source))
            else:
                builder.copy(node, map_graphs(node.op, transform_inner))
        return builder.finish_like(graph)

    transform_inner = memoised(transform)
    return transform(graph)


def prune(graph: Graph) -> Graph:
    """Drop the outputs that nothing reads, and then the inputs that nothing needs."""
    inner = memoised(lambda graph: _prune(graph, inner))
    return _prune(graph, inner)


def _prune(graph: Graph, inner: Callable[[Graph], Graph]) -> Graph:
    if graph.features.isdisjoint(_NARROWABLE):
        return graph
    shared = {
        op: [
            any(v in graph.reads for v in same)
            for same in zip(*(n.outputs for n in nodes), strict=True)
        ]
        for op, nodes in _call_sites(graph).items()
        if len(nodes) > 1 and isinstance(op, ops.Call)
    }
    narrowed: dict[Op, Narrowed] = {}
    live: set[Atom] = set(graph.outputs)
    nodes = []
    for node in reversed(graph.nodes):
        op = node.op
        if live.isdisjoint(node.outputs) and not op.effects:
            continue
        if op.graphs and op in shared:
            if op not in narrowed:
                narrowed[op] = _narrow(op, shared[op], inner)
            node = _narrower(node, narrowed[op])
        elif op.head in _NARROWABLE:
            node = _narrower(node, _narrow(op, [v in live for v in node.outputs], inner))
        elif pruned := map_graphs(op, inner):
            node = node._replace(op=pruned)
        live.update(node.inputs)
        nodes.append(node)
    kept = tuple(reversed(nodes))
    return graph if kept == graph.nodes else dataclasses.replace(graph, nodes=kept)


def _narrower(node: Node, narrowed: Narrowed) -> Node:
    op, inputs, outputs = narrowed
    return Node(
        op,
        tuple(selected(node.inputs, inputs)),
        tuple(selected(node.outputs, outputs)),
        node.source,
    )


def _narrow(op: Op, used: Kept, inner: Callable[[Graph], Graph]) -> Narrowed:
    def giving(graph: Graph, flags: Sequence[bool]) -> Graph:
        return inner(graph if all(flags) else graph.with_outputs(selected(graph.outputs, flags)))

    def needed(graphs: Sequence[Graph]) -> Kept:
        each = [[param in graph.reads for param in graph.params] for graph in graphs]
        return [any(flags) for flags in zip(*each, strict=True)]

    def taking(graphs: Sequence[Graph], flags: Kept) -> Op:
        return op.with_graphs(
            [g if all(flags) else g.with_params(selected(g.params, flags)) for g in graphs]
        )

    if isinstance(op, ops.Fence):
        return op, used, used
    if not isinstance(op, ops.Scan | ops.While):
        graphs = [giving(graph, used) for graph in op.graphs]
        inputs = needed(graphs)
        index, _ = op.split_index([True])
        return taking(graphs, inputs), index + inputs, used

    end = op.consts + op.carries
    while True:
        graphs = [*map(inner, op.graphs[:-1]), giving(op.graphs[-1], used)]
        inputs = needed(graphs)
        carried = list(map(bool.__or__, used, inputs[op.consts : end]))
        if carried == used[: op.carries]:
            break
        used = carried + used[op.carries :]
    inputs[op.consts : end] = carried
    counts = {"consts": sum(inputs[: op.consts])}
    if isinstance(op, ops.Scan):
        counts["carries"] = sum(carried)
    return dataclasses.replace(taking(graphs, inputs), **counts), inputs, used  # type: ignore[type-var]
