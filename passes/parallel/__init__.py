"""Chooses shardings and buckets. XLA's SPMD partitioner does the rest."""

import functools
from typing import NamedTuple

from jax.sharding import NamedSharding

from anfgrad.ir.analysis.successors import successors
from anfgrad.ir.graph import Atom, Graph, live_nodes
from anfgrad.ir.types import is_array
from anfgrad.passes.parallel.buckets import in_buckets
from anfgrad.passes.parallel.dimensions import Dimensions
from anfgrad.passes.parallel.sharder import Sharder
from anfgrad.passes.parallel.sharding_plan import ShardingPlan, Spec, StoredLike


class Distributed(NamedTuple):
    graph: Graph
    shardings: dict[Atom, NamedSharding]  # For each value of the step itself.
    buckets: list[int]  # The bytes of each message that sums gradients.


def distribute(graph: Graph, plan: ShardingPlan) -> Distributed:
    dimensions, strategy = Dimensions(graph), plan.strategy
    sharder = Sharder(plan, dimensions, plan.split_dimensions(dimensions))
    weights = {atom: spec for atom, spec in plan.stored.items() if not sharder.is_batched(atom)}
    like_weights = StoredLike(dimensions, weights)

    # A result is stored as the argument that it replaces, so that the next call moves nothing.
    not_replaced = {*graph.outputs, *plan.batch_axes}
    arguments = [x for x in graph.params if x not in not_replaced]
    results = [x for x in graph.outputs if x not in plan.stored]
    replaced = successors(arguments, results, dimensions.of, sharder.is_batched)
    fixed = {**{new: plan.stored[old] for old, new in replaced.items()}, **plan.stored}

    def stored(atom: Atom) -> Spec:
        if atom in sharder.summands:
            return (strategy.batch, *sharder.spec(sharder.summands[atom]))
        return fixed.get(atom) or like_weights.get(atom) or sharder.spec(atom)

    nodes, buckets = in_buckets(sharder.step(), plan, stored)
    graph = Graph(graph.params, live_nodes(nodes, graph.outputs), graph.outputs, graph.name)
    sharding = functools.cache(strategy.sharding)
    values = (*graph.params, *graph.reads, *(v for node in graph.nodes for v in node.outputs))
    shardings = {x: sharding(stored(x)) for x in values if is_array(x.type)}
    return Distributed(graph, shardings, buckets)
