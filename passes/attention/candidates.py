"""Finds what looks like attention, so that the report can speak of each one that is not fused."""

from collections.abc import Callable, Mapping, Sequence

from anfgrad.ir import ops
from anfgrad.ir.analysis.phases import is_jax_backward
from anfgrad.ir.families import VIEWS, is_barrier, is_elementwise
from anfgrad.ir.graph import Atom, Graph, Node
from anfgrad.ir.types import size
from anfgrad.passes.attention.scalars import Origins

_PASS = ("sharding_constraint", "reshard")
_FARTHEST = 200


def first_products(
    graph: Graph, origins: Origins, readers: Mapping[Atom, Sequence[int]]
) -> list[Node]:
    products = (_scores_of(node, graph, origins, readers) for node in graph.nodes)
    return list({id(node): node for node in products if node}.values())


def _scores_of(
    node: Node, graph: Graph, origins: Origins, readers: Mapping[Atom, Sequence[int]]
) -> Node | None:
    """For an `exp` between two products whose rows are reduced, the first of those products."""
    if node.op.name != "exp" or node.outputs[0].type.ndim < 2:
        return None
    elements = size(node.outputs[0].type)

    def reached(neighbours: Callable[[Node], Sequence[Node]]) -> list[Node]:
        found, seen = [node], {id(node)}
        for each in found:
            op = each.op
            passes = is_elementwise(each) or is_barrier(op) or op.name in VIEWS or op.name in _PASS
            passes |= _is_kept(each) and not _is_product(each)
            if passes and size(each.outputs[0].type) == elements and len(found) < _FARTHEST:
                found += (fresh := [x for x in neighbours(each) if id(x) not in seen])
                seen.update(map(id, fresh))
        return found

    producer = origins.producer
    before = reached(lambda x: [producer[y] for y in x.inputs if y in producer])
    after = reached(lambda x: [graph.nodes[i] for y in x.outputs for i in readers[y]])
    read = (graph.nodes[i] for x in (*before, *after) for y in x.outputs for i in readers[y])
    is_summed = any(x.op.name in ("reduce_sum", "reduce_max") for x in read)
    # A loss's softmax meets a product too, but only in the backward pass.
    is_mixed = any(_is_product(x) and is_jax_backward(x) == is_jax_backward(node) for x in after)
    if not (is_summed and is_mixed):
        return None
    scores = (x for x in before if _is_product(x) and size(x.outputs[0].type) == elements > 0)
    return next(scores, None)


def _is_kept(node: Node) -> bool:
    return isinstance(node.op, ops.Call) and isinstance(node.op.mark, ops.Keep)


def _is_product(node: Node) -> bool:
    return node.op.name == "dot_general" or (_is_kept(node) and "dot_general" in node.op.features)
