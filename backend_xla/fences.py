"""Fences against XLA's fusion.

XLA copies an elementwise producer into each fusion that reads it. Along a residual stream, every
reader of the nth sum would then add up all n terms again, in time and in code.
"""

from anfgrad.ir import ops
from anfgrad.ir.builder import Builder, map_graphs, memoised
from anfgrad.ir.cost import Machine
from anfgrad.ir.families import ELEMENTWISE, VIEWS
from anfgrad.ir.graph import Atom, Graph
from anfgrad.ir.types import size

# How many full-size arrays a value with several readers may be computed from. Accelerators' fusion
# passes weigh the copies themselves, so there only chains that would swell the code are cut.
_MOST_SOURCES = {"cpu": 3}
_MOST_SOURCES_ELSEWHERE = 16
_SMALLEST = 1024


def fence_long_chains(graph: Graph, machine: Machine) -> Graph:
    limit = _MOST_SOURCES.get(machine.platform, _MOST_SOURCES_ELSEWHERE)

    def rebuild(graph: Graph) -> Graph:
        builder = Builder(share=False)
        sources: dict[Atom, frozenset[Atom]] = {}
        for node in graph.nodes:
            builder.copy(node, map_graphs(node.op, rebuild_inner))
            if node.op.name not in ELEMENTWISE and node.op.name not in VIEWS:
                continue
            result = node.outputs[0]
            elements = size(result.type)
            if elements < _SMALLEST:
                continue
            full = [x for x in node.inputs if size(x.type) >= elements]
            found = frozenset().union(*(sources.get(x, (x,)) for x in full))
            readers = graph.reads[result]
            if len(found) > (limit if readers > 1 else 16 * limit):
                fenced = builder.emit(ops.Fence(), [result], [result.type], node.source)
                builder.replace([result], fenced)
            else:
                sources[result] = found
        return builder.finish_like(graph)

    rebuild_inner = memoised(rebuild)
    return rebuild(graph)
