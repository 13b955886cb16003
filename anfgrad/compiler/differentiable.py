"""Closes a function that will be differentiated, with custom rules that can still be traced."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from anfgrad.ad.custom import with_traced_rules
from anfgrad.ad.kgraph import KGraph, zero
from anfgrad.compiler.closed import Closed
from anfgrad.ir import ops
from anfgrad.ir.builder import Builder, rewrite
from anfgrad.ir.errors import CompileError
from anfgrad.ir.graph import START, Atom, Const, Graph, Node, selected
from anfgrad.ir.types import is_differentiable
from anfgrad.passes.interfaces import prune
from anfgrad.tracer.custom_rules import CAPTURED, tracing_rules_at


class Differentiable(NamedTuple):
    closed: Closed
    op: ops.J  # With its custom rules traced.
    rules: list[KGraph]


def differentiable(close: Callable[[], Closed], j_of: Callable[[Closed], ops.J]) -> Differentiable:
    """If some rule had to be traced at its call, the function is traced once more, to do that."""
    first = close()
    op, rules, late = with_traced_rules(j_of(first))
    if not late:
        return Differentiable(first, op, rules)
    with tracing_rules_at({error.where for error in late}):
        second = close()
    # The second trace may add only work that the rules close over.
    without = prune(rewrite(second.captured, {"name": [_drop_captured]}, share=False))
    outlines = map(_outline, (without, first.captured, second.captured))
    if not all(itertools.starmap(_is_subsequence, itertools.pairwise(outlines))):
        raise CompileError(
            "this custom rule needs the function to be traced twice, but it did other work the "
            "second time, as one that draws from an iterator does.",
            "Pass what the rule closes over as arguments, or keep that state in an ag.Parameter.",
            late[0].where,
        )
    # A rule that is late even now raises its error if a cotangent does arrive.
    op, rules, _ = with_traced_rules(j_of(second))
    return Differentiable(second, op, rules)


def by_every_input(closed: Closed) -> ops.J:
    """For a function that some outer transform may differentiate."""
    graph = closed.lifted[0]
    wrt, seeded = (
        tuple(selected(range(len(types)), map(is_differentiable, types)))
        for types in (graph.param_types, graph.output_types)
    )
    return ops.J(graph, wrt, seeded)


def _is_subsequence(short: Iterable[Hashable], long: Iterable[Hashable]) -> bool:
    rest = iter(long)
    return all(entry in rest for entry in short)


def _outline(graph: Graph) -> list[Hashable]:
    """Each operation and constant in order, but for what tracing a rule at its call may change."""
    found: list[Hashable] = []
    for node in graph.nodes:
        found += [_identity(x) for x in node.inputs if isinstance(x, Const) and x is not START]
        if not isinstance(node.op, ops.Custom | ops.Zeros) and node.op.name != "broadcast_in_dim":
            found += [node.op.name, *(x for inner in node.op.graphs for x in _outline(inner))]
    return found


def _drop_captured(builder: Builder, node: Node) -> Sequence[Atom] | None:
    is_captured = isinstance(node.op, ops.Prim) and node.op.params["name"] == CAPTURED
    return [zero(builder, node.outputs[0].type, None)] if is_captured else None


def _identity(constant: Const) -> Hashable:
    """An array that each trace makes afresh is known by its contents."""
    is_known = not isinstance(constant.value, jax.core.Tracer | jax.Ref)
    is_numeric = is_known and isinstance(constant.type.dtype, np.dtype)
    return np.asarray(constant.value, constant.type.dtype).tobytes() if is_numeric else constant
