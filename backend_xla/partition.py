"""Splits a step into parts, each of which is one launch of an XLA executable."""

import itertools
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass

from anfgrad.ir import effects, ops
from anfgrad.ir.analysis.cost import Costs
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import (
    START,
    Atom,
    Const,
    Graph,
    Node,
    Op,
    Var,
    fresh,
    is_scalar,
    last_reads,
    types_of,
)
from anfgrad.ir.source import Source
from anfgrad.ir.types import TOKEN, strong

# The host's launches may take this share of a step's time.
_DISPATCH_SHARE = 0.2
# They may take this share if sharing spares XLA `_HUGE` nodes, which is many seconds of compiling.
_DISPATCH_SHARE_IF_HUGE, _HUGE = 0.6, 3000


@dataclass(frozen=True)
class Part:
    """One launch. It passes no token: effects keep their order because launches do."""

    graph: Graph
    inputs: tuple[Atom, ...]
    outputs: tuple[Var, ...]
    source: Source
    donated: int = 0  # This many leading inputs give their buffers to outputs.


def split(graph: Graph, costs: Costs, *, may_split: bool, has_budget: bool) -> list[Part]:
    """Each large cell by itself, and what lies between them; or the whole step, if cheaper."""
    cells: set[Op] = set()
    if may_split and ops.Call in graph.features and effects.UNPORTABLE not in graph.features:
        cells = _worth_launching(graph, costs, has_budget)
    runs: list[list[Node]] = []
    nodes = _without_fences_between(graph, cells) if cells else graph.nodes
    for is_cell, same in itertools.groupby(nodes, lambda node: node.op in cells):
        run = list(same)
        runs += [[node] for node in run] if is_cell else [run]
    last_reader = last_reads(
        [[x for node in run for x in node.inputs] for run in runs], graph.outputs
    )
    parts = []
    for i, run in enumerate(runs):
        if run[0].op in cells:
            parts.append(_cell_part(run[0]))
        else:
            exported = [v for node in run for v in node.outputs if last_reader.get(v, i) > i]
            parts.append(_glue_part(run, exported, graph.name if len(runs) == 1 else "between"))
    return [part for part in parts if part.outputs or part.graph.effects]


def _worth_launching(graph: Graph, costs: Costs, has_budget: bool) -> set[Op]:
    target = costs.target
    # Where launches overlap the device's work, short ones are bundled afterwards.
    shortest = 0 if target.launches_overlap_work else target.launch_seconds / 2
    calls = [
        node
        for node in graph.nodes
        if isinstance(node.op, ops.Call) and costs.of_node(node)[0] >= shortest
    ]
    counts = Counter(node.op for node in calls)
    spared = sum((n - 1) * op.graphs[0].node_count for op, n in counts.items())
    share = _DISPATCH_SHARE_IF_HUGE if spared >= _HUGE else _DISPATCH_SHARE
    affordable = target.launches_overlap_work or (
        len(calls) * target.launch_seconds <= share * costs.of_graph(graph)[0]
    )
    # Within one executable, XLA may hold the buffers of several segments at once.
    pays = spared >= target.fewest_split_nodes or (has_budget and len(calls) > 2)
    return set(counts) if affordable and pays else set()


def _without_fences_between(graph: Graph, cells: Container[Op]) -> list[Node]:
    """XLA sees nothing across launches, and one that only held a fence would copy its operands."""
    builder, results = Builder(share=False), set(graph.outputs)
    starts_a_launch = True
    for node in graph.nodes:
        is_fence = isinstance(node.op, ops.Fence) and results.isdisjoint(node.outputs)
        if is_fence and starts_a_launch:
            builder.replace(node.outputs, builder.read(node.inputs))
        else:
            builder.copy(node)
            starts_a_launch = node.op in cells
    return builder.nodes


def _cell_part(node: Node) -> Part:
    inputs = tuple(atom for atom in node.inputs if atom.type is not TOKEN)
    params = iter(own := fresh(map(strong, types_of(inputs))))
    call = node._replace(
        inputs=tuple(START if x.type is TOKEN else next(params) for x in node.inputs)
    )
    outputs = tuple(output for output in node.outputs if output.type is not TOKEN)
    return Part(Graph(own, (call,), outputs, node.op.graphs[0].name), inputs, outputs, node.source)


def _glue_part(nodes: Sequence[Node], exported: Sequence[Var], name: str) -> Part:
    defined = {output for node in nodes for output in node.outputs}
    captured: dict[Atom, Atom] = {}
    for atom in (atom for node in nodes for atom in node.inputs if atom not in defined):
        if is_scalar(atom):
            # With no weak types, a Python number and an array in its place give one executable.
            captured[atom] = Const.of(atom.scalar, strong(atom.type))
        elif atom not in captured:
            captured[atom] = START if atom.type is TOKEN else Var(strong(atom.type))
    builder = Builder(share=False)
    builder.replace(captured, captured.values())
    for node in nodes:
        builder.copy(node)
    params = {atom: param for atom, param in captured.items() if isinstance(param, Var)}
    outputs = tuple(output for output in exported if output.type is not TOKEN)
    source = next((node.source for node in nodes if node.source), None)
    return Part(builder.finish(params.values(), outputs, name), tuple(params), outputs, source)
