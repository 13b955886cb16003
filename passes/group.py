"""Shares the optimizer's updates: one cell for each layer's, beside the call that feeds it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from anfgrad.ir import ops
from anfgrad.ir.builder import Builder, map_graphs
from anfgrad.ir.graph import Atom, Graph, Node, Var
from anfgrad.ir.types import size
from anfgrad.passes.branches import with_branches_closed, with_branches_opened
from anfgrad.passes.extract import as_call
from anfgrad.passes.narrow import is_widening_cast
from anfgrad.passes.order import in_dependency_order
from anfgrad.passes.ownership import SMALL, Key, groups_of
from anfgrad.passes.stacks.rows import by_rows


def open_lone_calls(graph: Graph) -> Graph:
    """A call that is made only once is inlined if it repeats a call, which can then be shared.

    So is the backward call of a recomputed run of segments. As separate launches, XLA cannot hold
    their buffers at once.
    """
    while True:
        counts = Counter(node.op for node in graph.nodes if isinstance(node.op, ops.Call))
        lone = {op for op, n in counts.items() if n == 1 and isinstance(op.mark, ops.Cell)}
        lone = {op for op in lone if _repeats_a_call(op.graph) or _is_a_nest(op.graph)}
        if not lone:
            return graph
        builder = Builder(share=False)
        for node in graph.nodes:
            if isinstance(node.op, ops.Call) and node.op in lone:
                builder.substitute(node, node.op.graph)
            else:
                builder.copy(node)
        graph = builder.finish_like(graph)


def _is_a_nest(graph: Graph) -> bool:
    calls = [node.op for node in graph.nodes if isinstance(node.op, ops.Call)]
    return len(calls) > 1 and any(ops.Fence in op.features for op in calls)


def _repeats_a_call(graph: Graph) -> bool:
    calls = [node.op for node in graph.nodes if isinstance(node.op, ops.Call)]
    return len(set(calls)) < len(calls) or any(_repeats_a_call(op.graph) for op in set(calls))


def in_loops_too(transform: Callable[[Graph], Graph], graph: Graph) -> Graph:
    """A loop's body is a step of its own, as that of accumulation or of `sink` is."""
    builder = Builder(share=False)
    for node in graph.nodes:
        holds_calls = isinstance(node.op, ops.Scan) and ops.Call in node.op.features
        builder.copy(
            node, map_graphs(node.op, partial(in_loops_too, transform)) if holds_calls else None
        )
    return transform(builder.finish_like(graph))


def group_updates(graph: Graph) -> Graph:
    graphs = [graph, *(node.op.graph for node in graph.nodes if isinstance(node.op, ops.Scan))]
    if not any(_repeats_a_call(each) or each.name == ops.MICROBATCH for each in graphs):
        return graph
    graph, selects = with_branches_opened(graph)
    graph = by_rows(graph, selects)
    nodes = with_own_expansions(graph)
    key_of = groups_of(nodes, graph.outputs)
    groups: dict[Key, list[Node]] = defaultdict(list)
    read_outside: set[Atom] = set(graph.outputs)
    made_in = {v: key for node, key in zip(nodes, key_of, strict=True) for v in node.outputs}
    for node, key in zip(nodes, key_of, strict=True):
        read_outside.update(x for x in node.inputs if made_in.get(x, key) != key)  # type: ignore[arg-type]
        if key:
            groups[key].append(node)
    calls = {key: _as_cell(group, read_outside, selects) for key, group in groups.items()}

    # Small work that needs no call goes first, so that nothing small lies between the layers.
    first, rest = [], []
    following: dict[int, list[Node]] = defaultdict(list)
    for key in [key for key in calls if key[1] == 1]:
        following[key[0][0]].append(calls.pop(key))
    late: set[Atom] = set()
    for i, (node, key) in enumerate(zip(nodes, key_of, strict=True)):
        is_small = all(size(v.type) <= SMALL for v in node.outputs) and not node.op.graphs
        if is_small and not key and not node.op.effects and late.isdisjoint(node.inputs):
            first.append(node)
            continue
        late.update(node.outputs)
        rest += [] if key else [node]
        rest += following[i]
    ordered = _ordered([*first, *rest], list(calls.values()))
    closed = with_branches_closed(ordered, graph.outputs, selects)
    return Graph(graph.params, tuple(closed), graph.outputs, graph.name)


def _as_cell(nodes: Sequence[Node], read_outside: set[Atom], selects: set[Atom]) -> Node:
    exported = [output for node in nodes for output in node.outputs if output in read_outside]
    nodes = with_branches_closed(nodes, exported, selects)
    return as_call(nodes, exported, "update", ops.Cell(), lift_scalars=True)


def _ordered(nodes: list[Node], after_join: list[Node]) -> tuple[Node, ...]:
    """The groups that follow a join run back to back, and what reads them comes after them all."""
    waiting: set[Atom] = {output for call in after_join for output in call.outputs}
    before: list[Node] = []
    after: list[Node] = []
    for node in nodes:
        waits = not waiting.isdisjoint(node.inputs)
        waiting.update(node.outputs if waits else ())
        (after if waits else before).append(node)
    return in_dependency_order([*before, *after_join, *after])


def with_own_expansions(graph: Graph) -> list[Node]:
    """Give each reader its own copy of a broadcast scalar, and of a call's widened result.

    Shared, the first would tie all layers to one large value, and the second would be stored.
    """
    expansions: dict[Atom, Node] = {}
    nodes = []
    results = set(graph.outputs)
    from_calls = {v for node in graph.nodes if isinstance(node.op, ops.Call) for v in node.outputs}
    for node in graph.nodes:
        is_broadcast = node.op.name == "broadcast_in_dim" and size(node.inputs[0].type) == 1
        if (
            (is_broadcast or (is_widening_cast(node) and node.inputs[0] in from_calls))
            and node.outputs[0] not in results
            and expansions.keys().isdisjoint(node.inputs)
        ):
            expansions[node.outputs[0]] = node
            continue
        if not expansions.keys().isdisjoint(node.inputs):
            copies: dict[Atom, Var] = {x: Var(x.type) for x in node.inputs if x in expansions}
            nodes += [expansions[x]._replace(outputs=(copy,)) for x, copy in copies.items()]
            node = node._replace(inputs=tuple(copies.get(x, x) for x in node.inputs))
        nodes.append(node)
    return nodes
