"""Hands a 16-bit gradient out of its layer's call as it is, and leaves its readers to widen it.

Under mixed precision, a gradient's last step is a cast to its weight's dtype. Within one
executable XLA would fuse that into the optimizer. As a call's result it would be stored, and behind
global-norm clipping every layer's would wait at twice the size.
"""

from collections import defaultdict
from collections.abc import Sequence

from anfgrad.ir import ops
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Atom, Graph, Node, Op, fresh
from anfgrad.ir.types import nbytes


def is_widening_cast(node: Node) -> bool:
    is_cast = node.op.name == "convert_element_type"
    return is_cast and nbytes(node.inputs[0].type) < nbytes(node.outputs[0].type)


def feeding_calls(nodes: Sequence[Node]) -> set[Atom]:
    """The values that some call or effect waits for."""
    feeding: set[Atom] = set()
    for node in reversed(nodes):
        if ops.Call in node.op.features or node.op.effects or not feeding.isdisjoint(node.outputs):
            feeding.update(node.inputs)
    return feeding


def narrow_results(graph: Graph) -> Graph:
    wanted_wide = feeding_calls(graph.nodes).union(graph.outputs)
    sites: dict[Op, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.op, ops.Call):
            sites[node.op].append(node)
    narrowed: dict[Op, tuple[Op, dict[int, Node]]] = {}
    for op, calls in sites.items():
        (body,) = op.graphs
        cast_of: dict[Atom, Node] = {n.outputs[0]: n for n in body.nodes if is_widening_cast(n)}
        casts = {
            j: cast_of[x]
            for j, x in enumerate(body.outputs)
            if x in cast_of and not any(call.outputs[j] in wanted_wide for call in calls)
        }
        if casts:
            outputs = [casts[j].inputs[0] if j in casts else x for j, x in enumerate(body.outputs)]
            narrowed[op] = op.with_graphs([body.with_outputs(outputs)]), casts

    builder = Builder(share=False)
    for node in graph.nodes:
        if node.op not in narrowed:
            builder.add(node)
            continue
        op, casts = narrowed[node.op]
        narrow = dict(zip(casts, fresh(c.inputs[0].type for c in casts.values()), strict=True))
        results = tuple(narrow.get(j, output) for j, output in enumerate(node.outputs))
        builder.add(node._replace(op=op, outputs=results))
        for j, cast in casts.items():
            builder.add(cast._replace(inputs=(narrow[j],), outputs=(node.outputs[j],)))
    return builder.finish_like(graph)
