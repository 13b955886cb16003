"""Some rules are the same whatever the axes' lengths, so they are traced once and resized.

Tracing them for each shape would be half of the passes' time on a model with many widths.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from anfgrad.ad.kgraph import KGraph
from anfgrad.ad.rules import RULES
from anfgrad.ir import ops
from anfgrad.ir.families import ELEMENTWISE
from anfgrad.ir.graph import Atom, Graph, Node, Var, types_of
from anfgrad.ir.types import Type, is_array, is_distributed

# Primes, so that a length which a rule computes is never mistaken for one that it was given.
_SAMPLE_LENGTHS = (2, 3, 5, 7, 11, 13, 17, 19)
_SHAPE_PARAM = {"broadcast_in_dim": "shape", "reshape": "new_sizes"}
_RESIZABLE = ELEMENTWISE | {*_SHAPE_PARAM, "reduce_sum", "reduce_or", "dot_general", "transpose"}


def from_sample(node: Node, k_of: Callable[[Node], KGraph]) -> KGraph | None:
    """None if the node has no such rule, or is the sample itself."""
    rule = RULES.get(node.op.primitive) if isinstance(node.op, ops.Prim) else None
    if not (rule and (rule.elementwise or node.op.name == "dot_general")):
        return None
    types = types_of(node.inputs)
    if not all(
        is_array(type) and not is_distributed(type) for type in (*types, *types_of(node.outputs))
    ):
        return None
    lengths = [*dict.fromkeys(n for type in types for n in type.shape if n > 1)]
    samples = list(_SAMPLE_LENGTHS[: len(lengths)])
    if lengths == samples or len(lengths) > len(samples):
        return None
    down = {0: 0, 1: 1, **dict(zip(lengths, samples, strict=True))}
    inputs = tuple([_resized_var(x, down) if x.type.shape else x for x in node.inputs])
    k = k_of(node._replace(inputs=inputs, outputs=(_resized_var(node.outputs[0], down),)))
    backward = None if k.forward else _resized(k.backward, {new: n for n, new in down.items()})
    return dataclasses.replace(k, backward=backward) if backward else None


def _resized(graph: Graph, lengths: dict[int, int]) -> Graph | None:
    made = (*graph.params, *(var for node in graph.nodes for var in node.outputs))
    is_known = all(n in lengths for var in made for n in var.type.shape)
    if not (is_known and graph.features <= _RESIZABLE) or graph.arrays:
        return None
    new = {var: _resized_var(var, lengths) for var in made}

    def read(atoms: Sequence[Atom]) -> tuple[Atom, ...]:
        return tuple([new[atom] if isinstance(atom, Var) else atom for atom in atoms])

    nodes = []
    for op, inputs, (output,), source in graph.nodes:
        if isinstance(op, ops.Prim) and op.name in _SHAPE_PARAM:
            op = op.with_params(**{_SHAPE_PARAM[op.name]: new[output].type.shape})
        nodes.append(Node(op, read(inputs), (new[output],), source))
    return Graph(
        tuple(map(new.__getitem__, graph.params)), tuple(nodes), read(graph.outputs), graph.name
    )


def _resized_var(atom: Atom, lengths: dict[int, int]) -> Var:
    return Var(_with_shape(atom.type, tuple([lengths[n] for n in atom.type.shape])))


@functools.lru_cache(maxsize=4096)
def _with_shape(type: Type, shape: tuple[int, ...]) -> Type:
    return type.update(shape=shape)
