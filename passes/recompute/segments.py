"""Cuts a forward graph into segments: at its calls and loops, and wherever few bytes cross."""

import itertools
import math

import numpy as np

from anfgrad.ir import ops
from anfgrad.ir.analysis.cost import total_bytes
from anfgrad.ir.analysis.fusion import is_free
from anfgrad.ir.graph import Graph
from anfgrad.passes.extract import Liveness

_MOST_SEGMENTS = 64
# A cut is made only if each side makes this many times the bytes that cross it.
_LEAST_GAIN = 2


def ways_to_cut(graph: Graph) -> list[tuple[int, ...]]:
    """The last has the largest values inside segments, where they can be chunked."""
    return list(dict.fromkeys(tuple(boundaries(graph, around_largest=x)) for x in (False, True)))


def boundaries(graph: Graph, *, around_largest: bool = False, most: float = math.inf) -> list[int]:
    """Positions from 0 to the number of nodes, rising. Each neighbouring pair is a segment.

    A value that passes between segments cannot be chunked. With `around_largest`, none of the
    largest values between two calls does. Beyond those at calls, cuts stop at `most` segments.
    """
    made = np.cumsum(
        [0, *(0 if is_free(n) else total_bytes(n.outputs) for n in graph.nodes)], dtype=float
    )
    crossing = Liveness(graph).crossing()
    cuts = {0, len(graph.nodes)}
    for i, node in enumerate(graph.nodes):
        op = node.op
        is_cell = isinstance(op, ops.Call) and not isinstance(op.mark, ops.Keep)
        if is_cell or isinstance(op, ops.Scan | ops.While | ops.Cond):
            cuts |= {i, i + 1}
    if len(cuts) > 16 * _MOST_SEGMENTS:
        return sorted({*sorted(cuts)[:: len(cuts) // _MOST_SEGMENTS], len(graph.nodes)})

    pending = list(itertools.pairwise(sorted(cuts)))
    for start, stop in pending if around_largest else ():
        widths = crossing[start + 1 : stop]
        largest = max((total_bytes(n.outputs) for n in graph.nodes[start:stop]), default=0)
        widths[widths - min(crossing[start], crossing[stop]) >= largest / 4] = np.inf
    while pending and len(cuts) <= most:
        start, stop = pending.pop()
        inside = slice(start + 1, stop)
        smaller = np.minimum(made[inside] - made[start], made[stop] - made[inside])
        gain = smaller / (crossing[inside] + 1)
        gain[smaller < made[-1] / _MOST_SEGMENTS / 2] = 0
        if len(gain) and gain.max() >= _LEAST_GAIN:
            cuts.add(at := start + 1 + int(gain.argmax()))
            pending += [(start, at), (at, stop)]
    return sorted(cuts)
