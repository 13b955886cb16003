"""Readies a scan to run as repeated launches, with the host taking its trips.

The loop then has only constants and carries, and owns each carry's buffer, to update it in place.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from anfgrad.ir import ops
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Atom, Const, Graph, Node, Var, fresh, last_reads, selected, types_of
from anfgrad.ir.importer import apply
from anfgrad.ir.types import TOKEN, size
from anfgrad.passes.extract import as_call
from anfgrad.passes.stacks.nodes import blank, row_at, with_row_at


def with_host_loops(
    graph: Graph, is_launched: Callable[[Node], bool], donated: Container[Atom]
) -> Graph:
    """`donated` has the parameters whose buffers the graph may overwrite."""
    if not any(map(is_launched, graph.nodes)):
        return graph
    builder = Builder(share=False)
    for node in graph.nodes:
        if is_launched(node):
            _emit_with_only_carries(builder, node)
        else:
            builder.copy(node)
    graph = builder.finish_like(graph)

    builder = Builder(share=False)
    last_read = last_reads([node.inputs for node in graph.nodes], graph.outputs)
    # Between launches a fence is dropped, and its operands and results are then the same buffers.
    fenced = [
        x for n in graph.nodes if isinstance(n.op, ops.Fence) for x in (*n.inputs, *n.outputs)
    ]
    for i, node in enumerate(graph.nodes):
        if is_launched(node):
            counts = Counter([*node.inputs, *fenced])
            dying = {x for x in node.inputs if counts[x] == 1 and last_read[x] == i}
            node = _owning_its_carries(builder, node, dying, donated)
        builder.add(node)
    return builder.finish_like(graph)


def _emit_with_only_carries(builder: Builder, node: Node) -> None:
    """The loop counts its trips, to read `xs` and write `ys`. An unchanged carry is a constant."""
    op, source = node.op, node.source
    assert isinstance(op, ops.Scan)
    consts, init, xs = op.split_inputs(builder.read(node.inputs))
    fixed, carried, _ = op.split_inputs(op.graph.params)
    finals, stacks = op.split_outputs(node.outputs)
    stays = [x is y for x, y in zip(carried, op.graph.outputs, strict=False)]
    changes = [not flag for flag in stays]
    first = Const.number(op.length - 1 if op.reverse else 0, np.int32)
    empty = [blank(builder, y.type, source) for y in stacks]
    whole, rows, (index,) = (fresh(types_of(atoms)) for atoms in (xs, empty, [first]))

    body = Builder(share=False)
    picked = [row_at(body, x, index, source) for x in whole]
    stepped, ys = op.split_outputs(body.inline(op.graph, [*fixed, *carried, *picked]))
    written = [with_row_at(body, x, y, index, source) for x, y in zip(rows, ys, strict=True)]
    following = apply(
        body, lax.add, [index, Const.number(-1 if op.reverse else 1, np.int32)], source
    )

    params = [*fixed, *selected(carried, stays), *whole, *selected(carried, changes), *rows, index]
    inputs = [*consts, *selected(init, stays), *xs, *selected(init, changes), *empty, first]
    outputs = [*selected(stepped, changes), *written, following]
    graph = body.finish(params, outputs, op.graph.name)
    loop = ops.Scan(graph, op.length, len(params) - len(outputs), len(outputs))
    results = (*selected(finals, changes), *stacks, Var(first.type))
    builder.add(Node(loop, tuple(inputs), results, source))
    builder.replace(selected(finals, stays), selected(init, stays))


def _owning_its_carries(
    builder: Builder, loop: Node, dying: Container[Atom], donated: Container[Atom]
) -> Node:
    """What has to be filled or copied is, by one cell for each call of the body that reads it."""
    op, inputs = loop.op, list(loop.inputs)
    assert isinstance(op, ops.Scan)
    reader = {
        x: n for n in reversed(op.graph.nodes) if isinstance(n.op, ops.Call) for x in n.inputs
    }
    groups: dict[int, dict[int, Sequence[Node]]] = defaultdict(dict)
    for i in range(op.consts, len(inputs)):
        x, own = inputs[i], Builder(share=False)
        made = builder.producer.get(x)
        if made and made.op.name == "broadcast_in_dim" and size(made.inputs[0].type) == 1:
            (inputs[i],) = own.emit(made.op, made.inputs, [x.type], made.source)
        elif x.type is TOKEN or (x in dying and (made or x in donated)):
            continue
        else:
            inputs[i] = apply(own, jnp.copy, [x], loop.source)
        call = reader.get(op.graph.params[i])
        groups[id(call)][call.inputs.index(op.graph.params[i]) if call else i] = own.nodes
    for group in groups.values():
        makers = [group[position] for position in sorted(group)]
        nodes, outputs = [n for each in makers for n in each], [m[-1].outputs[0] for m in makers]
        builder.add(as_call(nodes, outputs, "initial", ops.Cell()))
    return loop._replace(inputs=tuple(inputs))
