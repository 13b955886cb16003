"""The expansion of `J` nodes, innermost first."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from anfgrad.ad.custom import j_inputs
from anfgrad.ad.cut import cut, silenced
from anfgrad.ad.differentiator import Differentiator
from anfgrad.ad.kgraph import Flows, KGraph, filled, unmasked
from anfgrad.ir import ops
from anfgrad.ir.builder import Builder, map_graphs, memoised
from anfgrad.ir.evaluator import Stager
from anfgrad.ir.graph import Atom, Graph, Node, Op, types_of
from anfgrad.ir.importer import trace
from anfgrad.ir.types import TOKEN, Type


def is_innermost_j(op: Op) -> bool:
    return isinstance(op, ops.J) and ops.J not in op.graph.features


def j_seeds(op: ops.J) -> Flows:
    return unmasked(i in op.seeded for i in range(len(op.graph.outputs)))


def expand_innermost(graph: Graph, differentiator: Differentiator) -> Graph:
    """Replace each `J` that holds no other with its forward and backward graphs, inlined."""

    @functools.cache
    def k_of(graph: Graph, active: tuple[bool, ...], seeds: Flows) -> KGraph:
        return cut(differentiator.joint(graph, active, seeds, ops.Cell()), ())

    def transform(graph: Graph) -> Graph:
        if ops.J not in graph.features:
            return graph
        builder = Builder(share=False)
        started: dict[Hashable, Sequence[Atom]] = {}
        for node in graph.nodes:
            op, inputs = node.op, builder.read(node.inputs)
            if isinstance(op, ops.J) and is_innermost_j(op):
                k = k_of(op.graph, j_inputs(op), j_seeds(op))
                builder.replace(node.outputs, _expand(builder, node, op, k, inputs, started))
                continue
            op = map_graphs(op, transform_inner) or op
            if isinstance(op, ops.Batched) and ops.J not in op.features:
                batched = vmapped(op.graph, op.axes, op.length, types_of(inputs))
                builder.substitute(node, batched)
            else:
                builder.copy(node, None if op is node.op else op)
        return builder.finish_like(graph)

    transform_inner = memoised(transform)
    return transform(graph)


def _expand(
    builder: Builder,
    node: Node,
    op: ops.J,
    k: KGraph,
    operands: Sequence[Atom],
    started: dict[Hashable, Sequence[Atom]],
) -> list[Atom]:
    assert k.forward is not None
    count = len(op.graph.params)
    inputs, given = operands[:count], operands[count:]
    # A pullback takes its residuals from the forward pass that ran, where it can see that one.
    run = (id(k), *(atom for atom in inputs if atom.type is not TOKEN))
    if op.gives_outputs:
        started[run] = builder.inline(k.forward, inputs)
    elif run not in started:
        started[run] = builder.inline(silenced(k.forward), inputs)
    results = list(started[run][: len(op.graph.outputs)]) if op.gives_outputs else []
    if op.gives_gradients:
        values = (*inputs, *started[run])
        found = builder.inline(k.backward, [*(values[i] for i in k.residuals), *given])
        results += filled(builder, found, k.reached, j_inputs(op), types_of(inputs), node.source)
    return results


def vmapped(graph: Graph, axes: Sequence[int | None], length: int, types: Sequence[Type]) -> Graph:
    """`graph` over a new axis, which every output has first."""
    run: Callable[..., Any] = jax.vmap(
        lambda *args: Stager().run(graph, args), tuple(axes), axis_size=length
    )
    return trace(run, types, graph.name)
