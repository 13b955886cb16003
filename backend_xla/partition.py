"""Splits a step into parts: each is one launch of an XLA executable, or a loop of launches."""

import itertools
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anfgrad.ir import effects, ops
from anfgrad.ir.analysis.cost import Costs, total_bytes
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
    """One launch, or a loop of them. It passes no token: effects keep the order of launches."""

    graph: Graph
    inputs: tuple[Atom, ...]
    outputs: tuple[Var, ...]
    source: Source
    donated: int = 0  # This many leading inputs give their buffers to outputs.
    body: "Body | None" = None


class Body(NamedTuple):
    """One trip of a loop: `(*carry, *constants) -> carry`."""

    step: Graph
    parts: Sequence[Part]
    trips: int


def split(
    graph: Graph, costs: Costs, has_budget: bool, body_of: Callable[[Node], Body | None]
) -> list[Part]:
    """Each large cell or loop by itself, and what lies between; or the whole step, if cheaper."""
    if ops.Call not in graph.features or effects.UNPORTABLE in graph.features:
        return whole(graph)
    bodies = {node.op: body for node in graph.nodes if (body := body_of(node))}
    return _parts(graph, _worth_launching(graph, costs, has_budget), bodies)


def whole(graph: Graph) -> list[Part]:
    return _parts(graph, set(), {})


def is_worth_repeating(node: Node, costs: Costs, has_budget: bool) -> bool:
    """Whether the node is a scan whose body would be split, if it were a step."""
    op = node.op
    if not isinstance(op, ops.Scan) or ops.Call not in op.features or not op.length:
        return False
    inner = (is_worth_repeating(each, costs, has_budget) for each in op.graph.nodes)
    return bool(_worth_launching(op.graph, costs, has_budget)) or any(inner)


def _parts(graph: Graph, cells: set[Op], bodies: Mapping[Op, Body]) -> list[Part]:
    runs: list[list[Node]] = []
    alone = cells.union(bodies)
    nodes = _without_fences_between(graph, alone) if alone else graph.nodes
    for is_alone, same in itertools.groupby(nodes, lambda node: node.op in alone):
        run = list(same)
        runs += [[node] for node in run] if is_alone else [run]
    last_reader = last_reads(
        [[x for node in run for x in node.inputs] for run in runs], graph.outputs
    )
    parts = []
    for i, run in enumerate(runs):
        if run[0].op in cells:
            parts.append(_cell_part(run[0]))
        elif run[0].op in bodies:
            parts.append(_loop_part(run[0], bodies[run[0].op]))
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
        if isinstance(node.op, ops.Call)
        and max(costs.of_node(node)[0], total_bytes(node.outputs) / target.bandwidth) >= shortest
    ]
    counts = Counter(node.op for node in calls)
    spared = sum((n - 1) * op.graphs[0].node_count for op, n in counts.items())
    share = _DISPATCH_SHARE_IF_HUGE if spared >= _HUGE else _DISPATCH_SHARE
    affordable = target.launches_overlap_work or (
        len(calls) * target.launch_seconds <= share * costs.of_graph(graph)[0]
    )
    # Within one executable, XLA may hold the buffers of several segments at once.
    pays = spared >= target.fewest_split_nodes or (has_budget and len(calls) > 2)
    # On a CPU, convolutions also run many times slower within one of XLA's loops.
    pays |= graph.name == ops.MICROBATCH
    return set(counts) if affordable and pays else set()


def _without_fences_between(graph: Graph, cells: Container[Op]) -> list[Node]:
    """XLA sees nothing across launches, and a fence that ended one would copy its operands."""
    builder, results = Builder(share=False), set(graph.outputs)
    starts_a_launch = True
    for i, node in enumerate(graph.nodes):
        if isinstance(node.op, ops.Fence) and results.isdisjoint(node.outputs):
            rest = itertools.takewhile(lambda later: later.op not in cells, graph.nodes[i + 1 :])
            passed = set(node.outputs)
            if starts_a_launch or all(passed.isdisjoint(later.inputs) for later in rest):
                builder.replace(node.outputs, builder.read(node.inputs))
                continue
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


def _loop_part(node: Node, body: Body) -> Part:
    """Its carries come first, and are donated."""
    part = _cell_part(node)
    count = len(part.outputs)
    params = (*part.graph.params[-count:], *part.graph.params[:-count])
    inputs = (*part.inputs[-count:], *part.inputs[:-count])
    graph = Graph(params, part.graph.nodes, part.outputs, part.graph.name)
    return Part(graph, inputs, part.outputs, node.source, count, body)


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
