"""The search for the fastest plan that fits: plan, compile, measure, and plan again.

The planner's model of memory is only a guide, so XLA's analysis of each plan corrects the model
for the next. Bytes here are those of one device.
"""

import dataclasses
import logging
import math
import time

from anfgrad.backend_xla.boundary import Boundary
from anfgrad.backend_xla.build import build_schedule
from anfgrad.backend_xla.executables import ExecutableCache
from anfgrad.backend_xla.shardings import device_count
from anfgrad.backend_xla.targets import target_of
from anfgrad.compiler.budget import Budget, show_bytes
from anfgrad.compiler.pipeline import (
    BackendConfig,
    Config,
    differentiate,
    finish,
    partition,
    prepare,
)
from anfgrad.compiler.program import Program
from anfgrad.compiler.room import Room, room_as_placed
from anfgrad.compiler.stages import Optimised, Stage
from anfgrad.ir import progress
from anfgrad.ir.analysis.memory import MemoryModel
from anfgrad.ir.graph import Graph
from anfgrad.ir.types import is_array
from anfgrad.passes.recompute.problem import SMALLEST, UNLIMITED, Allowance

logger = logging.getLogger("anfgrad")

_MOST_ATTEMPTS = 6
# Once a plan fits, another is compiled only if it promises to be faster by this share, for
# each that has been compiled.
_LEAST_GAIN = 0.03
# After a plan that is over, the next aims lower by this share, again for each so far.
_MARGIN = 0.02
# A plan that the model puts at this many times another's measured size is not worth compiling.
_CLEARLY_MORE = 3


class NoPlanFitsError(Exception):
    """`report/advice.py` turns this into the `MemoryBudgetError` that users see."""

    def __init__(self, smallest: Program, room: Room) -> None:
        super().__init__(smallest, room)
        self.smallest, self.room = smallest, room


class Attempts:
    """A prepared step's later stages, as functions of the allowance. Each runs once."""

    def __init__(
        self,
        prepared: Optimised,
        config: Config,
        boundary: Boundary,
        cache: ExecutableCache,
        budget: Budget,
        room: Room,
    ) -> None:
        self.prepared, self.config, self.budget, self.room = prepared, config, budget, room
        self._boundary, self._cache = boundary, cache
        self._planned: dict[Allowance, Optimised] = {}
        self._optimised: dict[Allowance, Optimised] = {}
        self._programs: dict[Allowance, Program] = {}  # These also keep their executables cached.

    def planned(self, allowance: Allowance) -> Optimised:
        if allowance not in self._planned:
            progress.note("planning" if allowance.size < math.inf else "differentiating")
            self._planned[allowance] = differentiate(self.prepared, self._config(allowance))
        return self._planned[allowance]

    def optimised(self, allowance: Allowance) -> Optimised:
        if allowance not in self._optimised:
            self._optimised[allowance] = finish(self.planned(allowance), self._config(allowance))
        return self._optimised[allowance]

    def program(self, allowance: Allowance) -> Program:
        if allowance not in self._programs:
            has_budget = self.budget is not None or allowance.size < math.inf
            self._programs[allowance] = self._compile(self.optimised(allowance), has_budget)
        return self._programs[allowance]

    def _config(self, allowance: Allowance) -> Config:
        return dataclasses.replace(self.config, allowance=allowance.times(1 / self.room.share))

    def with_all_times(self, chosen: Program) -> Program:
        """`chosen`, with the seconds that were spent on the other attempts too."""
        count, attempts = (
            len(self.prepared.stages),
            self._planned | self._optimised | self._programs,
        )
        others = [each.stages for each in attempts.values() if each is not chosen]
        stages = list(chosen.stages)
        if seconds := sum(stage.seconds for each in others for stage in each[count:]):
            stages.insert(count, Stage("recompute.earlier_plans", seconds, self.prepared.graph))
        xla_seconds = sum(program.xla_seconds for program in self._programs.values())
        return dataclasses.replace(chosen, stages=tuple(stages), xla_seconds=xla_seconds)

    def _compile(self, optimised: Optimised, has_budget: bool) -> Program:
        target, costs, boundary = self.config.target, self.config.costs, self._boundary
        done = partition(optimised, BackendConfig(target, costs, boundary, has_budget))
        start = time.perf_counter()
        schedule = build_schedule(
            done.step,
            done.parts,
            done.placement,
            boundary,
            target,
            self._cache,
            has_budget=has_budget,
        )
        if self.budget is not None and target.uses_host_heap:
            schedule.keep_heap_within(schedule.peak_bytes if self.budget == "min" else self.budget)
        seconds = time.perf_counter() - start
        return Program(optimised, schedule, costs, self.budget, done.stages, seconds)


def compile_graph(
    graph: Graph, boundary: Boundary, cache: ExecutableCache, budget: Budget
) -> Program:
    """For a step with no `parallel=`, which runs wherever its inputs are."""
    target = target_of(boundary.device())
    inputs = boundary.placed_inputs(graph).items()
    sharded = {x: s for x, s in inputs if s and is_array(x.type) and device_count(s) > 1}
    if sharded:
        shapes = ((x.type.shape, s.shard_shape(x.type.shape)) for x, s in sharded.items())
        lengths = {n for whole, part in shapes for n, m in zip(whole, part, strict=True) if n != m}
        target = target.on_mesh(max(map(device_count, sharded.values())), lengths)
    config = Config.of(target)
    prepared = prepare(graph, config)
    room = room_as_placed(prepared.graph, boundary, budget, sharded)
    return best_program(Attempts(prepared, config, boundary, cache, budget, room))


def best_program(attempts: Attempts) -> Program:
    if attempts.budget == "min":
        found = smallest_program(attempts)
    else:
        found = _within_limit(attempts) if attempts.budget else _with_no_budget(attempts)
    if found.peak_bytes > attempts.room.limit:
        raise NoPlanFitsError(found, attempts.room)
    return attempts.with_all_times(found)


def smallest_program(attempts: Attempts) -> Program:
    """On a small step, fences and thin slices can cost more memory than they save."""
    smallest, model = attempts.program(SMALLEST), MemoryModel(attempts.config.target)
    working = smallest.peak_bytes - attempts.room.fixed_bytes
    unplanned = attempts.optimised(UNLIMITED).graph
    if attempts.room.share * model.of_graph(unplanned) > _CLEARLY_MORE * max(working, 0):
        return smallest
    return min(attempts.program(UNLIMITED), smallest, key=lambda program: program.peak_bytes)


def _with_no_budget(attempts: Attempts) -> Program:
    limit, _, share = attempts.room
    graph, model = attempts.optimised(UNLIMITED).graph, MemoryModel(attempts.config.target)
    # Far past the limit, XLA may fail even to compile.
    is_worth_trying = limit == math.inf or share * model.of_graph(graph) <= 2 * limit
    if is_worth_trying and attempts.program(UNLIMITED).peak_bytes <= limit:
        return attempts.program(UNLIMITED)
    logger.warning(
        "%s does not fit in the device's %s of free memory, so it is planned to recompute.",
        graph.name,
        show_bytes(limit),
    )
    return _within_limit(attempts)


def _within_limit(attempts: Attempts) -> Program:
    """The fastest program found that fits, or else the smallest."""
    return _narrow_down(attempts) or smallest_program(attempts)


def _narrow_down(attempts: Attempts) -> Program | None:
    """None if only the smallest plan is left to try. Each measurement corrects the model."""
    room, cost = attempts.room, attempts.config.costs.of_graph
    aim = max(room.limit - room.fixed_bytes, 0)
    allowance = Allowance(aim, attempts.config.target.scratch_factor)
    fitting, too_fast = None, 0.0  # No plan of those seconds or fewer is expected to fit.
    for count in range(1, _MOST_ATTEMPTS + 1):
        plan = attempts.planned(allowance).plan
        if plan.gradients and plan.is_smallest:
            break
        # Planning costs far less than compiling, so the plan is costed first.
        seconds = cost(attempts.optimised(allowance).graph)[0]
        if fitting and not too_fast < seconds < fitting.seconds / (1 + _LEAST_GAIN * (count - 1)):
            break
        program = attempts.program(allowance)
        plan, fits = program.optimised.plan, program.peak_bytes <= room.limit
        if fits:
            fitting = program
        if plan.is_fastest if fits else plan.is_smallest:
            break
        too_fast = too_fast if fits else max(too_fast, seconds)
        allowance = _corrected(allowance, program, room, 1 - _MARGIN * count * (not fits))
    return fitting


def _corrected(allowance: Allowance, program: Program, room: Room, margin: float) -> Allowance:
    """What is kept is known exactly, so an error is first put down to the scratch space."""
    plan, aim = program.optimised.plan, max(room.limit - room.fixed_bytes, 0)
    modelled, measured = (
        plan.peak * room.share or allowance.size,
        program.peak_bytes - room.fixed_bytes,
    )
    factor = old = allowance.scratch_factor
    if scratch := plan.scratch * room.share:
        factor = min(max(old * (1 + (measured - modelled) / scratch), 1.0), 2 * old)
        modelled += scratch * (factor / old - 1)
    # What is left may be an error of scale, or something that the model leaves out.
    size = max(aim - (measured - modelled), aim * modelled / measured if measured > aim else 0)
    return Allowance(size * margin, factor)
