"""Turns runs of nodes into graphs of their own, and measures what crosses between runs."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from anfgrad.ir import ops
from anfgrad.ir.graph import Atom, Graph, Node, Var, is_scalar, last_reads
from anfgrad.ir.types import nbytes, strong


def extract(
    nodes: Sequence[Node], outputs: Iterable[Atom], name: str, *, lift_scalars: bool = False
) -> tuple[Graph, tuple[Atom, ...]]:
    """The graph of `nodes`, and its arguments.

    With `lift_scalars`, each use of a scalar constant is an argument too, so that runs which differ
    only in those have equal graphs. `specialise_constants` puts back the ones that all calls share.
    """
    inside: dict[Atom, Atom] = {}
    params: list[Var] = []
    arguments: list[Atom] = []

    def local(atom: Atom) -> Atom:
        if is_scalar(atom) and not lift_scalars:
            return atom
        params.append(Var(strong(atom.type)))
        arguments.append(atom)
        if not is_scalar(atom):
            inside[atom] = params[-1]
        return params[-1]

    body = []
    for op, inputs, results, source in nodes:
        body.append(Node(op, tuple([inside.get(x) or local(x) for x in inputs]), results, source))
        for result in results:
            inside[result] = result
    returned = tuple([inside.get(atom) or local(atom) for atom in outputs])
    return Graph(tuple(params), tuple(body), returned, name), tuple(arguments)


def as_call(
    nodes: Sequence[Node],
    outputs: Sequence[Var],
    name: str,
    mark: ops.Mark,
    *,
    lift_scalars: bool = False,
) -> Node:
    graph, arguments = extract(nodes, outputs, name, lift_scalars=lift_scalars)
    return Node(ops.Call(graph, mark), arguments, tuple(outputs), nodes[0].source)


class Liveness:
    """Where each value of a graph is last read. Position i is the gap just before node i."""

    def __init__(self, graph: Graph) -> None:
        self._nodes = nodes = graph.nodes
        self.last_read = last_reads([node.inputs for node in nodes], graph.outputs)

    def exported(self, start: int, stop: int) -> list[Var]:
        last = self.last_read
        return [
            v for node in self._nodes[start:stop] for v in node.outputs if last.get(v, 0) >= stop
        ]

    def crossing(self) -> NDArray[np.float64]:
        """At each position, the bytes that earlier nodes have made and later ones read."""
        change = [0.0] * (len(self._nodes) + 2)
        for i, node in enumerate(self._nodes):
            for output in node.outputs:
                weight = nbytes(output.type)
                change[i + 1] += weight
                change[self.last_read.get(output, i) + 1] -= weight
        return np.cumsum(change)[:-1]
