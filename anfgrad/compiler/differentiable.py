"""Closes a function that will be differentiated, with custom rules that can still be traced."""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from anfgrad.ad.custom import with_traced_rules
from anfgrad.ad.kgraph import KGraph
from anfgrad.compiler.closed import Closed
from anfgrad.ir import ops
from anfgrad.ir.errors import CompileError
from anfgrad.ir.graph import START, Const, Graph, selected
from anfgrad.ir.types import is_differentiable
from anfgrad.tracer.custom_rules import tracing_rules_at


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
    # The second trace also keeps what only the rules read, so the first is a subsequence of it.
    later = _outline(second.captured)
    if not all(entry in later for entry in _outline(first.captured)):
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


def _outline(graph: Graph) -> Iterator[Hashable]:
    """Each operation and constant in order, but for what tracing a rule at its call may change."""
    for node in graph.nodes:
        yield from (_identity(x) for x in node.inputs if isinstance(x, Const) and x is not START)
        if not isinstance(node.op, ops.Custom) and node.op.name != "broadcast_in_dim":
            yield node.op.name
            for inner in node.op.graphs:
                yield from _outline(inner)


def _identity(constant: Const) -> Hashable:
    """An array that each trace makes afresh is known by its contents."""
    is_known = not isinstance(constant.value, jax.core.Tracer | jax.Ref)
    is_numeric = is_known and isinstance(constant.type.dtype, np.dtype)
    return np.asarray(constant.value, constant.type.dtype).tobytes() if is_numeric else constant
