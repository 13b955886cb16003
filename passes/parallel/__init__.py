"""Chooses shardings and buckets. XLA's SPMD partitioner does the rest."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from anfgrad.ir.graph import Atom, Graph, live_nodes
from anfgrad.ir.types import is_array
from anfgrad.passes.parallel.buckets import in_buckets
from anfgrad.passes.parallel.dimensions import Dimensions
from anfgrad.passes.parallel.layout import Layout, Spec, StoredLike
from anfgrad.passes.parallel.spread import Spreader


@dataclass
class Placement:
    """What `distribute` has found, for the back end and the report."""

    shardings: dict[Atom, Any] = field(default_factory=dict)  # For each value of the step itself.
    buckets: list[int] = field(default_factory=list)


def distribute(graph: Graph, layout: Layout | None, placement: Placement) -> Graph:
    if layout is None:
        return graph
    dimensions, strategy = Dimensions(graph), layout.strategy
    spreader = Spreader(layout, dimensions, layout.split_dimensions(dimensions))
    weights = {atom: spec for atom, spec in layout.stored.items() if not spreader.is_batched(atom)}
    like_weights = StoredLike(dimensions, weights)
    fixed = {**_successors(graph, layout, dimensions, spreader.is_batched), **layout.stored}

    def stored(atom: Atom) -> Spec:
        if atom in spreader.summands:
            return (strategy.batch, *spreader.spec(spreader.summands[atom]))
        return fixed.get(atom) or like_weights.get(atom) or spreader.spec(atom)

    nodes, placement.buckets = in_buckets(spreader.step(), layout, stored)
    graph = Graph(graph.params, live_nodes(nodes, graph.outputs), graph.outputs, graph.name)
    sharding = functools.cache(strategy.sharding)
    values = (*graph.params, *graph.reads, *(v for node in graph.nodes for v in node.outputs))
    placement.shardings = {x: sharding(stored(x)) for x in values if is_array(x.type)}
    return graph


def _successors(
    graph: Graph, layout: Layout, dimensions: Dimensions, is_batched: Callable[[Atom], bool]
) -> dict[Atom, Spec]:
    """A result is stored as the argument that it replaces, so that the next call moves nothing."""
    not_replaced = {*graph.outputs, *layout.batch_axes}
    arguments = [x for x in graph.params if x in layout.stored and x not in not_replaced]
    results = [x for x in graph.outputs if is_array(x.type) and x not in layout.stored]
    found: dict[Atom, Atom] = {}
    keys: list[Callable[[Atom], Hashable]] = [dimensions.of, is_batched]
    for key in keys:
        paired = set(found.values())
        waiting: dict[Hashable, deque[Atom]] = defaultdict(deque)
        for x in arguments:
            if x not in paired:
                waiting[x.type.shape, x.type.dtype, key(x)].append(x)
        for y in results:
            if y not in found and (queue := waiting[y.type.shape, y.type.dtype, key(y)]):
                found[y] = queue.popleft()
    return {result: layout.stored[argument] for result, argument in found.items()}
