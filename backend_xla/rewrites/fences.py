"""Fences that keep XLA's fusion and scheduling from undoing the passes' work."""

import dataclasses

from anfgrad.ir import ops
from anfgrad.ir.analysis.fusion import is_free
from anfgrad.ir.builder import Builder, map_graphs, memoised
from anfgrad.ir.families import ELEMENTWISE, EXTREMES, VIEWS
from anfgrad.ir.graph import Atom, Graph, Var, last_reads, types_of
from anfgrad.ir.target import Target
from anfgrad.ir.types import is_array, is_differentiable, size

_EXTREMES = EXTREMES | {"scatter-max", "scatter-min"}
_SUMS = ("add", "add_any", "sub")


def fence_long_chains(graph: Graph, target: Target) -> Graph:
    """XLA copies an elementwise producer into each fusion that reads it.

    Along a residual stream, every reader of the nth sum would then add up all n terms again.
    Copies may also round differently, so a value that is compared with its own maximum is fenced.
    """
    limit = target.most_fused_sources
    equated = (x for each in graph.walk() for x in _equated(each))
    shapes = {x.type.shape for x in equated if is_differentiable(x.type)}

    def transform(graph: Graph) -> Graph:
        builder = Builder(share=False)
        sources: dict[Atom, frozenset[Atom]] = {}
        compared = _compared_with_an_extreme(graph, shapes)
        for node in graph.nodes:
            builder.copy(node, map_graphs(node.op, transform_inner))
            if node.op.name not in ELEMENTWISE and node.op.name not in VIEWS:
                continue
            result = node.outputs[0]
            elements = size(result.type)
            if elements < target.fewest_fenced_elements and result not in compared:
                continue
            full = [x for x in node.inputs if size(x.type) >= elements]
            found = frozenset().union(*(sources.get(x, (x,)) for x in full))
            readers = graph.reads[result]
            if len(found) > (limit if readers > 1 else 16 * limit) or result in compared:
                fenced = builder.emit(ops.Fence(), [result], [result.type], node.source)
                builder.replace([result], fenced)
            else:
                sources[result] = found
        return builder.finish_like(graph)

    transform_inner = memoised(transform)
    return transform(graph)


def _equated(graph: Graph) -> list[Atom]:
    return [x for node in graph.nodes if node.op.name == "eq" for x in node.inputs]


def _compared_with_an_extreme(graph: Graph, shapes: set[tuple[int, ...]]) -> set[Atom]:
    """The gradient of a maximum finds the winner by equality, and might find none.

    It may do so in another graph, if some graph of the step compares arrays of that shape.
    """
    if not shapes or graph.features.isdisjoint(_EXTREMES):
        return set()
    reduced: set[Atom] = set()
    for node in reversed(graph.nodes):
        is_mask = node.op.name == "select_n" and node.outputs[0] in reduced
        if is_mask or node.op.name in _EXTREMES:
            reduced.update(x for x in node.inputs if is_differentiable(x.type))
    residuals = (y for y in graph.outputs if y.type.shape in shapes)
    compared = reduced.intersection((*_equated(graph), *residuals))
    return compared and compared & _with_a_multiply_add(graph)


def _with_a_multiply_add(graph: Graph) -> set[Atom]:
    """Each kernel that computes one of these may round that once, or twice."""
    products: set[Atom] = set()
    sums: set[Atom] = set()
    for node in graph.nodes:
        if (name := node.op.name) in ELEMENTWISE or name in VIEWS:
            follows_a_product = not products.isdisjoint(node.inputs)
            if follows_a_product or name in ("mul", "div", "square", "integer_pow"):
                products.update(node.outputs)
            if (follows_a_product and name in _SUMS) or not sums.isdisjoint(node.inputs):
                sums.update(node.outputs)
    return sums


def without_entry_fence(graph: Graph) -> Graph:
    """For a launch of one backward call, which XLA cannot merge with a forward call anyway.

    Left in, the fence makes XLA copy each donated weight that the layer both reads and updates.
    """
    if len(graph.nodes) != 1 or not isinstance(graph.nodes[0].op, ops.Call):
        return graph
    (call,) = graph.nodes
    (body,) = call.op.graphs
    entry = next((node for node in body.nodes if isinstance(node.op, ops.Fence)), None)
    if entry is None or any(isinstance(x, Var) and x not in body.params for x in entry.inputs):
        return graph
    builder = Builder(share=False)
    builder.replace(entry.outputs, entry.inputs)
    for node in body.nodes:
        if node is not entry:
            builder.copy(node)
    opened = call._replace(op=call.op.with_graphs([builder.finish_like(body)]))
    return dataclasses.replace(graph, nodes=(opened,))


def fence_in_sequence(graph: Graph) -> Graph:
    """Make each fenced call wait for all the work before it, not only for its own operands.

    XLA's CPU scheduler is breadth-first and blind to memory. It would put off every layer's weight
    gradients, and so hold on to all that they are computed from.
    """

    @memoised
    def transform(graph: Graph) -> Graph:
        if ops.Fence not in graph.features:
            return graph
        last_read = last_reads([node.inputs for node in graph.nodes], graph.outputs)
        builder = Builder(share=False)
        recent: list[Atom] = []
        for i, node in enumerate(graph.nodes):
            if isinstance(node.op, ops.Call) and ops.Fence in node.op.features:
                waiting = [x for x in recent if last_read.get(x, i) > i and x not in node.inputs]
                operands = [x for x in dict.fromkeys(node.inputs) if isinstance(x, Var)]
                if waiting:
                    held = [atom for atom in (*operands, *waiting) if is_array(atom.type)]
                    passed = builder.emit(
                        ops.Fence(), builder.read(held), types_of(held), node.source
                    )
                    builder.replace(held, passed)
                recent = []
            builder.copy(node, map_graphs(node.op, transform))
            recent += () if is_free(node) else node.outputs
        return builder.finish_like(graph)

    return transform(graph)
