"""Finds a model's dimensions, such as the batch or one layer's hidden units, from the dataflow.

A dimension is a class of axes that operations tie together. It covers a weight's axis, its
gradient's and its optimizer state's alike, so sharding a dimension shards all of them to match.
Dimensions only steer shardings, so a missing or loose tie costs communication and changes no value.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jax.typing import DTypeLike

from anfgrad.ir import ops
from anfgrad.ir.analysis.axis_flow import axis_flows, reshaped_groups
from anfgrad.ir.analysis.cost import matmul_flops, total_bytes
from anfgrad.ir.families import is_barrier
from anfgrad.ir.graph import Atom, Graph, Node
from anfgrad.ir.types import is_array


class Matmul(NamedTuple):
    kept: tuple[int, ...]  # The dimensions of its result.
    summed: tuple[int, ...]
    flops: float
    result_bytes: float
    dtype: DTypeLike  # Of its operands.


def _long_axes(places: Iterable[tuple[Atom, int | None]]) -> list[tuple[Atom, int]]:
    return [(x, axis) for x, axis in places if axis is not None and x.type.shape[axis] > 1]


class Dimensions:
    """A union-find over the axes of one graph. Each call has its own copy of its callee's."""

    def __init__(self, graph: Graph, known: dict[Graph, Dimensions] | None = None) -> None:
        self.graph = graph
        self._known = {} if known is None else known
        self._parent: list[int] = []
        self._axes: dict[Atom, list[int]] = {}
        self._lengths: list[set[int]] = []
        self._looped: list[bool] = []
        self._matmuls: list[Matmul] = []
        # Axes that come from a broadcast or an iota alone, and whether a reader has claimed them.
        self._made_up: dict[tuple[Atom, int], bool] = {}
        self._callees: dict[tuple[int, int], dict[int, int]] = {}
        for node in graph.nodes:
            self._visit(node)
        # Only now is it known which factor of a reshaped axis some loop steps along.
        for node in graph.nodes:
            if isinstance(node.op, ops.Prim) and node.op.name == "reshape":
                self._reshape(node.inputs[0], node.outputs[0])

    def of(self, atom: Atom) -> tuple[int, ...]:
        if atom not in self._axes:
            shape = atom.type.shape if is_array(atom.type) else ()
            self._axes[atom] = [self._new({length}) for length in shape]
        return tuple(map(self._find, self._axes[atom]))

    def lengths(self, dimension: int) -> set[int]:
        return self._lengths[dimension]

    def divides(self, dimension: int, parts: int) -> bool:
        return not self._looped[dimension] and math.gcd(*self._lengths[dimension]) % parts == 0

    @property
    def matmuls(self) -> list[Matmul]:
        """Those at any depth, with the costs of all of their trips."""
        return [
            m._replace(kept=tuple(map(self._find, m.kept)), summed=tuple(map(self._find, m.summed)))
            for m in self._matmuls
        ]

    def within(self, node: Node, index: int) -> tuple[Dimensions, dict[int, int]]:
        """Those of one of the node's graphs, and what each of them is here."""
        outer = self._callees[id(node), index]
        inner = self._known[node.op.graphs[index]]
        return inner, {theirs: self._find(ours) for theirs, ours in outer.items()}

    def _new(self, lengths: Iterable[int], looped: bool = False) -> int:
        self._parent.append(len(self._parent))
        self._lengths.append(set(lengths))
        self._looped.append(looped)
        return self._parent[-1]

    def _find(self, axis: int) -> int:
        parent = self._parent
        while parent[axis] != axis:
            parent[axis] = parent[parent[axis]]
            axis = parent[axis]
        return axis

    def _join(self, *axes: int) -> None:
        first, *others = sorted(set(map(self._find, axes)))
        for other in others:
            self._parent[other] = first
            self._lengths[first] |= self._lengths[other]
            self._looped[first] |= self._looped[other]

    def _tie(self, a: Sequence[int], b: Sequence[int]) -> None:
        for pair in zip(a, b, strict=True):
            self._join(*pair)

    def _visit(self, node: Node) -> None:
        if is_barrier(node.op):
            for before, after in zip(node.inputs, node.outputs, strict=True):
                self._tie(self.of(before), self.of(after))
        for index in range(len(node.op.graphs)):
            self._enter(node, index)
        summed = []
        for flow in axis_flows(node):
            read = _long_axes(zip(node.inputs, flow.inputs))
            written = _long_axes((v, flow.output) for v in node.outputs)
            if all(place in self._made_up for place in read):
                self._made_up.update(dict.fromkeys(written, False))
            # CSE makes equal broadcasts one value, which would tie its readers' unrelated
            # dimensions. So only its first reader is tied to it.
            read = [place for place in read if not self._made_up.get(place)]
            self._made_up.update((place, True) for place in read if place in self._made_up)
            axes = [self.of(x)[at] for x, at in (*read, *written)]
            if axes:
                self._join(*axes)
                summed += axes[:1] if flow.output is None else []
        if flops := matmul_flops(node):
            result, dtype = self.of(node.outputs[0]), node.inputs[0].type.dtype
            size = total_bytes(node.outputs)
            self._matmuls.append(Matmul(result, tuple(summed), flops, size, dtype))

    def _enter(self, node: Node, index: int) -> None:
        op, graph = node.op, node.op.graphs[index]
        if graph not in self._known:
            self._known[graph] = Dimensions(graph, self._known)
        inner = self._known[graph]
        outer = self._callees[id(node), index] = {}

        def here(dimensions: Iterable[int]) -> tuple[int, ...]:
            for theirs in (dimensions := list(dimensions)):
                if theirs not in outer:
                    outer[theirs] = self._new(inner._lengths[theirs], inner._looped[theirs])
            return tuple(outer[theirs] for theirs in dimensions)

        _, inputs = op.split_index(node.inputs)
        pairs: list[tuple[Atom, Atom]] = list(zip(inputs, inner.graph.params, strict=True))
        if not (isinstance(op, ops.While) and index == 0):
            pairs += zip(node.outputs, inner.graph.outputs, strict=True)
        if isinstance(op, ops.Scan | ops.While):
            pairs += zip(node.outputs[: op.carries], inner.graph.params[op.consts :])
        for ours, theirs in pairs:
            axes, rows = self.of(ours), here(inner.of(theirs))
            if len(axes) > len(rows):
                self._looped[axes[0]], axes = True, axes[1:]
            self._tie(axes, rows)
        trips = getattr(op, "length", 1)
        self._matmuls += [
            Matmul(here(kept), here(summed), flops * trips, size * trips, dtype)
            for kept, summed, flops, size, dtype in inner.matmuls
        ]

    def _reshape(self, old: Atom, new: Atom) -> None:
        """Shards are contiguous, so they follow the leading factor."""
        for groups in reshaped_groups(old.type.shape, new.type.shape):
            sides = [[self.of(x)[axis] for axis in axes] for x, axes in zip((old, new), groups)]
            leading = [next((d for d in side if not self._looped[d]), None) for side in sides]
            if leading[0] is not None and leading[1] is not None:
                self._join(leading[0], leading[1])
