"""Scatters a tied embedding's gradient into the output layer's, and not into a table of zeros.

XLA does so within one executable. Across launches, there would be three tables where one will do.
"""

from collections import Counter

from anfgrad.ir import ops
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Atom, Graph, Node, Op, Var, is_scalar
from anfgrad.ir.types import strong


def scatter_into_sums(graph: Graph) -> Graph:
    nodes: list[Node | None] = list(graph.nodes)
    position: dict[Atom, int] = {v: i for i, node in enumerate(graph.nodes) for v in node.outputs}
    counts = Counter[Op](node.op for node in graph.nodes if isinstance(node.op, ops.Call))
    for i, node in enumerate(graph.nodes):
        # In 16 bits, a small update would be lost beside a large sum.
        if node.op.name != "add_any" or node.outputs[0].type.dtype.itemsize < 4:
            continue
        total, term = sorted(node.inputs, key=lambda x: position.get(x, -1))
        call = nodes[position[term]] if term in position and graph.reads[term] == 1 else None
        if not (call and counts[call.op] == 1 and position.get(total, -1) < position[term]):
            continue
        if body := _adding_to_a_parameter(call.op.graphs[0], call.outputs.index(term)):
            outputs = tuple(node.outputs[0] if v is term else v for v in call.outputs)
            op = call.op.with_graphs([body])
            nodes[position[term]], nodes[i] = (
                Node(op, (*call.inputs, total), outputs, call.source),
                None,
            )
    if None not in nodes:
        return graph
    return Graph(graph.params, tuple(filter(None, nodes)), graph.outputs, graph.name)


def _adding_to_a_parameter(graph: Graph, output: int) -> Graph | None:
    """If that output is a scatter into zeros."""
    producer: dict[Atom, Node] = {v: node for node in graph.nodes for v in node.outputs}
    scatter = producer.get(graph.outputs[output])
    if not (scatter and scatter.op.name == "scatter-add" and graph.reads[scatter.outputs[0]] == 1):
        return None
    table = producer.get(scatter.inputs[0])
    fill = table.inputs[0] if table and table.op.name == "broadcast_in_dim" else None
    if not (fill and is_scalar(fill) and fill.scalar == 0):
        return None
    total, builder = Var(strong(scatter.inputs[0].type)), Builder(share=False)
    for node in graph.nodes:
        builder.add(node._replace(inputs=(total, *node.inputs[1:])) if node is scatter else node)
    return builder.finish((*graph.params, total), graph.outputs, graph.name)
