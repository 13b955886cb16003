"""Lifts captured arrays out of graphs, so that no executable holds one as a constant."""

import dataclasses
from collections.abc import Sequence

from anfgrad.ir import ops
from anfgrad.ir.builder import Builder, memoised
from anfgrad.ir.graph import Const, Graph, Node, fresh, types_of


def lift_closures(graph: Graph) -> Graph:
    """Pass each array that a call, branch or loop captures as an operand instead."""

    @memoised
    def transform(graph: Graph) -> Graph:
        builder = Builder(share=False)
        for node in graph.nodes:
            op = node.op
            if not isinstance(op, ops.Call | ops.Cond | ops.Scan | ops.While):
                builder.add(node)
                continue
            graphs = [transform(inner) if inner.arrays else inner for inner in op.graphs]
            arrays = tuple(dict.fromkeys(a for inner in graphs for a in own_arrays(inner)))
            if arrays:
                lifted = op.with_graphs([as_params(inner, arrays) for inner in graphs])
                if isinstance(lifted, ops.Scan | ops.While):
                    lifted = dataclasses.replace(lifted, consts=lifted.consts + len(arrays))
                index, operands = op.split_index(node.inputs)
                node = Node(lifted, (*index, *arrays, *operands), node.outputs, node.source)
            builder.add(node)
        return builder.finish_like(graph)

    nested = any(inner.arrays for node in graph.nodes for inner in node.op.graphs)
    return transform(graph) if nested else graph


def own_arrays(graph: Graph) -> list[Const]:
    """The arrays that the graph's own nodes and outputs read."""
    return [array for array in graph.arrays if array in graph.reads]


def as_params(graph: Graph, arrays: Sequence[Const]) -> Graph:
    """`graph`, taking `arrays` ahead of its own parameters."""
    if not arrays:
        return graph
    builder, params = Builder(share=False), fresh(types_of(arrays))
    builder.replace(arrays, params)
    for node in graph.nodes:
        builder.copy(node)
    return builder.finish((*params, *graph.params), builder.read(graph.outputs), graph.name)
