"""Cuts each layer into a few calls, for a plan in which one layer's backward pass is too large."""

import dataclasses
import functools
import itertools

from anfgrad.ir import ops
from anfgrad.ir.graph import Atom, Graph, Node, Var
from anfgrad.passes.extract import Liveness, as_call
from anfgrad.passes.recompute.segments import boundaries

# Each is more executables to compile.
_MOST_SUBLAYERS = 2


def with_sublayers(graph: Graph) -> Graph:
    """Equal layers have equal parts. The graph's own values stay as they are."""
    cut = functools.cache(_cut)
    nodes: list[Node] = []
    for node in graph.nodes:
        op = node.op
        if not (isinstance(op, ops.Call) and op.mark == ops.Cell() and (body := cut(op.graph))):
            nodes.append(node)
            continue
        made = {v: Var(v.type) for call in body.nodes for v in call.outputs}
        made |= {y: v for y, v in zip(body.outputs, node.outputs, strict=True) if y in made}  # type: ignore[misc]
        value: dict[Atom, Atom] = dict([*zip(body.params, node.inputs, strict=True), *made.items()])
        for call in body.nodes:
            inputs, outputs = (
                (value.get(x, x) for x in call.inputs),
                (made[v] for v in call.outputs),
            )
            nodes.append(Node(call.op, tuple(inputs), tuple(outputs), node.source))
    return graph if len(nodes) == len(graph.nodes) else dataclasses.replace(graph, nodes=(*nodes,))


def _cut(body: Graph) -> Graph | None:
    made = {v for node in body.nodes for v in node.outputs}
    if len(made.intersection(body.outputs)) < len(body.outputs):  # It passes something through.
        return None
    if len(cuts := boundaries(body, most=_MOST_SUBLAYERS)) < 3:
        return None
    liveness = Liveness(body)
    calls = (
        as_call(body.nodes[start:stop], liveness.exported(start, stop), body.name, ops.Cell())
        for start, stop in itertools.pairwise(cuts)
    )
    return dataclasses.replace(body, nodes=tuple(calls))
