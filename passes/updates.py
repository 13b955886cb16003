"""Gives each remaining weight's update a launch of its own, for a step that offloads.

Weights that no repeated layer owns would otherwise be updated together, with all of their state on
the device at once.
"""

from collections import defaultdict

from anfgrad.ir import ops
from anfgrad.ir.families import is_elementwise
from anfgrad.ir.graph import Atom, Graph, Node
from anfgrad.ir.types import nbytes
from anfgrad.passes.extract import as_call
from anfgrad.passes.group import with_own_expansions
from anfgrad.passes.order import in_dependency_order


def with_updates_apart(graph: Graph, least_bytes: float) -> Graph:
    """An update is connected elementwise work that leads only to results."""
    nodes = with_own_expansions(graph)
    read_elsewhere: set[Atom] = set()
    readers: dict[Atom, list[int]] = defaultdict(list)
    groups: dict[int, list[int]] = {}  # For each such node, all that it is connected with.
    for i, node in reversed(list(enumerate(nodes))):
        is_pointwise = is_elementwise(node) or node.op.name == "broadcast_in_dim"
        if not (
            is_pointwise
            and nbytes(node.outputs[0].type) >= least_bytes / 4  # A mask has narrower elements.
            and read_elsewhere.isdisjoint(node.outputs)
        ):
            read_elsewhere.update(node.inputs)
            continue
        group = sorted({i, *(k for j in readers[node.outputs[0]] for k in groups[j])})
        groups.update(dict.fromkeys(group, group))
        for x in node.inputs:
            readers[x].append(i)

    results = set(graph.outputs)
    made_at: dict[Atom, int] = {v: i for i, node in enumerate(nodes) for v in node.outputs}
    following: dict[int, list[Node]] = defaultdict(list)
    for group in (group for i, group in sorted(groups.items()) if group[0] == i):
        own = [nodes[i] for i in group]
        outputs = [v for node in own for v in node.outputs if v in results]
        call = as_call(own, outputs, "update", ops.Cell(), lift_scalars=True)
        # It runs as soon as its gradient exists, and brings forward the scalars that it needs.
        large = (x for x in call.inputs if nbytes(x.type) >= least_bytes / 4)
        following[max((made_at[x] for x in large if x in made_at), default=group[-1])].append(call)
    ordered = []
    for i, node in enumerate(nodes):
        ordered += [*([] if i in groups else [node]), *following[i]]
    return Graph(graph.params, in_dependency_order(ordered), graph.outputs, graph.name)
