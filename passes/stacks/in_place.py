"""Has each call read and write its own rows of a stack, so that no stack is copied or rebuilt."""

import dataclasses
import functools
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from anfgrad.ir import ops
from anfgrad.ir.analysis.successors import successors
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Atom, Const, Graph, Node, Op, Var, fresh, types_of
from anfgrad.ir.importer import trace
from anfgrad.ir.types import Type, is_distributed, strong
from anfgrad.passes.stacks.nodes import blank, is_stack, is_unstack, row_at, unstack, with_row_at


class _Row(NamedTuple):
    whole: Atom
    number: int


# For each of a call's operands or results that is a row, the positions of its stack and its number
# among the further operands.
_Places = tuple[tuple[int, int] | None, ...]


def with_rows_in_place(graph: Graph, donated: Container[Atom]) -> Graph:
    """A stack is written over the `donated` parameter that it replaces, or else over zeros."""
    if graph.features.isdisjoint(("stack", "unstack")) or ops.Call not in graph.features:
        return graph
    graph = _with_totals_from_calls(graph)
    read, written = _rows_read(graph), _rows_written(graph)
    buffer_of = _buffers(graph, read, written, donated)
    builder, on_rows = Builder(share=False), functools.cache(_on_rows)
    latest: dict[Atom, Atom] = {}  # Each buffer, with the rows that have been written so far.

    def now(buffer: Atom, node: Node) -> Atom:
        if buffer not in latest and buffer in buffer_of:
            latest[buffer] = blank(builder, buffer.type, node.source)
        return latest.get(buffer) or builder.read([buffer])[0]

    def in_buffer(row: _Row | None) -> _Row | None:
        return row and row._replace(whole=buffer_of.get(row.whole, row.whole))

    for node in graph.nodes:
        if isinstance(node.op, ops.Fence) and not read.keys().isdisjoint(node.inputs):
            _copy_fence_less_rows(builder, node, read)
        elif node.outputs and node.outputs[0] in buffer_of:
            builder.replace(node.outputs, [latest[buffer_of[node.outputs[0]]]])
        elif ops.is_over_microbatches(node.op) and not read.keys().isdisjoint(node.inputs):
            rows = [in_buffer(read.get(x)) for x in node.inputs]
            stacks = {row.whole: now(row.whole, node) for row in rows if row}
            plain = builder.read(x for x, row in zip(node.inputs, rows, strict=True) if not row)
            loop = _loop_on_rows(node.op, rows, list(stacks))
            builder.add(node._replace(op=loop, inputs=(*stacks.values(), *plain)))
        elif isinstance(node.op, ops.Call):
            sources = [in_buffer(read.get(x)) for x in node.inputs]
            targets = [in_buffer(written.get(v)) for v in node.outputs]
            if not any(sources) and not any(targets):
                builder.copy(node)
                continue
            keys = list(dict.fromkeys(key for row in (*sources, *targets) if row for key in row))
            places = [
                tuple(row and (keys.index(row.whole), keys.index(row.number)) for row in rows)
                for rows in (sources, targets)
            ]
            further = [
                Const.number(x, np.int32) if isinstance(x, int) else now(x, node) for x in keys
            ]
            op = on_rows(node.op, *places, tuple(map(strong, types_of(further))))
            plain = builder.read(x for x, row in zip(node.inputs, sources, strict=True) if not row)
            outputs = tuple(
                Var(row.whole.type) if row else v
                for v, row in zip(node.outputs, targets, strict=True)
            )
            builder.add(Node(op, (*further, *plain), outputs, node.source))
            latest.update((row.whole, v) for row, v in zip(targets, outputs, strict=True) if row)
        else:
            builder.copy(node)
    return builder.finish_like(graph)


def _copy_fence_less_rows(builder: Builder, fence: Node, rows: Container[Atom]) -> None:
    pairs = list(zip(fence.inputs, fence.outputs, strict=True))
    builder.replace(
        [y for x, y in pairs if x in rows], builder.read(x for x, _ in pairs if x in rows)
    )
    others = {y: x for x, y in pairs if x not in rows}
    builder.copy(fence._replace(inputs=tuple(others.values()), outputs=tuple(others)))


def _with_totals_from_calls(graph: Graph) -> Graph:
    """A gradient that is summed over microbatches gets a call that can write it to its stack."""
    stacked = {x for node in filter(is_stack, graph.nodes) for x in node.inputs}
    builder = Builder(share=False)
    for node in graph.nodes:
        builder.copy(node)
        for v in (v for v in node.outputs if v in stacked and ops.is_over_microbatches(node.op)):
            call = ops.Call(trace(lambda x: [jnp.copy(x)], [v.type], "row"), ops.Cell())
            builder.replace([v], builder.emit(call, [v], [v.type], node.source))
    return builder.finish_like(graph)


def _loop_on_rows(op: Op, rows: Sequence[_Row | None], stacks: Sequence[Atom]) -> ops.Scan:
    """It takes the stacks in place of those constants, so that its calls read their own rows."""
    assert isinstance(op, ops.Scan)
    body, builder, wholes = op.graph, Builder(share=False), fresh(types_of(stacks))
    taken = {x: unstack(builder, whole, None) for x, whole in zip(stacks, wholes, strict=True)}
    pairs = list(zip(body.params, rows, strict=True))
    builder.replace(
        [x for x, row in pairs if row], [taken[r.whole][r.number] for _, r in pairs if r]
    )
    for node in body.nodes:
        builder.copy(node)
    others = [x for x, row in pairs if not row]
    body = builder.finish((*wholes, *others), builder.read(body.outputs), body.name)
    consts = len(body.params) - op.carries
    return dataclasses.replace(op, graph=with_rows_in_place(body, ()), consts=consts)


def _rows_read(graph: Graph) -> dict[Atom, _Row]:
    found: dict[Atom, _Row] = {}
    for node in graph.nodes:
        if is_unstack(node) and not is_distributed(node.inputs[0].type):
            found.update((v, _Row(node.inputs[0], i)) for i, v in enumerate(node.outputs))
        elif isinstance(node.op, ops.Fence):
            pairs = zip(node.inputs, node.outputs, strict=True)
            found.update((y, found[x]) for x, y in pairs if x in found)
    return found


def _rows_written(graph: Graph) -> dict[Atom, _Row]:
    """Of the stacks whose rows each come from a call of their own, and go nowhere else."""
    maker = {v: id(n) for n in graph.nodes if isinstance(n.op, ops.Call) for v in n.outputs}
    found: dict[Atom, _Row] = {}
    for node in filter(is_stack, graph.nodes):
        makers = {maker[x] for x in node.inputs if x in maker and graph.reads[x] == 1}
        if len(makers) == len(node.inputs) and not is_distributed(node.outputs[0].type):
            found.update((x, _Row(node.outputs[0], i)) for i, x in enumerate(node.inputs))
    return found


def _buffers(
    graph: Graph, read: Mapping[Atom, _Row], written: Mapping[Atom, _Row], donated: Container[Atom]
) -> dict[Atom, Atom]:
    """For each stack that is written, the parameter that it overwrites, or else itself."""
    last_read = {read[x]: i for i, n in enumerate(graph.nodes) for x in n.inputs if x in read}
    is_free = (x for x in graph.params if x in donated and x not in graph.outputs)
    replaced = {y: x for x, y in successors(is_free, graph.outputs).items()}
    buffer_of = {row.whole: replaced.get(row.whole, row.whole) for row in written.values()}
    for i, node in enumerate(graph.nodes):
        for whole, number in (written[v] for v in node.outputs if v in written):
            if last_read.get(_Row(buffer_of[whole], number), -1) > i:  # It is still to be read.
                buffer_of[whole] = whole
    return buffer_of


def _on_rows(op: ops.Call, read: _Places, written: _Places, types: Sequence[Type]) -> ops.Call:
    graph, builder, further = op.graph, Builder(share=False), fresh(types)
    source = next((node.source for node in graph.nodes if node.source), None)
    given = [(x, at) for x, at in zip(graph.params, read, strict=True) if at]
    rows: Sequence[Atom] = [row_at(builder, further[a], further[b], source) for _, (a, b) in given]
    if any(written) and rows:  # Fused into a later reader, a read would make XLA copy the stack.
        rows = builder.emit(ops.Fence(), rows, types_of(rows), source)
    builder.replace([x for x, _ in given], rows)
    for node in graph.nodes:
        builder.copy(node)
    outputs = [
        with_row_at(builder, further[at[0]], y, further[at[1]], source) if at else y
        for y, at in zip(builder.read(graph.outputs), written, strict=True)
    ]
    params = (*further, *(x for x, at in zip(graph.params, read, strict=True) if not at))
    return op.with_graphs([builder.finish(params, outputs, graph.name)])
