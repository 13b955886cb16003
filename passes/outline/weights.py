"""Moves a `tree.map` over the weights from ahead of the model to the layers that read its results.

Such a map casts each weight, or merges an adapter into it. Left where it is, it keeps a copy of
every weight for the whole step, and every gradient waits for its part of the map at the far end.
Within its layer it is shared, and the layer's update can follow at once.
"""

import dataclasses
from collections import Counter
from collections.abc import Container, Sequence

from anfgrad.ir import ops
from anfgrad.ir.analysis.fusion import is_fused
from anfgrad.ir.analysis.phases import is_jax_backward, jax_gradients
from anfgrad.ir.graph import Atom, Graph, Node
from anfgrad.ir.types import size
from anfgrad.passes.order import in_dependency_order

# Work on this many weights in a row is a `tree.map`. Fewer may be one operation's own operands.
_FEWEST_LEAVES = 6
# A longer run of nodes is the model itself.
_MOST_NODES_FOR_A_LEAF = 16
# A weight with more readers is shared among layers, and would make the first unlike the rest.
_MOST_READERS = 4


def sink_weight_maps(graph: Graph) -> Graph:
    nodes = graph.nodes
    reads = Counter(x for node in nodes if not is_jax_backward(node) for x in node.inputs)
    sunk = {
        i
        for leaf in _mapped_leaves(graph)
        for i in leaf
        if all(0 < reads[v] <= _MOST_READERS for v in nodes[i].outputs)
    }
    if not sunk:
        return graph
    mapped = {v for i in sunk for v in nodes[i].outputs}
    ordered = list(nodes)
    for start, turn, stop in jax_gradients(nodes):
        activations = {v for node in nodes[start:turn] for v in node.outputs} - mapped
        ordered[turn:stop] = _with_tails_first(nodes[turn:stop], activations)
    # From the very end, each is brought forward to just before its first reader.
    stay = [node for i, node in enumerate(ordered) if i not in sunk]
    moved = in_dependency_order([*stay, *(nodes[i] for i in sorted(sunk))])
    return graph if moved == nodes else dataclasses.replace(graph, nodes=moved)


def _mapped_leaves(graph: Graph) -> list[list[int]]:
    """For each result of a map, the positions of the nodes that make it from the graph's inputs."""
    found: list[list[int]] = []
    run: list[list[int]] = []
    leaf_of: dict[Atom, list[int] | None] = {}  # None for any other value that a node makes.

    def end_run() -> None:
        if len(run) >= _FEWEST_LEAVES:
            found.extend(run)
        else:
            leaf_of.update((v, None) for leaf in run for i in leaf for v in graph.nodes[i].outputs)
        run.clear()

    for i, node in enumerate(graph.nodes):
        made = [
            leaf_of[x] for x in node.inputs if x in leaf_of and (leaf_of[x] or size(x.type) > 1)
        ]
        read = list({id(leaf): leaf for leaf in made if leaf}.values())
        may_join = isinstance(node.op, ops.Prim) and not node.op.effects and all(made)
        leaf = None
        if may_join and not is_jax_backward(node):
            latest = run[len(run) - len(read) :] if len(read) <= len(run) else []
            if sorted(latest) == sorted(read) and sum(map(len, read)) < _MOST_NODES_FOR_A_LEAF:
                leaf = [j for each in latest for j in each]
                run[len(run) - len(read) :] = [leaf]
            elif len(read) == 1 and is_fused(node) and _is_unary(node):  # A second map.
                leaf = read[0]
        if leaf is None:
            end_run()
            leaf_of.update(dict.fromkeys(node.outputs))
        else:
            leaf.append(i)
            leaf_of.update((v, leaf) for j in leaf for v in graph.nodes[j].outputs)
    end_run()
    return found


def _is_unary(node: Node) -> bool:
    return len({x for x in node.inputs if size(x.type) > 1}) == 1


def _with_tails_first(backward: Sequence[Node], activations: Container[Atom]) -> list[Node]:
    """JAX's gradient of a map comes last. Each part of it moves up to follow what it reads."""
    needed: set[Atom] = set()
    is_tail = []
    for node in reversed(backward):
        stays = bool(node.op.effects) or any(x in activations for x in node.inputs)
        is_tail.append(not stays and needed.isdisjoint(node.outputs))
        needed.update(() if is_tail[-1] else node.inputs)
    follows: dict[Atom, int] = {}
    places = []
    for i, (node, moves) in enumerate(zip(backward, reversed(is_tail), strict=True)):
        after = [follows[x] for x in node.inputs if x in follows]
        places.append(max(after) if moves and after else i)
        follows.update(dict.fromkeys(node.outputs, places[-1]))
    return [backward[i] for i in sorted(range(len(backward)), key=places.__getitem__)]
