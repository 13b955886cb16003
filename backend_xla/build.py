"""From a partitioned step to a schedule of executables."""

import functools
from collections.abc import Iterator, Sequence

from anfgrad.backend_xla.absent import is_absent
from anfgrad.backend_xla.boundary import Boundary
from anfgrad.backend_xla.device import compiler_options
from anfgrad.backend_xla.executables import ExecutableCache, ExecutableSpec
from anfgrad.backend_xla.partition import Part
from anfgrad.backend_xla.placement import Placement
from anfgrad.backend_xla.schedule import Launch, Repeat, Schedule
from anfgrad.ir.graph import Graph, types_of
from anfgrad.ir.target import Target


def build_schedule(
    step: Graph,
    parts: Sequence[Part],
    placement: Placement,
    boundary: Boundary,
    target: Target,
    cache: ExecutableCache,
    *,
    has_budget: bool,
) -> Schedule:
    options = functools.cache(functools.partial(compiler_options, target, boundary.options))
    absent = is_absent(boundary.device())

    def spec(part: Part) -> ExecutableSpec:
        return ExecutableSpec(
            part.graph,
            types_of(part.outputs),
            part.donated,
            placement.of_each(part.inputs),
            placement.of_each(part.outputs),
            tuple(options(part.graph).items()),
            boundary.settings,
            target,
            is_sharded=placement.is_sharded(part),
            is_absent=absent,
            step=step.name,
        )

    executables = iter(cache.compile(list(map(spec, _launched(parts)))))
    # Devices that run ahead into a collective can hold all of a shared pool's threads, while the
    # device that they wait for needs one to finish the launch before.
    may_deadlock = target.devices_share_threads and not placement.is_on_one_device
    waits = may_deadlock or (has_budget and target.queued_launches_hold_memory)

    def schedule(graph: Graph, parts: Sequence[Part]) -> Schedule:
        steps = [
            Repeat(schedule(part.body.step, part.body.parts), part.body.trips, part)
            if part.body
            else Launch(next(executables), part)
            for part in parts
        ]
        return Schedule(graph, steps, placement.shardings, waits=waits)

    return schedule(step, parts)


def _launched(parts: Sequence[Part]) -> Iterator[Part]:
    for part in parts:
        yield from _launched(part.body.parts) if part.body else [part]
