"""Lowers state to plain values: a Parameter becomes an input and, if it is written, an output.

Each `Load` is forwarded from the latest `Assign`, so a write that nothing reads dies, a cotangent
flows from a read through that write, and recomputation never reloads or rewrites state.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from jax import Array, lax
from jax.experimental import io_callback

from anfgrad.ir import effects, ops
from anfgrad.ir.builder import Builder, map_graphs
from anfgrad.ir.errors import CompileError
from anfgrad.ir.evaluator import bind
from anfgrad.ir.graph import Atom, Graph, Node, Op, Var, fresh, types_of
from anfgrad.ir.importer import trace
from anfgrad.ir.jax_compat import DEBUG_CALLBACKS
from anfgrad.ir.source import where

T = TypeVar("T")


class Accesses(NamedTuple):
    touched: Sequence[ops.State]  # Every Parameter, in order of first use.
    written: Sequence[ops.State]


def accesses(graphs: Sequence[Graph]) -> Accesses:
    written: dict[ops.State, bool] = {}
    for graph in filter(_has_state, graphs):
        for op in (node.op for inner in graph.walk() for node in inner.nodes):
            if isinstance(op, ops.Load | ops.Assign):
                written[op.parameter] = written.get(op.parameter) or isinstance(op, ops.Assign)
    return Accesses(list(written), [parameter for parameter, flag in written.items() if flag])


def _has_state(holder: Graph | Op) -> bool:
    return not holder.features.isdisjoint((ops.Load, ops.Assign))


def lower_state(graph: Graph, state: Accesses) -> Graph:
    """`(*touched, *inputs) -> (*written, *outputs)`"""
    if not state.touched:
        return graph
    builder = Builder(share=False)
    params = fresh(parameter.type for parameter in state.touched)
    current: dict[ops.State, Atom] = dict(zip(state.touched, params, strict=True))
    for node in graph.nodes:
        op, inputs = node.op, builder.read(node.inputs)
        if isinstance(op, ops.Load):
            builder.replace(node.outputs, [current[op.parameter]])
        elif isinstance(op, ops.Assign):
            current[op.parameter], token = inputs
            builder.replace(node.outputs, [token])
        elif _has_state(op):
            _lower_nested(builder, node._replace(inputs=inputs), current)
        else:
            builder.copy(node)
    outputs = (*(current[parameter] for parameter in state.written), *builder.read(graph.outputs))
    return builder.finish((*params, *graph.params), outputs, graph.name)


def in_one_order(graph: Graph) -> Graph:
    """JAX orders prints among themselves, and I/O callbacks too, but not one against the other.

    So where a graph with no state left has both, its prints become I/O callbacks.
    """
    has_both = {effects.read_or_print(), effects.write()} <= graph.effects
    return _prints_as_callbacks(graph) if has_both else graph


def _prints_as_callbacks(graph: Graph) -> Graph:
    builder = Builder(share=False)
    for node in graph.nodes:
        op = node.op
        # JAX cannot batch an ordered I/O callback.
        if effects.read_or_print() not in op.effects or isinstance(op, ops.Batched):
            builder.copy(node)
        elif isinstance(op, ops.Print) or op.name in DEBUG_CALLBACKS:
            callback = trace(functools.partial(_as_callback, op), types_of(node.inputs))
            builder.substitute(node, callback, node.source)
        else:
            builder.copy(node, map_graphs(op, _prints_as_callbacks))
    return builder.finish_like(graph)


def _as_callback(op: Op, *operands: Array) -> list[None]:
    def write(*arrays: Array) -> None:
        if isinstance(op, ops.Print):
            op.write(*arrays)
        elif isinstance(op, ops.Prim):
            bind(op, arrays)

    io_callback(write, None, *lax.stop_gradient(operands[:-1]), ordered=True)
    return [None]


def _lower_nested(builder: Builder, node: Node, current: dict[ops.State, Atom]) -> None:
    op = node.op
    touched, written = accesses(op.graphs)
    if not isinstance(op, ops.Call | ops.Cond | ops.Scan | ops.While):
        raise CompileError(
            f"a function with a custom derivative uses {touched[0]!r}.",
            "Read its .value outside, pass that as an argument, and assign outside too.",
            where(node.source),
        )
    read_only = [parameter for parameter in touched if parameter not in set(written)]
    state = Accesses([*read_only, *written], written)
    graphs = [lower_state(graph, state) for graph in op.graphs]
    values = [current[parameter] for parameter in state.touched]
    index, operands = op.split_index(node.inputs)
    inputs = [*index, *values, *operands]
    if isinstance(op, ops.Scan | ops.While):
        # What is only read joins the loop's constants, and what is written joins its carry.
        a, b, c = len(read_only), len(values), len(values) + op.consts

        def regroup(items: Sequence[T]) -> list[T]:
            return [*items[:a], *items[b:c], *items[a:b], *items[c:]]

        inputs, graphs = regroup(inputs), [g.with_params(regroup(g.params)) for g in graphs]
        if isinstance(op, ops.While):
            graphs[0] = graphs[0].with_outputs(graphs[0].outputs[-1:])
        else:
            op = dataclasses.replace(op, carries=op.carries + len(written))
        op = dataclasses.replace(op, consts=op.consts + a)
    finals: tuple[Var, ...] = fresh(types_of(values[len(read_only) :]))
    builder.add(Node(op.with_graphs(graphs), tuple(inputs), (*finals, *node.outputs), node.source))
    current.update(zip(written, finals, strict=True))
