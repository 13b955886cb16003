"""Moves the cast of each weight from a `tree.map` ahead of the model to the layer that reads it.

Left where it is, it keeps a copy of every weight for the whole step, and every gradient waits for
a cast at the far end. Within its layer it fuses, and the layer's update can follow at once.
"""

import dataclasses
import itertools

from anfgrad.ir.analysis.fusion import is_fused
from anfgrad.ir.graph import Atom, Graph, Node, is_scalar
from anfgrad.passes.order import in_dependency_order

# Casts of this many weights in a row are a `tree.map`. Fewer may be one operation's own operands.
_FEWEST_LEAVES = 6
# A weight with more readers is shared among layers, and would make the first unlike the rest.
_MOST_READERS = 4


def sink_weight_maps(graph: Graph) -> Graph:
    inputs: tuple[Atom, ...] = (*graph.params, *graph.arrays)
    leaf_of = {x: x for x in inputs}

    def leaf(node: Node) -> Atom | None:
        """The one input of the graph that the node is a fused function of, if any."""
        leaves = {leaf_of.get(x) for x in node.inputs if not is_scalar(x)}
        found = leaves.pop() if len(leaves) == 1 and is_fused(node) else None
        if found is not None:
            leaf_of.update(dict.fromkeys(node.outputs, found))
        return found

    pairs = [(node, leaf(node)) for node in graph.nodes]
    stay: list[Node] = []
    sunk: list[Node] = []
    for _, group in itertools.groupby(pairs, lambda pair: pair[1] is None):
        nodes, leaves = zip(*group, strict=True)
        is_map = len(set(leaves)) >= _FEWEST_LEAVES
        for node in nodes:
            sinks = is_map and all(graph.reads[v] <= _MOST_READERS for v in node.outputs)
            (sunk if sinks else stay).append(node)
    # From the very end, each is brought forward to just before its first reader.
    ordered = in_dependency_order([*stay, *sunk]) if sunk else graph.nodes
    return graph if ordered == graph.nodes else dataclasses.replace(graph, nodes=ordered)
