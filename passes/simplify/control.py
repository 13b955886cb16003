"""Rewrites of calls, branches and the state token."""

from collections.abc import Sequence

from anfgrad.ir import ops
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import START, Atom, Node, is_scalar
from anfgrad.ir.types import TOKEN
from anfgrad.passes.simplify.table import producer, rewrites


@rewrites(ops.Call)
def inline_plain_call(builder: Builder, node: Node) -> Sequence[Atom] | None:
    assert isinstance(node.op, ops.Call)
    return builder.inline(node.op.graph, node.inputs) if node.op.mark is None else None


@rewrites(ops.Cond)
def fold_constant_branch(builder: Builder, node: Node) -> Sequence[Atom] | None:
    (index,), operands = node.op.split_index(node.inputs)
    if not is_scalar(index):
        return None
    return builder.inline(node.op.graphs[int(index.scalar)], operands)


@rewrites(ops.UpdateState)
def flatten_update_state(builder: Builder, node: Node) -> Sequence[Atom] | None:
    """Flatten nested joins, and keep each token once."""
    flat: dict[Atom, None] = {}
    for token in node.inputs:
        inner = producer(builder, token, "UpdateState")
        flat.update(dict.fromkeys(inner.inputs if inner else [token]))
    tokens = tuple(token for token in flat if token is not START) or (START,)
    if len(tokens) == 1:
        return tokens
    return None if tokens == node.inputs else builder.emit(node.op, tokens, [TOKEN], node.source)
