"""Runs the calls that the planner has marked on a few examples at a time, with exact results.

It works after differentiation, so it serves `jax.grad` too, and a loss needs no special form: the
dataflow shows what is a sum over the examples, and what has to wait for all of them. A mark only
says where to look. A wrong one can cost memory, and never changes a value.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anfgrad.ir import ops
from anfgrad.ir.builder import Builder, map_graphs, memoised
from anfgrad.ir.graph import Atom, Graph, Node, Op, Var
from anfgrad.ir.source import Source
from anfgrad.ir.target import Target
from anfgrad.ir.types import nbytes
from anfgrad.passes.chunk.slicing import slice_size
from anfgrad.passes.extract import Liveness, extract
from anfgrad.passes.interfaces import prune
from anfgrad.passes.microbatch.loop import looped, with_late_nodes_out_of_calls
from anfgrad.passes.microbatch.resize import Resizer, Window
from anfgrad.passes.microbatch.slicing import WHOLE, Slicer, Slicing


class Split(NamedTuple):
    """Some calls that now run in a loop over slices."""

    window: Window
    lengths: frozenset[int]  # Of the axes that it slices, when they are whole.
    calls: int
    source: Source

    @property
    def sharded_lengths(self) -> set[int]:
        """Those of a slice's axes that lie across devices."""
        groups, length, size = self.window
        return {n // length * size for n in self.lengths if groups > 1}


def slicer_for(shape: Sequence[int], target: Target) -> Slicer:
    """Where activations have about this shape."""
    return Slicer(math.prod(shape) / 2, on_mesh=bool(target.sharded_lengths))


def window_for(lengths: frozenset[int], slices: float, target: Target) -> Window:
    """For axes of these lengths. On a mesh, each device works on a part of every slice."""
    examples = math.gcd(*lengths) or 1
    groups = 1 if target.sharded_lengths.isdisjoint(lengths) else math.gcd(examples, target.devices)
    return Window(groups, examples // groups, slice_size(examples // groups, slices))


def split_batches(graph: Graph, target: Target) -> tuple[Graph, tuple[Split, ...]]:
    splits: list[Split] = []
    slicer, resizer = (
        functools.cache(slicer_for),
        functools.cache(functools.partial(Resizer, target)),
    )

    @functools.cache
    def in_slices(region: Graph, mark: ops.Microbatches) -> tuple[Graph, Split | None]:
        found = (_sliced(region, x, mark, slicer(mark.shape, target)) for x in _seeds(region, mark))
        slicing = max(found, key=_sliced_bytes, default=None)
        if slicing is None or all(step.is_whole or step.is_late for step in slicing.steps):
            return region, None
        if (window := window_for(slicing.lengths, mark.slices, target)).length == 1:
            return region, None
        calls = sum(isinstance(node.op, ops.Call) for node in region.nodes)
        return looped(slicing, window, resizer), Split(window, slicing.lengths, calls, None)

    @memoised
    def transform(graph: Graph) -> Graph:
        if ops.Microbatches not in graph.features:
            return graph
        builder, liveness = Builder(share=False), Liveness(graph)
        for start, stop, mark in _regions(graph.nodes):
            nodes = [n._replace(op=unmarked(n.op)) for n in graph.nodes[start:stop]]
            if mark is None:
                builder.copy(nodes[0])
                continue
            outputs = liveness.exported(start, stop)
            region, arguments = extract(nodes, outputs, graph.name)
            region, split = in_slices(region, mark._replace(first=0))
            splits.extend([split._replace(source=nodes[0].source)] if split else ())
            builder.replace(outputs, builder.inline(region, builder.read(arguments)))
        return builder.finish_like(graph)

    def unmarked(op: Op) -> Op:
        op = dataclasses.replace(op, microbatches=None) if _mark(op) else op  # type: ignore[type-var]
        return map_graphs(op, transform) or op

    split = transform(graph)
    return graph if split is graph else prune(split), tuple(splits)


def _mark(op: Op) -> ops.Microbatches | None:
    return op.microbatches if isinstance(op, ops.Call) else None


def _regions(nodes: Sequence[Node]) -> Iterator[tuple[int, int, ops.Microbatches | None]]:
    """The calls of one mark, up to a fence, where a recomputation starts. Or else single nodes."""
    start = 0
    while start < len(nodes):
        mark, stop = _mark(nodes[start].op), start + 1
        for i in range(stop, len(nodes) if mark else 0):
            op = nodes[i].op
            if isinstance(op, ops.Fence) or _mark(op) not in (None, mark):
                break
            # A weight that several of the calls share then needs only one total.
            if _mark(op) or (op.name == "add_any" and i == stop):
                stop = i + 1
        yield start, stop, mark
        start = stop


def _seeds(region: Graph, mark: ops.Microbatches) -> list[Var]:
    """A weight may have the activations' shape too, so there are a few guesses."""
    call = next((node for node in region.nodes if node.op.graphs), region.nodes[0])
    inputs, outputs = (
        [x for x in atoms if isinstance(x, Var) and x.type.shape == mark.shape]
        for atoms in (call.inputs, call.outputs)
    )
    return list(dict.fromkeys([*outputs[:1], *inputs[-1:], *inputs[:1]]))


def _sliced(region: Graph, seed: Atom, mark: ops.Microbatches, slicer: Slicer) -> Slicing:
    given, seeds = [WHOLE] * len(region.params), {seed: mark.axis}
    slicing = slicer.slicing(region, given, seeds, within_calls=True)
    if not any(step.inner and step.inner.has_late_nodes for step in slicing.steps):
        return slicing
    opened = with_late_nodes_out_of_calls(slicing)
    # A call that was taken apart has new results.
    guesses = [seed] if seed in opened.reads else _seeds(opened, mark)[:1]
    return slicer.slicing(opened, given, dict.fromkeys(guesses, mark.axis))


def _sliced_bytes(slicing: Slicing) -> int:
    """Those that only ever exist in slices, at any depth, less those that are needed whole."""
    total = 0
    for node, step in zip(slicing.graph.nodes, slicing.steps, strict=True):
        atoms, sign = (node.inputs, -1) if step.is_late else (node.outputs, 1)
        total += sign * sum(nbytes(x.type) for x in atoms if isinstance(slicing.state.get(x), int))
        total += _sliced_bytes(step.inner) if step.inner else 0
    return total
