"""The weights' gradients that pile up during a backward pass."""

from collections.abc import Iterable, Mapping, Sequence

from anfgrad.ir import ops
from anfgrad.ir.graph import Atom, Graph, Node, Var
from anfgrad.ir.types import nbytes, size
from anfgrad.passes.stacks.nodes import is_stack


def held_by_a_join(later: Sequence[Node], gradients: Iterable[Atom]) -> set[Atom]:
    """Those that no update can consume until the others exist, as under global-norm clipping."""
    origin: dict[Atom, Atom | None] = {x: x for x in gradients}  # None stands for several.
    held: set[Atom] = set()
    rows: dict[Atom, list[Atom]] = {}
    for node in later:
        if is_stack(node) and not origin.keys().isdisjoint(node.inputs):  # Its rows stay apart.
            whole = origin[node.outputs[0]] = node.outputs[0]
            rows[whole] = [g for x in node.inputs if (g := origin.get(x))]
            continue
        found = {origin[x] for x in node.inputs if x in origin}
        if len(found) > 1:
            pairs = ((x, origin.get(x)) for x in node.inputs)
            held |= {g for x, g in pairs if g is not None and size(x.type) >= size(g.type)}
        if found:
            origin.update(dict.fromkeys(node.outputs, found.pop() if len(found) == 1 else None))
    return held.union(*(rows.get(whole, ()) for whole in held))


def waiting_bytes(calls: Sequence[Node], is_held: Mapping[Var, bool]) -> list[int]:
    """For each segment, the gradients from later ones that still exist while it runs backward.

    `is_held` has each weight that gets a gradient.
    """
    readers: dict[Var, list[int]] = {}
    for i, call in enumerate(calls):
        for x in call.inputs:
            if isinstance(x, Var) and x in is_held:
                readers.setdefault(x, []).append(i)
    waiting = [0] * len(calls)
    for x, (first, *others) in readers.items():
        (body,) = calls[first].op.graphs
        own = body.params[calls[first].inputs.index(x)]
        width = nbytes(x.type) if others else narrowest_bytes(body, own)
        # An embedding's gradient is scattered into the one that waits.
        is_scattered = others and all(n.op.name == "gather" for n in body.nodes if own in n.inputs)
        for i in range(0 if is_held[x] else first, max([first, *others])):
            waiting[i] += 0 if is_scattered and i == first else width
    return waiting


def narrowest_bytes(graph: Graph, weight: Atom) -> int:
    """A weight that is only read through a cast has a gradient of that type."""
    if graph.reads[weight] == 1:
        for node in (node for node in graph.nodes if weight in node.inputs):
            if node.op.name == "convert_element_type":
                return min(nbytes(weight.type), nbytes(node.outputs[0].type))
            if isinstance(node.op, ops.Call):
                body = node.op.graph
                return narrowest_bytes(body, body.params[node.inputs.index(weight)])
    return nbytes(weight.type)
