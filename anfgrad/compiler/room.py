"""The memory that a step has on one device, before anything is planned."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from jax.sharding import Sharding

from anfgrad.backend_xla.absent import is_absent
from anfgrad.backend_xla.boundary import Boundary
from anfgrad.backend_xla.device import capacity_bytes, free_bytes
from anfgrad.backend_xla.shardings import shard_bytes
from anfgrad.compiler.budget import Budget
from anfgrad.ir.analysis.cost import total_bytes
from anfgrad.ir.graph import Atom, Graph, selected
from anfgrad.ir.types import TOKEN, nbytes
from anfgrad.passes.parallel.sharding_plan import ShardingPlan


class Room(NamedTuple):
    limit: float  # The budget, or else what the device has. It is infinite for "min".
    fixed_bytes: int  # Those of the inputs and results, which no plan changes.
    share: float  # The planner sees whole arrays, of which each device has this share.


def room_as_placed(
    graph: Graph, boundary: Boundary, budget: Budget, sharded: Mapping[Atom, Sharding]
) -> Room:
    """For a step whose `sharded` inputs the user has put on several devices."""
    input_bytes = sum(shard_bytes(x, sharded.get(x)) for x in _inputs(graph))
    # XLA chooses how other values are split. Hope for the best, which is then measured.
    shares = (shard_bytes(x, s) / nbytes(x.type) for x, s in sharded.items() if nbytes(x.type))
    limit = _limit(
        boundary, budget, input_bytes - _hosted_bytes(graph, boundary), on_mesh=bool(sharded)
    )
    return Room(limit, _fixed_bytes(graph, boundary, input_bytes), min(shares, default=1.0))


def room_on_mesh(graph: Graph, boundary: Boundary, budget: Budget, plan: ShardingPlan) -> Room:
    input_bytes = sum(map(plan.bytes_on_a_device, _inputs(graph)))
    limit = _limit(boundary, budget, input_bytes, on_mesh=True)
    return Room(limit, _fixed_bytes(graph, boundary, input_bytes), plan.share_of_activations)


def _inputs(graph: Graph) -> tuple[Atom, ...]:
    return (*graph.params, *graph.arrays)


def _fixed_bytes(graph: Graph, boundary: Boundary, input_bytes: int) -> int:
    params = [x for x in graph.params if x.type is not TOKEN]
    results = total_bytes(set(graph.outputs).difference(params))
    results -= total_bytes(selected(params, boundary.donated))
    results, hosted = max(0, results), 0
    if not boundary.host.may_offload:  # Or else a plan would depend on where the state starts.
        outputs = [y for y in graph.outputs if y.type is not TOKEN]
        reused = {
            boundary.host.successors.get(i) for i in boundary.host.inputs if boundary.donated[i]
        }
        sent = total_bytes(outputs[j] for j in boundary.host.results - reused)
        hosted = _hosted_bytes(graph, boundary) + min(sent, results)
    # Results are mostly the new state, and so are split as the inputs are.
    return input_bytes + (results - hosted) * input_bytes // (total_bytes(_inputs(graph)) or 1)


def _hosted_bytes(graph: Graph, boundary: Boundary) -> int:
    params = [x for x in graph.params if x.type is not TOKEN]
    return total_bytes(params[i] for i in boundary.host.inputs)


def _limit(boundary: Boundary, budget: Budget, input_bytes: int, *, on_mesh: bool) -> float:
    if budget is not None:
        return math.inf if budget == "min" else budget
    device = boundary.device()
    if on_mesh:  # Every process has to plan alike, whatever its devices hold just now.
        return capacity_bytes(device)
    # The inputs are already in a real device's memory, so they are not in what is free.
    return free_bytes(device) + (0 if is_absent(device) else input_bytes)
