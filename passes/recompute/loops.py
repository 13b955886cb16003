"""Trades time for memory inside branches and loops, by rewriting them with recompute marks."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from anfgrad.ad.while_loop import CHECKPOINTS, FEWEST_CHECKPOINTS
from anfgrad.ir import ops
from anfgrad.ir.builder import Builder, map_graphs, memoised
from anfgrad.ir.carrier import carry, types_of_values
from anfgrad.ir.evaluator import Stager
from anfgrad.ir.graph import Graph, Node, Var, types_of
from anfgrad.ir.importer import trace
from anfgrad.passes.extract import Liveness, as_call
from anfgrad.passes.recompute.segments import boundaries

_MOST_LEVELS = 5


class LoopPolicy(NamedTuple):
    """What to recompute within a segment's loops and branches."""

    levels: int = 1  # A scan keeps about `levels * length ** (1 / levels)` carries.
    bodies: ops.Mark | None = None  # The mark for each segment of a branch or a loop's body.
    whole: bool = False  # Whether a trip keeps only its carry, and nothing between its segments.


def loop_policies(graph: Graph, price: float) -> list[LoopPolicy]:
    """Those worth trying. `price` is a middling price for a kept byte."""
    if graph.features.isdisjoint((ops.Scan, ops.While, ops.Cond)):
        return [LoopPolicy()]
    lengths = [n.op.length for g in graph.walk() for n in g.nodes if isinstance(n.op, ops.Scan)]
    longest = max([*lengths, 256 if ops.While in graph.features else 1, 1])
    levels = range(1, max(1, min(_MOST_LEVELS, int(math.log2(longest) / 1.5))) + 1)
    marks: list[tuple[ops.Mark | None, bool]] = [(None, False), (ops.Cell(price), False)]
    marks += [(ops.Recompute(), False), (None, True), (ops.Recompute(), True)]
    return [LoopPolicy(n, *mark) for n in levels for mark in (marks if n <= 2 else marks[3:])]


def with_loop_policy(graph: Graph, policy: LoopPolicy) -> Graph:
    @memoised
    def transform(graph: Graph) -> Graph:
        builder = Builder(share=False)
        for node in graph.nodes:
            op = node.op
            if isinstance(op, ops.Scan | ops.Cond):
                op = op.with_graphs([_marked(transform(inner), policy) for inner in op.graphs])
            elif isinstance(op, ops.While):
                count = max(FEWEST_CHECKPOINTS, CHECKPOINTS >> (policy.levels - 1))
                body = _marked(transform(op.body), policy)
                op = dataclasses.replace(
                    op, body=body, checkpoints=count if policy.levels > 1 else None
                )
            elif isinstance(op, ops.Call) and not isinstance(op.mark, ops.Keep):
                op = map_graphs(op, transform) or op
            if isinstance(op, ops.Scan) and policy.levels > 1 and op.length >= 4:
                builder.substitute(node, _split(op, node, policy.levels), node.source)
            else:
                builder.copy(node, op)
        return builder.finish_like(graph)

    return graph if policy == LoopPolicy() else transform(graph)


def _marked(graph: Graph, policy: LoopPolicy) -> Graph:
    if policy.bodies is not None:
        graph = _in_segments(graph, boundaries(graph, around_largest=policy.whole), policy.bodies)
    if policy.whole and graph.nodes:
        graph = _in_segments(graph, [0, len(graph.nodes)], ops.Recompute())
    return graph


def _in_segments(graph: Graph, cuts: Sequence[int], mark: ops.Mark) -> Graph:
    liveness, nodes = Liveness(graph), []
    for start, stop in itertools.pairwise(cuts):
        run = graph.nodes[start:stop]
        nodes.append(with_mark(run, liveness.exported(start, stop), mark))
    return dataclasses.replace(graph, nodes=tuple(nodes))


def with_mark(nodes: Sequence[Node], outputs: Sequence[Var], mark: ops.Mark) -> Node:
    """`nodes` as one marked call. A user's own mark stays as it is."""
    op = nodes[0].op
    if len(nodes) > 1 or not isinstance(op, ops.Call):
        return as_call(nodes, outputs, "segment", mark)
    is_users = isinstance(op.mark, ops.Recompute | ops.Keep)
    return nodes[0] if is_users else nodes[0]._replace(op=ops.Call(op.graph, mark))


def _split(op: ops.Scan, node: Node, levels: int) -> Graph:
    return trace(lambda *args: _in_levels(op, list(args), levels), types_of(node.inputs))


def _in_levels(op: ops.Scan, args: list[Array], levels: int) -> list[Array]:
    """An outer scan over recomputed blocks of trips, and then the trips that are left over."""
    consts, init, xs = op.split_inputs(args)
    if levels == 1 or op.length < 4:
        return Stager().scan(op, consts, init, xs)
    size = block_size(op.length, levels)
    blocks, rest = divmod(op.length, size)

    def block(
        carried: list[Array], rows: list[Array], length: int = size
    ) -> tuple[list[Array], list[Array]]:
        inner, values = dataclasses.replace(op, length=length), [*consts, *carried, *rows]
        graph = trace(
            lambda *args: _in_levels(inner, list(args), levels - 1),
            types_of_values(values),
            "trips",
        )
        return op.split_outputs(carry(ops.Call(graph, ops.Recompute()), values, graph.output_types))

    main = slice(rest, None) if op.reverse else slice(0, blocks * size)
    in_blocks = [x[main].reshape(blocks, size, *x.shape[1:]) for x in xs]
    last, ys = lax.scan(block, init, in_blocks, blocks, op.reverse)
    ys = [y.reshape(blocks * size, *y.shape[2:]) for y in ys]
    if rest:
        last, more = block(last, [x[:rest] if op.reverse else x[-rest:] for x in xs], rest)
        ys = [
            jnp.concatenate([b, a] if op.reverse else [a, b]) for a, b in zip(ys, more, strict=True)
        ]
    return [*last, *ys]


def block_size(length: int, levels: int) -> int:
    """A divisor if one is near, since left-over trips cost a copy of `xs` and more code."""
    ideal = length ** (1 - 1 / levels)
    near = [n for n in range(max(2, int(ideal / 1.5)), int(ideal * 1.5) + 1) if length % n == 0]
    return min(near, key=lambda n: abs(n - ideal), default=max(2, round(ideal)))
