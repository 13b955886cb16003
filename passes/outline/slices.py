"""Merges `xs[0]`, `xs[1]`, ... into one `split`.

Each slice is another op, which would hide that the layers or time steps around them repeat. And
the gradient of a split is one concatenation, not a sum of padded arrays.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from jax import Array, lax

from anfgrad.ir import ops
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Atom, Graph, Node
from anfgrad.ir.importer import trace
from anfgrad.ir.types import is_distributed

_FEWEST_SLICES = 3
Span = tuple[int, int]


def merge_slices(graph: Graph) -> Graph:
    families: dict[tuple[Atom, int], list[tuple[Span, Node]]] = defaultdict(list)
    for node in graph.nodes if "slice" in graph.features else ():
        if node.op.name == "slice" and (found := _along_one_axis(node)):
            families[node.inputs[0], found[0]].append((found[1], node))
    splits: dict[Atom, list[tuple[int, list[tuple[Span, Node]]]]] = defaultdict(list)
    for (operand, axis), family in families.items():
        spans = sorted({span for span, _ in family})
        if len(spans) >= _FEWEST_SLICES and all(a[1] <= b[0] for a, b in itertools.pairwise(spans)):
            splits[operand].append((axis, family))
    if not splits:
        return graph

    builder, merged = Builder(share=False), set()

    def split(operand: Atom) -> None:
        for axis, family in splits.get(operand, ()):
            edges = sorted({0, operand.type.shape[axis], *(e for span, _ in family for e in span)})
            sizes = [b - a for a, b in itertools.pairwise(edges)]

            def parts(x: Array, sizes: list[int] = sizes, axis: int = axis) -> Sequence[Array]:
                return lax.split(x, sizes, axis)

            found = builder.inline(
                trace(parts, [operand.type]), builder.read([operand]), family[0][1].source
            )
            by_start = dict(zip(edges, found, strict=False))
            for (start, _), node in family:
                builder.replace(node.outputs, [by_start[start]])
                merged.add(id(node))

    inputs: list[Atom] = [*graph.params, *graph.arrays]
    for atom in inputs:
        split(atom)
    for node in graph.nodes:
        if id(node) not in merged:
            builder.copy(node)
        for output in node.outputs:
            split(output)
    return builder.finish_like(graph)


def _along_one_axis(node: Node) -> tuple[int, Span] | None:
    assert isinstance(node.op, ops.Prim)
    params, operand = node.op.params, node.inputs[0].type
    spans = zip(params["start_indices"], params["limit_indices"], strict=True)
    cut = [(axis, span) for axis, span in enumerate(spans) if span != (0, operand.shape[axis])]
    is_strided = any(stride != 1 for stride in params["strides"] or ())
    if len(cut) != 1 or is_strided or is_distributed(operand) or 0 in node.outputs[0].type.shape:
        return None
    return cut[0]
