"""Finds whether a node depends on a length that varies. One that does not is left alone."""

from collections.abc import Iterable, Mapping
from typing import Any

from jax.extend.core import Jaxpr

from anfgrad.ad.kgraph import KGraph
from anfgrad.ir import jax_compat, ops
from anfgrad.ir.graph import Graph, Node, Op, types_of
from anfgrad.ir.lengths import is_symbolic


class Symbols:
    def __init__(self) -> None:
        self._known: dict[Op, bool] = {}

    def in_node(self, node: Node) -> bool:
        return in_types(types_of(node.inputs + node.outputs)) or self.in_op(node.op)

    def in_op(self, op: Op) -> bool:
        if op not in self._known:
            graphs: list[Graph | None] = list(op.graphs)
            if isinstance(op, ops.Custom) and isinstance(op.rule, KGraph):
                graphs += [op.rule.forward, op.rule.backward]
            nodes = (node for graph in filter(None, graphs) for node in graph.nodes)
            self._known[op] = (
                in_params(op.params)
                if isinstance(op, ops.Prim)
                else is_symbolic(getattr(op, "length", None)) or any(map(self.in_node, nodes))
            )
        return self._known[op]


def in_types(types: Iterable[Any]) -> bool:
    return any(holds_symbols(getattr(type, "shape", ())) for type in types)


def in_params(params: Mapping[str, Any]) -> bool:
    return holds_symbols(list(params.values())) or any(
        map(_in_program, jax_compat.programs_in(params))
    )


def _in_program(program: Jaxpr) -> bool:
    return any(in_types(y.aval for y in x.outvars) or in_params(x.params) for x in program.eqns)


def holds_symbols(value: object) -> bool:
    return any(map(holds_symbols, value)) if isinstance(value, tuple | list) else is_symbolic(value)
