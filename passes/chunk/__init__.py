"""Runs the producers and readers of very large values in slices, along an independent axis.

It runs after differentiation, on plain primitives, so one mechanism serves the forward pass, the
backward pass and inference. Where a loss and its gradient meet, they share one loop.

The idea is that of memory-efficient attention (Rabe and Staats, 2021), found from the dataflow as
AutoChunk does (Zhao et al., 2024). It is greedy, takes the largest value first, and slices one axis
of it. A value that is a graph's result, or that a call reads, stays whole unless it is rebuilt.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

from anfgrad.ir import ops
from anfgrad.ir.analysis.axis_flow import AxisFlow
from anfgrad.ir.analysis.cost import total_bytes
from anfgrad.ir.analysis.fusion import materialised
from anfgrad.ir.attention import Attention, tiling
from anfgrad.ir.builder import Builder, map_graphs
from anfgrad.ir.graph import Atom, Graph, Node, Var
from anfgrad.ir.source import Source
from anfgrad.ir.target import Target
from anfgrad.ir.types import Type, nbytes
from anfgrad.passes.chunk.loop import Step, sliced
from anfgrad.passes.chunk.region import Region, RegionFinder
from anfgrad.passes.chunk.slicing import slice_size
from anfgrad.passes.extract import extract
from anfgrad.passes.order import in_dependency_order
from anfgrad.passes.rebuild import cheap_makers, rebuild_where_read
from anfgrad.passes.simplify.table import setting

# Slices thinner than this starve a matmul, unless there is no other axis.
_THINNEST = 16
# A value of only a few slices gets no loop if it is under this share of what stays whole anyway.
_WORTH_A_LOOP = 1 / 8


class Chunked(NamedTuple):
    """One large value that now exists only as slices."""

    type: Type
    axis: int
    slices: int
    source: Source


def chunk(graph: Graph, limit: float, target: Target) -> tuple[Graph, tuple[Chunked, ...]]:
    """Slice each intermediate of more than `limit` bytes that can be, at any depth.

    A call's own `chunk_bytes` is the limit within it. An axis that is split over devices stays
    whole. An attention is in tiles already, which the limit makes smaller.
    """
    chunked: list[Chunked] = []

    @functools.cache
    def transform(graph: Graph, limit: float) -> Graph:
        tried: set[Atom] = set()
        graph = rebuild_where_read(graph, limit, within=False)
        least = max(
            limit, min(4 * limit, _WORTH_A_LOOP * total_bytes({*graph.params, *graph.outputs}))
        )
        while seed := _largest(graph, least, tried):
            tried.add(seed)
            if found := _chunk_around(graph, seed, limit, target):
                graph, record, results = found
                chunked.append(record)
                tried.update(results)
        builder = Builder(share=False)
        for node in graph.nodes:
            op, within = node.op, limit
            if isinstance(op, ops.Call) and op.chunk_bytes is not None:
                within = op.chunk_bytes
                op = dataclasses.replace(op, chunk_bytes=None)
            elif isinstance(op, Attention):
                op = tiling.within(op, limit, target)
            op = map_graphs(op, functools.partial(transform, limit=within)) or op
            if isinstance(op, ops.Call) and op.mark is None:
                builder.substitute(node, op.graph)
            else:
                builder.copy(node, None if op is node.op else op)
        return builder.finish_like(graph)

    if math.isfinite(limit) or ops.Call in graph.features:
        graph = transform(graph, limit)
    return graph, tuple(chunked)


def _largest(graph: Graph, limit: float, tried: set[Atom]) -> Var | None:
    large = [
        v for node in graph.nodes for v in node.outputs if nbytes(v.type) > limit and v not in tried
    ]
    if not large:
        return None
    stored = materialised(graph.nodes, graph.outputs).difference(graph.outputs)
    return max((v for v in large if v in stored), key=lambda v: nbytes(v.type), default=None)


def _chunk_around(
    graph: Graph, seed: Var, limit: float, target: Target
) -> tuple[Graph, Chunked, list[Var]] | None:
    """The graph with `seed` in slices, if that saves memory; and the results of the new loops."""
    finder, unsliced = RegionFinder(graph, limit), target.sharded_lengths
    block_bytes = math.inf if target.adds_products_in_place or target.devices > 1 else 2 * limit
    stored = materialised(graph.nodes, graph.outputs)
    slices = math.ceil(nbytes(seed.type) / limit)
    choices = []
    for axis, length in enumerate(seed.type.shape):
        if length > 1 and length not in unsliced and (region := finder.around(seed, axis)):
            if unsliced and _looks_up_rows(finder, region):
                continue
            size = slice_size(region.length, slices)
            loops = _loops(finder, region)
            saved = total_bytes(region.inner & stored) * (1 - size / region.length)
            whole = sum(
                total_bytes(v for v in outputs if nbytes(v.type) > limit) for _, outputs in loops
            )
            if saved > whole:
                cost = _cost(finder, region, loops, size, axis == len(seed.type.shape) - 1)
                choices.append(
                    ((whole + _whole_masks(finder, region), cost), axis, size, region, loops)
                )
    if not choices:
        return None
    _, axis, size, region, loops = min(choices, key=lambda choice: choice[:2])
    nodes = graph.nodes
    placed: dict[int, Node] = {i: node for i, node in enumerate(nodes) if i not in region.flow_of}
    for positions, outputs in loops:
        flows = ((nodes[i], region.flow_of[i]) for i in positions)
        steps = [(_without_transposes(node, flow, finder), flow) for node, flow in flows]
        placed[max(finder.producer[v] for v in outputs)] = sliced(
            _with_own_masks(steps, finder),
            outputs,
            region.length,
            size,
            region.compared,
            block_bytes,
        )
    ordered = in_dependency_order([placed[i] for i in sorted(placed)])
    source = nodes[finder.producer[seed]].source
    record = Chunked(seed.type, axis, math.ceil(region.length / size), source)
    return dataclasses.replace(graph, nodes=ordered), record, [v for _, vs in loops for v in vs]


def _looks_up_rows(finder: RegionFinder, region: Region) -> bool:
    """On a mesh, XLA can abort on a slice of the indices into an operand that is split."""
    flows = region.flow_of.items()
    return any(finder.graph.nodes[i].op.name == "gather" and f.inputs[0] is None for i, f in flows)


def _whole_masks(finder: RegionFinder, region: Region) -> int:
    """The bytes of large operands that are cheap to make, but not in slices along this axis."""
    nodes = finder.graph.nodes
    read = {
        x
        for i, flow in region.flow_of.items()
        for x, axis in zip(nodes[i].inputs, flow.inputs, strict=True)
        if axis is not None and x not in region.inner and nbytes(x.type) > finder.limit
    }
    return total_bytes(x for x in read if cheap_makers(x, nodes, finder.producer))


def _with_own_masks(steps: list[tuple[Node, AxisFlow]], finder: RegionFinder) -> list[Step]:
    """Each trip makes any cheap operand that lacks the axis, so that an inner loop can slice it."""
    builder = Builder(share=False)
    own: dict[Atom, Atom] = {}
    result: list[Step] = []
    for node, flow in steps:
        inputs = list(node.inputs)
        for j, (x, axis) in enumerate(zip(node.inputs, flow.inputs, strict=True)):
            if axis is None and x not in own and nbytes(x.type) > finder.limit:
                makers = cheap_makers(x, finder.graph.nodes, finder.producer)
                own[x] = builder.inline(*extract(makers, [x], "mask"))[0] if makers else x
            inputs[j] = own.get(x, x) if axis is None else x
        result.append((node._replace(inputs=tuple(inputs)), flow))
    return [*((node, None) for node in builder.nodes), *result]


def _without_transposes(node: Node, flow: AxisFlow, finder: RegionFinder) -> Node:
    """A product reads a matrix either way round, where a loop's operand would be a copy."""
    if not (isinstance(op := node.op, ops.Prim) and op.name == "dot_general"):
        return node
    (summed, batch), inputs = op.params["dimension_numbers"], list(node.inputs)
    summed = list(summed)
    for j, x in enumerate(node.inputs):
        made = finder.graph.nodes[finder.producer[x]] if x in finder.producer else None
        is_whole = flow.inputs[j] is None and nbytes(x.type) > finder.limit
        if is_whole and made and made.op.name == "transpose" and not batch[j] and x.type.ndim == 2:
            order = setting(made, "permutation")
            if len(summed[j]) == 1:
                inputs[j], summed[j] = made.inputs[0], (order[summed[j][0]],)
    op = op.with_params(dimension_numbers=(tuple(summed), batch))
    return node._replace(op=op, inputs=tuple(inputs))


Loop = tuple[list[int], list[Var]]


def _loops(finder: RegionFinder, region: Region) -> list[Loop]:
    """For each loop, the positions of its nodes, and the values that it must give whole."""
    nodes, flow_of, loop_of = finder.graph.nodes, region.flow_of, region.loop_of
    wanted: set[Atom] = set(finder.graph.outputs)
    wanted.update(x for i, node in enumerate(nodes) if i not in flow_of for x in node.inputs)
    loops = []
    for loop in sorted(set(loop_of.values()), reverse=True):
        outputs = [
            v
            for i in sorted(loop_of)
            if loop_of[i] == loop
            for v in nodes[i].outputs
            if v in wanted
        ]
        positions: set[int] = set()
        pending = [finder.producer[v] for v in outputs]
        while pending:
            if (i := pending.pop()) in positions:
                continue
            positions.add(i)
            for atom, axis in zip(nodes[i].inputs, flow_of[i].inputs, strict=True):
                made_at = finder.producer.get(atom, -1)
                if finder.makes_in_slices(atom, axis, flow_of) and (
                    atom in region.inner or loop_of[made_at] == loop
                ):
                    pending.append(made_at)
                else:
                    wanted.add(atom)
        loops += [(sorted(positions), outputs)] if outputs else []
    return loops


def _cost(
    finder: RegionFinder, region: Region, loops: list[Loop], size: int, is_last_axis: bool
) -> float:
    """Bytes moved: every slice reads the unsliced operands again, and adds to every sum."""
    nodes, slices = finder.graph.nodes, region.length / size
    cost = 0.0
    for positions, _ in loops:
        for i in positions:
            node, flow = nodes[i], region.flow_of[i]
            unsliced = [x for x, axis in zip(node.inputs, flow.inputs, strict=True) if axis is None]
            cost += slices * total_bytes(unsliced)
            cost += total_bytes(node.outputs) * (3 * slices if flow.output is None else 1)
    return cost * (2 if is_last_axis and size < _THINNEST else 1)
