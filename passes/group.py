"""Shares the optimizer's updates: one cell for each layer's, beside the call that feeds it.

`tree.map` interleaves the leaves of all layers, so this follows the dataflow and not the order.
A node belongs to the one call whose results it works on. Where the gradients are joined, as by
global-norm clipping, a layer's nodes fall into one group before the join and another after it.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

from anfgrad.ir import ops
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Atom, Graph, Node, Var, types_of
from anfgrad.ir.types import size
from anfgrad.passes.extract import as_call
from anfgrad.passes.narrow import feeding_calls, is_widening_cast
from anfgrad.passes.order import in_dependency_order

# A value with at most this many elements, such as a step count or a key, belongs to no layer.
_SMALL = 4
_NO_LAYER = -1
# A call's position, and how many joins come before.
Key = tuple[int, int]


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


def group_updates(graph: Graph) -> Graph:
    if not _repeats_a_call(graph):
        return graph
    nodes = _with_own_expansions(graph)
    feeding = feeding_calls(nodes)
    key_of = _assign(nodes, feeding, graph.outputs)
    groups: dict[Key, list[Node]] = defaultdict(list)
    read_outside: set[Atom] = set(graph.outputs)
    made_in = {v: key for node, key in zip(nodes, key_of, strict=True) for v in node.outputs}
    for node, key in zip(nodes, key_of, strict=True):
        read_outside.update(x for x in node.inputs if made_in.get(x, key) != key)  # type: ignore[arg-type]
        if key:
            groups[key].append(node)
    calls = {
        key: as_call(group, _exported(group, read_outside), "update", ops.Cell(), lift_scalars=True)
        for key, group in groups.items()
    }

    # Small work that needs no call goes first, so that nothing small lies between the layers.
    first, rest = [], []
    late: set[Atom] = set()
    for i, (node, key) in enumerate(zip(nodes, key_of, strict=True)):
        is_small = all(size(v.type) <= _SMALL for v in node.outputs) and not node.op.graphs
        if is_small and not key and not node.op.effects and late.isdisjoint(node.inputs):
            first.append(node)
            continue
        late.update(node.outputs)
        rest += [] if key else [node]
        rest += [calls.pop((i, 1))] if (i, 1) in calls else []
    return Graph(
        graph.params, _ordered([*first, *rest], list(calls.values())), graph.outputs, graph.name
    )


def _exported(nodes: Sequence[Node], read_outside: set[Atom]) -> list[Var]:
    return [output for node in nodes for output in node.outputs if output in read_outside]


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


def _with_own_expansions(graph: Graph) -> list[Node]:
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


def _assign(nodes: Sequence[Node], feeding: set[Atom], results: Sequence[Atom]) -> list[Key | None]:
    # Calls with results of the same types are one layer, though a plan may run each its own way.
    calls = [node for node in nodes if isinstance(node.op, ops.Call)]
    counts = Counter(types_of(call.outputs) for call in calls)
    # A result that any call of the layer passes to a later call is an activation's cotangent, and
    # not a weight's gradient.
    streams = {
        (types_of(call.outputs), j)
        for call in calls
        for j, output in enumerate(call.outputs)
        if output in feeding
    }
    owner: dict[Atom, int] = {}
    joins: dict[Atom, int] = {}  # For each value that follows a call.
    key_of: list[Key | None] = []
    for i, (op, inputs, outputs, _) in enumerate(nodes):
        key = None
        if isinstance(op, ops.Call):
            layer = types_of(outputs)
            for j, output in enumerate(outputs):
                owner[output] = i if counts[layer] > 1 and (layer, j) not in streams else _NO_LAYER
                joins[output] = 1
        elif owned := [x for x in inputs if x in joins]:
            large = [x for x in owned if x in owner and size(x.type) > _SMALL]
            deciding = (
                large or [x for x in owned if size(outputs[0].type) <= _SMALL] if outputs else []
            )
            owners = {owner.get(x, _NO_LAYER) for x in deciding}
            is_free = not op.effects and not op.graphs and feeding.isdisjoint(outputs)
            mine = owners.pop() if len(owners) == 1 and is_free else _NO_LAYER
            depth = max(joins[x] + (mine != _NO_LAYER and owner.get(x) != mine) for x in owned)
            # A cast belongs with its one reader, which may come after a join.
            key = (mine, depth) if mine != _NO_LAYER and not is_widening_cast(nodes[i]) else None
            for output in outputs:
                joins[output] = depth
                if deciding:
                    owner[output] = mine
        key_of.append(key)

    # A node that reads no gradient, as a moment's decay does, joins its readers' group if they
    # are all in one.
    readers: dict[Atom, set[Key | None]] = defaultdict(set)
    for atom in results:
        readers[atom].add(None)
    for i in reversed(range(len(nodes))):
        op, inputs, outputs, _ = nodes[i]
        if (
            key_of[i] is None
            and not op.effects
            and not op.graphs
            and (owner.keys().isdisjoint(outputs) or is_widening_cast(nodes[i]))
        ):
            keys = {key for output in outputs for key in readers[output]}
            key_of[i] = keys.pop() if len(keys) == 1 else None
        for atom in inputs:
            readers[atom].add(key_of[i])
    return key_of
