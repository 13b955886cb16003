"""The search for the fastest plan that fits: plan, compile, measure, and plan again.

The planner's model of memory is only a guide, so XLA's analysis of each plan corrects the allowance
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
from anfgrad.compiler.pipeline import BackendConfig, Config, optimise, partition, prepare
from anfgrad.compiler.program import Program
from anfgrad.compiler.room import Room, room_as_placed
from anfgrad.compiler.stages import Optimised, Stage
from anfgrad.ir import progress
from anfgrad.ir.analysis.memory import MemoryModel
from anfgrad.ir.graph import Graph
from anfgrad.ir.types import is_array
from anfgrad.passes.recompute.planner import SMALLEST

logger = logging.getLogger("anfgrad")

_MOST_ATTEMPTS = 6
# Once a plan fits, another is compiled only if it promises to be faster by this share.
_LEAST_GAIN = 0.03
# A plan that the model puts over the budget by this share may yet fit.
_MODEL_ERROR = 0.03
# One that it puts at this many times another's measured size is not compiled to compare them.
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
        self._optimised: dict[float, Optimised] = {}
        self._programs: dict[float, Program] = {}  # These also keep their executables cached.

    def optimised(self, allowance: float) -> Optimised:
        if allowance not in self._optimised:
            progress.note("planning" if allowance < math.inf else "differentiating")
            config = dataclasses.replace(self.config, allowance=allowance / self.room.share)
            self._optimised[allowance] = optimise(self.prepared, config)
        return self._optimised[allowance]

    def program(self, allowance: float) -> Program:
        if allowance not in self._programs:
            has_budget = self.budget is not None or allowance < math.inf
            self._programs[allowance] = self._compile(self.optimised(allowance), has_budget)
        return self._programs[allowance]

    def with_all_times(self, chosen: Program) -> Program:
        """`chosen`, with the seconds that were spent on the other attempts too."""
        count, attempts = len(self.prepared.stages), self._optimised | self._programs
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
    unplanned = attempts.optimised(math.inf).graph
    if attempts.room.share * model.of_graph(unplanned) > _CLEARLY_MORE * max(working, 0):
        return smallest
    return min(attempts.program(math.inf), smallest, key=lambda program: program.peak_bytes)


def _with_no_budget(attempts: Attempts) -> Program:
    limit, _, share = attempts.room
    graph, model = attempts.optimised(math.inf).graph, MemoryModel(attempts.config.target)
    # Far past the limit, XLA may fail even to compile.
    is_worth_trying = limit == math.inf or share * model.of_graph(graph) <= 2 * limit
    if is_worth_trying and attempts.program(math.inf).peak_bytes <= limit:
        return attempts.program(math.inf)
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
    """Each measurement corrects the allowance, between what has fitted and what has not."""
    limit, fixed, share = int(attempts.room.limit), attempts.room.fixed_bytes, attempts.room.share
    allowance: float = max(limit - fixed, 0)
    fitting, enough = None, 0.0
    # The modelled peak of the smallest plan that exceeded the limit, and its estimated time.
    too_much, unreached = math.inf, 0.0

    def may_gain(fitting: Program, allowance: float) -> bool:
        """Planning costs far less than compiling, so the plan is costed first."""
        worthwhile, cost = fitting.seconds / (1 + _LEAST_GAIN), attempts.config.costs.of_graph
        return unreached < worthwhile and cost(attempts.optimised(allowance).graph)[0] < worthwhile

    for count in range(1, _MOST_ATTEMPTS + 1):
        program = attempts.program(allowance)
        plan, spare = program.optimised.plan, limit - program.peak_bytes
        used = plan.peak * share or allowance
        if spare >= 0:
            fitting = min(fitting or program, program, key=lambda p: p.seconds)
            enough = allowance
            if plan.is_fastest:
                break
            allowance = min(max(allowance, used + spare), (allowance + too_much) / 2)
        elif plan.is_smallest:
            break
        else:
            # The excess may be an error in the model's scale, or something that it leaves out.
            too_much, unreached, margin = used, program.seconds, 1 - 0.03 * count
            scaled = used * (limit - fixed) / max(program.peak_bytes - fixed, 1)
            allowance = max(min(scaled, used) * margin, (used + spare) * margin, 0)
            allowance = max(allowance, (enough + too_much) / 2) if fitting else allowance
        if fitting and not may_gain(fitting, allowance):
            allowance *= 1 + _MODEL_ERROR
            if too_much < math.inf or not may_gain(fitting, allowance):
                break
    return fitting
