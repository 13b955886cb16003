"""The rewrites that hold only once nothing will be differentiated again."""

import dataclasses
from collections.abc import Sequence

import jax
from jax import lax

from anfgrad.ir import ops
from anfgrad.ir.builder import Builder, Rewrites, rewrite
from anfgrad.ir.errors import InvalidGraphError
from anfgrad.ir.evaluator import zeros
from anfgrad.ir.families import ELEMENTWISE, TRANSCENDENTAL
from anfgrad.ir.graph import Atom, Const, Graph, Node, fresh, is_scalar
from anfgrad.ir.importer import apply, inline_custom
from anfgrad.ir.types import is_array, is_distributed, size
from anfgrad.ir.verifier import verify
from anfgrad.passes.simplify import REWRITES
from anfgrad.passes.simplify.table import producer
from anfgrad.passes.transfers import drop_round_trip

# Past this many element operations, running every branch costs more than a jump does.
_CHEAP_BRANCHES = 4096
_SELECTABLE = (ELEMENTWISE - TRANSCENDENTAL) | {"broadcast_in_dim", "reshape", "squeeze"}
_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}


def fill_zeros(builder: Builder, node: Node) -> Sequence[Atom]:
    return [apply(builder, zeros, [], node.source, node.outputs[0].type)]


def drop_identity(builder: Builder, node: Node) -> Sequence[Atom]:
    return node.inputs


def drop_mark(builder: Builder, node: Node) -> Sequence[Atom] | None:
    op = node.op
    assert isinstance(op, ops.Call)
    if isinstance(op.mark, ops.Keep):
        return builder.inline(op.graph, node.inputs)
    plain = dataclasses.replace(op, mark=ops.Cell())
    return None if op.mark in (None, plain.mark) else builder.add(node._replace(op=plain))


def branches_to_selects(builder: Builder, node: Node) -> Sequence[Atom] | None:
    """The gradient has its own `cond` by now, so an unselected NaN cannot reach it."""
    op = node.op
    assert isinstance(op, ops.Cond)
    nodes = [inner for branch in op.branches for inner in branch.nodes]
    results = [*node.outputs, *(inner.outputs[0] for inner in nodes if inner.outputs)]
    if (
        op.platforms is not None
        or any(inner.op.name not in _SELECTABLE for inner in nodes)
        or not all(is_array(v.type) and not is_distributed(v.type) for v in results)
        or sum(size(v.type) for v in results) > _CHEAP_BRANCHES
    ):
        return None
    (index,), operands = op.split_index(node.inputs)
    cases = zip(*[builder.inline(branch, operands) for branch in op.branches], strict=True)
    return [apply(builder, lax.select_n, [index, *values], node.source) for values in cases]


def compare_in_test(builder: Builder, node: Node) -> Sequence[Atom] | None:
    """A converted loop carries a flag. If that is one comparison, the test can make it instead."""
    op = node.op
    assert isinstance(op, ops.While)
    test, body = op.test, op.body
    if test.outputs[0] not in test.params[op.consts :]:
        return None
    at = test.params.index(test.outputs[0])
    # Where the test finds each value that a trip leaves.
    place = {x: i for i, x in enumerate((*body.params[: op.consts], *body.outputs))}
    later = next((n for n in body.nodes if n.outputs == (body.outputs[at - op.consts],)), None)
    first = builder.producer.get(node.inputs[at])
    if not (first and later and later.op.name in _MIRRORED):
        return None
    if not all(x in place or isinstance(x, Const) for x in later.inputs):
        return None

    def operands(values: Sequence[Atom]) -> list[Atom]:
        return [x if isinstance(x, Const) else values[place[x]] for x in later.inputs]

    expected, name = list(map(_identity, operands(node.inputs))), later.op.name
    found = first.op.name, list(map(_identity, first.inputs))
    if found not in ((name, expected), (_MIRRORED[name], expected[::-1])):
        return None
    compare = Node(later.op, tuple(operands(test.params)), fresh(test.output_types), later.source)
    test = Graph(test.params, (compare,), compare.outputs, test.name)
    return builder.add(node._replace(op=dataclasses.replace(op, test=test)))


def _identity(atom: Atom) -> object:
    """Equal for a scalar's weak and strong forms."""
    return (atom.type.dtype, atom.scalar.tobytes()) if is_scalar(atom) else atom


def compute_before_broadcast(builder: Builder, node: Node) -> Sequence[Atom] | None:
    """Work on broadcast scalars alone would be shared among layers, as an array in memory."""
    result, scalars = node.outputs[0].type, []
    for atom in node.inputs:
        made = producer(builder, atom, "broadcast_in_dim")
        scalars.append(made.inputs[0] if made else atom)
        if scalars[-1].type.shape:
            return None
    assert isinstance(node.op, ops.Prim)
    if not result.shape or is_distributed(result) or node.op.params.get("sharding") is not None:
        return None
    scalar = jax.core.ShapedArray(
        (), result.dtype, result.weak_type, sharding=scalars[0].type.sharding
    )
    value = builder.emit(node.op, scalars, [scalar], node.source)
    return [apply(builder, lax.broadcast, value, node.source, result.shape)]


FINAL_REWRITES: Rewrites = {
    **REWRITES,
    **{name: [*REWRITES.get(name, ()), compute_before_broadcast] for name in ELEMENTWISE},
    ops.Zeros: [fill_zeros],
    ops.Custom: [inline_custom],
    ops.Call: [drop_mark, *REWRITES[ops.Call]],
    ops.Cond: [*REWRITES[ops.Cond], branches_to_selects],
    ops.While: [compare_in_test],
    "device_put": [drop_round_trip],
    "stop_gradient": [drop_identity],
    "name": [drop_identity],
}


def finalise(graph: Graph) -> Graph:
    return rewrite(graph, FINAL_REWRITES)


def validate(graph: Graph) -> Graph:
    """Types are inferred again only in tests, since that costs as much as all the passes."""
    left = graph.features & {ops.J, ops.Batched, ops.Custom, ops.Zeros, ops.Load, ops.Assign}
    if left:
        raise InvalidGraphError(f"{graph.name} still holds {', '.join(map(str, left))}.")
    verify(graph, types=False)
    return graph
