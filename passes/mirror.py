"""Finds which part of a backward pass belongs to which part of the forward pass, from the dataflow.

Reverse mode takes the parts in the opposite order, and each reads the residuals and weights of its
own forward part. A cut in the wrong place costs memory or sharing, and never changes a value.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from anfgrad.ir.graph import Atom, Graph, Node, Var
from anfgrad.passes.extract import Liveness


def mirrored_cuts(
    forward: Sequence[Node], cuts: Sequence[int], backward: Sequence[Node]
) -> list[int]:
    """A position in `backward` for each of the `cuts`, which rise from 0 to `len(forward)`.

    These fall from `len(backward)` to 0. Each leaves the fewest reads of forward values on the
    wrong side, and then lets the fewest bytes of cotangents cross.
    """
    first: dict[Atom, int] = {}
    last: dict[Atom, int] = {}
    for part, (start, stop) in enumerate(itertools.pairwise(cuts)):
        for node in forward[start:stop]:
            for atom in (*node.inputs, *node.outputs):
                if isinstance(atom, Var):
                    first.setdefault(atom, part)
                    last[atom] = part
    reads = [
        (i, first[x], last[x]) for i, node in enumerate(backward) for x in node.inputs if x in first
    ]
    at, firsts, lasts = np.array(reads, np.int64).reshape(-1, 3).T

    def read_before(wanted: np.ndarray) -> np.ndarray:
        return np.cumsum(np.bincount(at + 1, wanted, len(backward) + 1))

    crossing = Liveness(Graph((), tuple(backward), ())).crossing()
    crossing /= crossing.max() + 1
    edges = [0]
    for part in range(len(cuts) - 2, 0, -1):
        cost = crossing + read_before(lasts < part) - read_before(firsts >= part)
        edges.append(edges[-1] + int(cost[edges[-1] :].argmin()))
    return [len(backward), *reversed(edges)]
