"""Adds transfers to a schedule: those that the caller asks for, and those that make it fit."""

import math
from collections.abc import Sequence

from anfgrad.backend_xla.boundary import Boundary
from anfgrad.backend_xla.offload.gaps import Residents, Usage, chosen_gaps
from anfgrad.backend_xla.offload.schedule import OffloadingSchedule
from anfgrad.backend_xla.offload.transfers import Transfers
from anfgrad.backend_xla.partition import Part
from anfgrad.backend_xla.schedule import Schedule, live_bytes
from anfgrad.backend_xla.shardings import shard_bytes
from anfgrad.compiler.stages import Partitioned
from anfgrad.ir.analysis.cost import Costs, total_bytes
from anfgrad.ir.analysis.memory import MemoryModel
from anfgrad.ir.graph import Atom, Const, Graph
from anfgrad.ir.types import TOKEN


def with_transfers(
    schedule: Schedule,
    done: Partitioned,
    boundary: Boundary,
    costs: Costs,
    limit: float,
    *,
    by_choice: bool,
) -> Schedule:
    """Unless `by_choice`, only what the caller has on the host is ever there."""
    if not (schedule.steps and (by_choice or boundary.host.has_any)):
        return schedule
    live, size = schedule.bytes_at_each_step(), schedule.bytes_on_one_device
    usage = Usage(done.parts, live, _seconds(done.parts, costs), size)
    transfers = _transfers(usage, done.step, boundary, costs, limit, by_choice=by_choice)
    if not transfers.gaps:
        return schedule
    return OffloadingSchedule(
        schedule, transfers, done.placement, boundary.donated_params(done.step)
    )


def estimated_transfers(
    done: Partitioned, boundary: Boundary, costs: Costs, share: float, limit: float
) -> Transfers:
    """By our own model of memory, before XLA has compiled anything."""
    parts, model, place = done.parts, MemoryModel(costs.target), done.placement.shardings
    given: list[Atom] = [x for x in done.step.params if x.type is not TOKEN]
    given += dict.fromkeys(x for part in parts for x in part.inputs if isinstance(x, Const))
    atoms = (*given, *(v for part in parts for v in part.outputs))
    size = {x: shard_bytes(x, place.get(x)) for x in atoms}

    def added(part: Part) -> int:
        scratch = max(model.of_graph(part.graph) - total_bytes(part.outputs), 0)
        reused = sum(size[x] for x in part.inputs[: part.donated])
        return int(scratch * share * costs.target.scratch_factor) - reused

    live = [
        during for _, during in live_bytes(given, parts, done.step.outputs, size, map(added, parts))
    ]
    usage = Usage(parts, live, _seconds(parts, costs), size)
    return _transfers(usage, done.step, boundary, costs, limit, by_choice=True)


def _seconds(parts: Sequence[Part], costs: Costs) -> list[float]:
    return [costs.of_graph(part.graph)[0] / costs.target.devices for part in parts]


def _transfers(
    usage: Usage, step: Graph, boundary: Boundary, costs: Costs, limit: float, *, by_choice: bool
) -> Transfers:
    host = boundary.host
    params, results = (
        [x for x in atoms if x.type is not TOKEN] for atoms in (step.params, step.outputs)
    )
    required = frozenset([*(params[i] for i in host.inputs), *(results[j] for j in host.results)])
    returned = set(results)

    def unit(i: int) -> tuple[Atom, ...]:
        j = host.successors.get(i)
        is_replaced = j is not None and params[i] not in returned and results[j] not in params
        return (params[i], results[j]) if is_replaced and j is not None else (params[i],)

    optional = [x for x in map(unit, sorted(host.movable)) if required.isdisjoint(x)]
    constants = (x for part in usage.parts for x in part.inputs if isinstance(x, Const))
    arguments = frozenset([*params, *constants])
    residents = Residents(required, optional, arguments, frozenset(results))
    least = costs.target.smallest_offloaded_bytes if by_choice else math.inf
    gaps = chosen_gaps(usage, residents, limit, least)
    return Transfers(usage, gaps, arguments, costs.target)
