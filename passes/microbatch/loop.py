"""Builds the scan that runs a graph's sliced nodes, between those that come before and after."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
from jax import lax

from anfgrad.ir import ops
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Atom, Const, Graph, Node, Var, free_vars, fresh, types_of
from anfgrad.ir.importer import apply
from anfgrad.ir.jax_compat import add_cotangents
from anfgrad.ir.types import Type, strong, summing_dtype
from anfgrad.passes.extract import extract
from anfgrad.passes.microbatch.resize import Resizer, Window, Writer, put
from anfgrad.passes.microbatch.slicing import SUMMED, Slicing, State, Step
from anfgrad.passes.stacks.nodes import blank


def with_late_nodes_out_of_calls(slicing: Slicing) -> Graph:
    """A call that is late in part keeps the rest, and its late nodes follow it."""
    builder = Builder(share=False)
    for node, step in zip(slicing.graph.nodes, slicing.steps, strict=True):
        if not (step.inner and step.inner.has_late_nodes):
            builder.copy(node)
            continue
        callee, (before, inside, late) = step.inner.graph, _in_phases(step.inner)
        # An effect on whole values has to leave the call too, or each slice would repeat it.
        sliced, read_later = [n for n, _ in inside], set(free_vars(late, callee.outputs))
        if not any(n.op.effects for n in before):
            sliced, before = [*before, *sliced], []
        outputs = tuple(v for n in sliced for v in n.outputs if v in read_later)
        graph, arguments = extract(sliced, outputs, callee.name)
        call = Node(node.op.with_graphs([graph]), arguments, outputs, node.source)
        builder.substitute(node, dataclasses.replace(callee, nodes=(*before, call, *late)))
    return builder.finish_like(slicing.graph)


def _in_phases(slicing: Slicing) -> tuple[list[Node], list[tuple[Node, Step]], list[Node]]:
    """The nodes before the loop, within it and after it."""
    before, inside, after = [], [], []
    looped: set[Atom] = set()
    late: set[Atom] = set()
    for node, step in zip(slicing.graph.nodes, slicing.steps, strict=True):
        follows = not looped.isdisjoint(node.inputs)
        if step.is_late or not late.isdisjoint(node.inputs):
            after.append(node)
            late.update(node.outputs)
        elif follows or not step.is_whole:
            inside.append((node, step))
            looped.update(node.outputs)
        else:
            before.append(node)
    return before, inside, after


def looped(slicing: Slicing, window: Window, resizer: Callable[[Window], Resizer]) -> Graph:
    """The same values as the slicing's graph gives. A last, shorter slice follows the scan."""
    graph, (before, inside, after) = slicing.graph, _in_phases(slicing)
    nodes, read_later = [node for node, _ in inside], set(free_vars(after, graph.outputs))
    operands = free_vars(nodes)
    results = [v for node in nodes for v in node.outputs if v in read_later]
    source = next((node.source for node in nodes if node.source), None)
    builder = Builder(share=False)
    for node in before:
        builder.add(node)

    types = [_total_type(v.type, slicing.state[v]) for v in results]
    carried: Sequence[Atom] = [
        *(blank(builder, t, source) for t in types),
        Const.number(0, np.int32),
    ]
    trip = functools.partial(_trip, slicing, inside, operands, results)
    trips, rest = divmod(window.length, window.size)
    body = trip(resizer(window))
    scan = ops.Scan(body, trips, len(operands), len(carried))
    carried = builder.emit(scan, [*operands, *carried], body.output_types, source)
    if rest:
        carried = builder.inline(trip(resizer(window._replace(size=rest))), [*operands, *carried])
    for v, total in zip(results, carried, strict=False):
        if total.type.dtype != v.type.dtype:
            total = apply(builder, lax.convert_element_type, [total], source, v.type.dtype)
        builder.replace([v], [total])
    for node in after:
        builder.copy(node)
    return builder.finish(graph.params, builder.read(graph.outputs), graph.name)


def _total_type(type: Type, state: State) -> Type:
    return strong(type).update(dtype=summing_dtype(type)) if state is SUMMED else strong(type)


def _trip(
    slicing: Slicing,
    inside: Sequence[tuple[Node, Step]],
    operands: Sequence[Var],
    results: Sequence[Var],
    resizer: Resizer,
) -> Graph:
    """`(*operands, *totals, start) -> (*totals, next start)`"""
    writer, window = Writer(resizer, slicing), resizer.window
    builder, source = writer.builder, inside[0][0].source
    wholes = fresh(map(strong, types_of(operands)))
    for x, whole, state in zip(operands, wholes, slicing.of(operands), strict=True):
        writer.values[x] = writer.taken(whole, state, source) if isinstance(state, int) else whole
    old = {v: Var(_total_type(v.type, slicing.state[v])) for v in results}
    new: dict[Var, Atom] = {}
    for node, step in inside:
        writer.copy(node, step)
        sums = {i: v for i, v in enumerate(node.outputs) if v in old and step.outputs[i] is SUMMED}
        if sums and isinstance(node.op, ops.Call):
            # The call adds to the totals itself, so its gradients need no buffers of their own.
            call, totals = builder.nodes.pop(), [old[v] for v in sums.values()]
            op = call.op.with_graphs([_adding(call.op.graphs[0], [*sums], types_of(totals))])
            added = fresh(types_of(totals))
            builder.add(Node(op, (*call.inputs, *totals), (*call.outputs, *added), call.source))
            new.update(zip(sums.values(), added, strict=True))
    for v, state in zip(results, slicing.of(results), strict=True):
        if v not in new:
            new[v], operand = writer.values[v], [old[v], writer.values[v]]
            if state is SUMMED:
                new[v] = apply(builder, add_cotangents, operand, source)
            elif isinstance(state, int):
                new[v] = apply(builder, put, [*operand, writer.start], source, state, window)
    following = apply(builder, lax.add, [writer.start, Const.number(window.size, np.int32)], source)
    params = (*wholes, *old.values(), writer.start)
    return builder.finish(params, (*(new[v] for v in results), following), ops.MICROBATCH)


def _adding(graph: Graph, positions: Sequence[int], types: Sequence[Type]) -> Graph:
    """It also takes a total for each of those outputs, and gives the sums."""
    builder, totals, terms = Builder(share=False), fresh(types), graph.outputs
    waiting = {total: terms[i] for total, i in zip(totals, positions, strict=True)}
    sums: dict[Var, Atom] = {}
    for node in graph.nodes:
        builder.add(node)
        for total in (total for total, term in waiting.items() if term in node.outputs):
            sums[total] = apply(builder, add_cotangents, [total, waiting[total]], node.source)
    outputs = [sums.get(x) or apply(builder, add_cotangents, [x, waiting[x]], None) for x in totals]
    return builder.finish((*graph.params, *totals), (*terms, *outputs), graph.name)
