"""Which arguments are weights, and which are the optimizer's state, from the dataflow alone.

Weights are what a gradient is taken by. State feeds no gradient, is combined with what comes of
one, and has a result of its own type to replace it.
"""

from collections.abc import Sequence

from anfgrad.ir import ops
from anfgrad.ir.analysis.phases import is_jax_backward
from anfgrad.ir.analysis.successors import successors
from anfgrad.ir.graph import Atom, Graph, Node
from anfgrad.ir.types import TOKEN, is_array, is_differentiable

WEIGHTS, STATE, OTHER = "weights", "optimizer state", "other arguments"

# What a value comes from is a set of arguments, as bits; or it is this, if it follows a gradient.
_FROM_A_GRADIENT = -1


def argument_roles(graph: Graph) -> list[str]:
    """One for each parameter but the token, of a graph that still has its `J` nodes."""
    found = _Origins()
    found.follow(graph, [1 << i for i in range(len(graph.params))])

    def among(bits: int, *, floats: bool) -> list[int]:
        is_wanted = is_differentiable if floats else is_array
        return [i for i, p in enumerate(graph.params) if bits >> i & 1 and is_wanted(p.type)]

    roles = dict.fromkeys(among(found.varied, floats=True), WEIGHTS)
    # JAX's own gradient does not say what it was taken by, but its weights are updated as well.
    updated = among(found.read_by_jax & found.combined & ~found.varied, floats=True)
    state = among(found.combined & ~found.read_by_jax & ~found.read_by_ours, floats=False)
    replaced = successors([graph.params[i] for i in (*updated, *state)], graph.outputs)
    for role, positions in ((WEIGHTS, updated), (STATE, state)):
        roles |= {i: role for i in positions if graph.params[i] in replaced}
    return [roles.get(i, OTHER) for i, p in enumerate(graph.params) if p.type is not TOKEN]


class _Origins:
    def __init__(self) -> None:
        self.varied = self.read_by_ours = self.read_by_jax = self.combined = 0

    def follow(self, graph: Graph, origins: Sequence[int]) -> list[int]:
        origin: dict[Atom, int] = dict(zip(graph.params, origins, strict=True))
        for node in graph.nodes:
            inputs = [0 if x.type is TOKEN else origin.get(x, 0) for x in node.inputs]
            origin.update(zip(node.outputs, self._through(node, inputs), strict=True))
        return [origin.get(atom, 0) for atom in graph.outputs]

    def _through(self, node: Node, inputs: list[int]) -> list[int]:
        op, arguments = node.op, _union(inputs)
        if isinstance(op, ops.J):
            self.varied |= _union([inputs[i] for i in op.wrt])
            self.read_by_ours |= arguments
        elif is_jax_backward(node):
            self.read_by_jax |= arguments
        elif op.graphs:
            # A loop is followed for one trip: after it, the state is part of the weights.
            _, given = op.split_index(inputs)
            inner = [op.body] if isinstance(op, ops.While) else op.graphs
            each = [self.follow(graph, given) for graph in inner]
            return [min(o) if min(o) < 0 else _union(o) for o in zip(*each, strict=True)]
        elif _FROM_A_GRADIENT in inputs:
            self.combined |= arguments
        else:
            return [arguments] * len(node.outputs)
        return [_FROM_A_GRADIENT] * len(node.outputs)


def _union(origins: Sequence[int]) -> int:
    bits = 0
    for origin in origins:
        bits |= max(origin, 0)
    return bits
