"""Finds what looks like attention, so that the report can speak of each one that is not fused."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from anfgrad.ir import ops
from anfgrad.ir.analysis.phases import is_jax_backward
from anfgrad.ir.families import VIEWS, is_barrier, is_elementwise
from anfgrad.ir.graph import Atom, Graph, Node
from anfgrad.ir.types import size
from anfgrad.passes.attention.scalars import Origins

_PASS = ("sharding_constraint", "reshard", "concatenate", "pad", "scatter", "dynamic_update_slice")
_FARTHEST = 200


def readers_in(graph: Graph) -> Mapping[Atom, Sequence[int]]:
    """The positions of the nodes that read each atom."""
    readers = defaultdict[Atom, list[int]](list)
    for i, node in enumerate(graph.nodes):
        for atom in node.inputs:
            readers[atom].append(i)
    return readers


def first_products(
    graph: Graph, origins: Origins, readers: Mapping[Atom, Sequence[int]]
) -> list[Node]:
    products = (_scores_of(node, graph, origins, readers) for node in graph.nodes)
    return list({id(node): node for node in products if node}.values())


def _scores_of(
    node: Node, graph: Graph, origins: Origins, readers: Mapping[Atom, Sequence[int]]
) -> Node | None:
    """For an `exp` between two products whose rows are reduced, the first of those products."""
    is_wrapped = isinstance(node.op, ops.Custom | ops.Call) and "reduce_max" in node.op.features
    if "exp" not in node.op.features or "dot_general" in node.op.features or len(node.outputs) != 1:
        return None
    if not (node.op.name == "exp" or is_wrapped) or node.outputs[0].type.ndim < 2:
        return None
    elements = size(node.outputs[0].type)

    def is_like(each: Node) -> bool:
        """A few keys may be added for the softmax alone."""
        return 0 < elements < 2 * size(each.outputs[0].type) < 4 * elements

    def reached(neighbours: Callable[[Node], Sequence[Node]]) -> list[Node]:
        found, seen = [node], {id(node)}
        for each in found:
            op = each.op
            passes = is_elementwise(each) or is_barrier(op) or op.name in VIEWS or op.name in _PASS
            passes |= each is node or (_is_kept(each) and not _is_product(each))
            if passes and is_like(each) and len(found) < _FARTHEST:
                found += (fresh := [x for x in neighbours(each) if id(x) not in seen])
                seen.update(map(id, fresh))
        return found

    producer = origins.producer
    before = reached(lambda x: [producer[y] for y in x.inputs if y in producer])
    after = reached(lambda x: [graph.nodes[i] for y in x.outputs for i in readers[y]])
    read = (graph.nodes[i] for x in (*before, *after) for y in x.outputs for i in readers[y])
    is_summed = is_wrapped or any(x.op.name in ("reduce_sum", "reduce_max") for x in read)
    # A loss's softmax meets a product too, but only in the backward pass.
    is_mixed = any(_is_product(x) and is_jax_backward(x) == is_jax_backward(node) for x in after)
    if not (is_summed and is_mixed):
        return None
    scores = (x for x in before if _is_product(x) and is_like(x))
    return next(scores, None)


def _is_kept(node: Node) -> bool:
    return isinstance(node.op, ops.Call) and isinstance(node.op.mark, ops.Keep)


def _is_product(node: Node) -> bool:
    return node.op.name == "dot_general" or (_is_kept(node) and "dot_general" in node.op.features)
