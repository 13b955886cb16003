"""Joins a repeated kernel and the light one that always follows it, such as a layer's update.

That spares a launch and the buffers between the two, and lets XLA overlap them.
"""

import itertools
from collections import Counter
from collections.abc import Sequence

from anfgrad.backend_xla.partition import Part
from anfgrad.ir import ops
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Atom, Graph, Var, fresh, last_reads, types_of
from anfgrad.ir.types import strong


def with_followers_joined(parts: list[Part], results: Sequence[Atom]) -> list[Part]:
    counts = Counter(part.graph for part in parts)
    last_reader = last_reads([part.inputs for part in parts], results)
    joined = {
        i: _joined(a, b, [v for v in (*a.outputs, *b.outputs) if last_reader.get(v, i) > i + 1])
        for i, (a, b) in enumerate(itertools.pairwise(parts))
        if counts[a.graph] == counts[b.graph] > 1
        and _is_light(b.graph)
        and not (_is_light(a.graph) or a.graph.effects or b.graph.effects)
    }
    alike = Counter(part.graph for part in joined.values())
    joined = {i: p for i, p in joined.items() if alike[p.graph] == counts[parts[i].graph]}
    return [joined.get(i, part) for i, part in enumerate(parts) if i - 1 not in joined]


def _is_light(graph: Graph) -> bool:
    return graph.features.isdisjoint((ops.Fence, "dot_general", "conv_general_dilated"))


def _joined(first: Part, second: Part, outputs: Sequence[Var]) -> Part:
    inputs = [x for x in dict.fromkeys((*first.inputs, *second.inputs)) if x not in first.outputs]
    params, builder = fresh(map(strong, types_of(inputs))), Builder(share=False)
    builder.replace(inputs, params)
    for part in (first, second):
        builder.replace(part.outputs, builder.inline(part.graph, builder.read(part.inputs)))
    name = f"{first.graph.name}_and_{second.graph.name}"
    graph = builder.finish(params, builder.read(outputs), name)
    return Part(graph, tuple(inputs), tuple(outputs), first.source)
