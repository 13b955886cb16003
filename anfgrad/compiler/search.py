"""The search for the fastest plan that fits: plan, compile, measure, and plan again.

The planner's model of memory is only a guide, so XLA's analysis of each plan corrects the model
for the next. Bytes here are those of one device.
"""

import itertools
import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace

import jax

from anfgrad.backend_xla.boundary import Boundary
from anfgrad.backend_xla.build import build_schedule
from anfgrad.backend_xla.executables import ExecutableCache
from anfgrad.backend_xla.offload.transfers import Transfers
from anfgrad.backend_xla.shardings import device_count
from anfgrad.backend_xla.targets import target_of
from anfgrad.compiler.budget import Budget, show_bytes
from anfgrad.compiler.offloading import estimated_transfers, with_transfers
from anfgrad.compiler.partitioning import BackendConfig, partition
from anfgrad.compiler.pipeline import Config, differentiate, finish, prepare
from anfgrad.compiler.program import Program
from anfgrad.compiler.room import Room, room_as_placed
from anfgrad.compiler.stages import Optimised, Partitioned, Stage
from anfgrad.ir import progress
from anfgrad.ir.analysis.cost import Costs
from anfgrad.ir.analysis.memory import MemoryModel
from anfgrad.ir.analysis.successors import updated_state
from anfgrad.ir.graph import Graph
from anfgrad.ir.source import Phase
from anfgrad.ir.types import is_array
from anfgrad.passes.recompute.problem import SMALLEST, UNLIMITED, Allowance
from anfgrad.passes.recompute.scratch import Expectation, ScratchFactors
from anfgrad.passes.recompute.segmentation import Offloaded

logger = logging.getLogger("anfgrad")

_MOST_ATTEMPTS = 6
# Once a plan fits, another is compiled only if it promises to be faster by this share, for
# each that has been compiled.
_LEAST_GAIN = 0.04
# After a plan that is over, the next aims lower by this share, again for each so far.
_MARGIN = 0.015
# A plan that the model puts at this many times another's measured size is not worth compiling.
_CLEARLY_MORE = 3
# Nearly any step can be planned in this many times less memory than it takes with no budget.
_USUAL_SAVING = 6
# An allowance within this factor of the least that the model expects is near the floor.
_NEAR = 1.2
# With offloading, the shares of the limit that are tried for a gradient's own working memory.
_OFFLOADING_SHARES = (0.75, 0.4, 0.15)
_MOST_FILLED = 0.9
_SMALLEST_OFFLOADED = SMALLEST._replace(offloaded=Offloaded.RESIDUALS_TOO)


class NoPlanFitsError(Exception):
    """`report/advice.py` turns this into the `MemoryBudgetError` that users see."""

    def __init__(self, smallest: Program, room: Room, is_cured: Callable[[], bool]) -> None:
        super().__init__(smallest, room)
        self.smallest, self.room = smallest, room
        self.is_cured_by_offloading = is_cured  # It plans again, so only the last refusal asks.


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
        self._partitioned: dict[Allowance, Partitioned] = {}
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

    def partitioned(self, allowance: Allowance) -> Partitioned:
        if allowance not in self._partitioned:
            target, costs = self.config.target, self.config.costs
            if offloads := allowance.offloaded is not Offloaded.NOTHING:
                # Transfers come only between launches, so each is worth its cost.
                costs = Costs(replace(target, launch_seconds=0))
            config = BackendConfig(
                target, costs, self._boundary, self._has_budget(allowance), offloads
            )
            self._partitioned[allowance] = partition(self.optimised(allowance), config)
        return self._partitioned[allowance]

    def program(self, allowance: Allowance) -> Program:
        if allowance not in self._programs:
            self._programs[allowance] = self._compile(allowance)
        return self._programs[allowance]

    def estimated_transfers(self, allowance: Allowance) -> Transfers:
        done, costs = self.partitioned(allowance), self.config.costs
        return estimated_transfers(done, self._boundary, costs, self.room.share, self._aim)

    def would_fit_by_offloading(self) -> bool:
        """By the model, for a step that was not allowed to."""
        if self.may_offload:
            return False
        done, boundary = self.partitioned(_SMALLEST_OFFLOADED), self._boundary
        successors = updated_state(self.prepared.graph, boundary.donated)
        host = boundary.host._replace(movable=frozenset(successors), successors=successors)
        boundary, costs = replace(boundary, host=host), self.config.costs
        transfers = estimated_transfers(done, boundary, costs, self.room.share, self._aim)
        return max(transfers.device_bytes) <= self._aim

    @property
    def may_offload(self) -> bool:
        return self._boundary.host.may_offload

    @property
    def _aim(self) -> float:
        """Transfers could fill a device to the byte, which would leave its allocator no slack."""
        return 0 if self.budget == "min" else self.room.limit * (1 if self.budget else _MOST_FILLED)

    def _has_budget(self, allowance: Allowance) -> bool:
        return self.budget is not None or allowance.size < math.inf

    def _config(self, allowance: Allowance) -> Config:
        return replace(self.config, allowance=allowance.times(1 / self.room.share))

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
        return replace(chosen, stages=tuple(stages), xla_seconds=xla_seconds)

    def _compile(self, allowance: Allowance) -> Program:
        target, costs, boundary = self.config.target, self.config.costs, self._boundary
        done, has_budget = self.partitioned(allowance), self._has_budget(allowance)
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
        offloads = allowance.offloaded is not Offloaded.NOTHING
        schedule = with_transfers(schedule, done, boundary, costs, self._aim, by_choice=offloads)
        if target.uses_host_heap:
            limit = schedule.peak_bytes if self.budget == "min" else self.budget
            schedule.keep_heap_within(math.inf if limit is None else limit)
        seconds = time.perf_counter() - start
        return Program(
            self.optimised(allowance), schedule, costs, self.budget, done.stages, seconds
        )


def compile_graph(
    graph: Graph, boundary: Boundary, cache: ExecutableCache, budget: Budget, *, fuse: bool = True
) -> Program:
    """For a step with no `parallel=`, which runs wherever its inputs are."""
    target = target_of(boundary.device())
    inputs = boundary.placed_inputs(graph).items()
    sharded = {x: s for x, s in inputs if s and is_array(x.type) and device_count(s) > 1}
    if sharded:
        shapes = ((x.type.shape, s.shard_shape(x.type.shape)) for x, s in sharded.items())
        lengths = {n for whole, part in shapes for n, m in zip(whole, part, strict=True) if n != m}
        target = target.on_mesh(max(map(device_count, sharded.values())), lengths)

    def search(config: Config, prepared: Optimised) -> Program:
        room = room_as_placed(prepared.graph, boundary, budget, sharded)
        return best_program(Attempts(prepared, config, boundary, cache, budget, room))

    room = room_as_placed(graph, boundary, budget, sharded)
    return prepare_and_search(graph, Config.of(target, fuses=fuse), budget, room, search)


def prepare_and_search(
    graph: Graph,
    config: Config,
    budget: Budget,
    room: Room,
    search: Callable[[Config, Optimised], Program],
) -> Program:
    """How attention is fused is settled before any plan, so a failure may need another start."""
    guess = SMALLEST if budget else UNLIMITED
    if budget not in (None, "min"):
        guess = Allowance(max(room.limit - room.fixed_bytes, 0) / room.share)
    prepared = prepare(graph, replace(config, allowance=guess))
    try:
        return search(config, prepared)
    except NoPlanFitsError:
        if guess == SMALLEST or not prepared.attentions:
            raise
        smallest = prepare(graph, replace(config, allowance=SMALLEST))
        if smallest.graph == prepared.graph:
            raise
        return search(config, smallest)
    except (jax.errors.JaxRuntimeError, NotImplementedError) as error:
        if not any(found.kernel for found in prepared.attentions):
            raise
        logger.warning("%s does not compile with cuDNN's attention: %s", graph.name, error)
    config = Config.of(replace(config.target, attention_kernel=None), fuses=True)
    return prepare_and_search(graph, config, budget, room, search)


def best_program(attempts: Attempts) -> Program:
    found = _with_offloading(attempts) if attempts.may_offload else _on_the_device(attempts)
    if found.peak_bytes > attempts.room.limit:
        raise NoPlanFitsError(found, attempts.room, attempts.would_fit_by_offloading)
    return attempts.with_all_times(found)


def _on_the_device(attempts: Attempts) -> Program:
    if attempts.budget == "min":
        return smallest_program(attempts)
    return _within_limit(attempts) if attempts.budget else _with_no_budget(attempts)


def _with_offloading(attempts: Attempts) -> Program:
    """Some allowances are ranked by the model, with their transfers, and compiled in that order."""
    room, fitting = attempts.room, None
    if attempts.budget == "min":
        return attempts.program(_SMALLEST_OFFLOADED)
    if room.fixed_bytes < room.limit:
        fitting = _on_the_device(attempts)
        if fitting.peak_bytes <= room.limit and fitting.optimised.plan.is_fastest:
            return fitting
        fitting = fitting if fitting.peak_bytes <= room.limit else None
    factors, ranked = ScratchFactors(attempts.config.target.scratch_factor), []
    kinds = Offloaded.GRADIENTS, Offloaded.RESIDUALS_TOO
    for share, kind in itertools.product(_OFFLOADING_SHARES, kinds):
        transfers = attempts.estimated_transfers(
            allowance := Allowance(share * room.limit, factors, kind)
        )
        seconds = sum(transfers.usage.seconds) + transfers.exposed_seconds()
        if max(transfers.device_bytes) <= room.limit:
            ranked.append((seconds * attempts.config.target.devices, allowance))
    for seconds, allowance in sorted(ranked, key=lambda entry: entry[0]):
        if fitting and fitting.seconds <= seconds * (1 + _LEAST_GAIN):
            break
        if (program := attempts.program(allowance)).peak_bytes <= room.limit:
            return min(filter(None, (fitting, program)), key=lambda each: each.seconds)
    return fitting or attempts.program(_SMALLEST_OFFLOADED)


def smallest_program(attempts: Attempts) -> Program:
    """On a small step, fences and thin slices can cost more memory than they save."""
    smallest = attempts.program(SMALLEST)
    working = smallest.peak_bytes - attempts.room.fixed_bytes
    if _unplanned_bytes(attempts) > _CLEARLY_MORE * max(working, 0):
        return smallest
    return min(attempts.program(UNLIMITED), smallest, key=lambda program: program.peak_bytes)


def _unplanned_bytes(attempts: Attempts) -> float:
    """The working memory of the fastest plan, by the model."""
    graph = attempts.optimised(UNLIMITED).graph
    return attempts.room.share * MemoryModel(attempts.config.target).of_graph(graph)


def _is_near_the_floor(attempts: Attempts, allowance: Allowance) -> bool:
    """Then any other plan is likely to be over, and the smallest is the one to measure first."""
    if _USUAL_SAVING * allowance.size > _unplanned_bytes(attempts):
        return False
    least = attempts.room.share * attempts.planned(SMALLEST).plan.peak
    return allowance.size < _NEAR * allowance.factors.usual * least


def _with_no_budget(attempts: Attempts) -> Program:
    limit = attempts.room.limit
    # Far past the limit, XLA may fail even to compile.
    is_worth_trying = limit == math.inf or _unplanned_bytes(attempts) <= 2 * limit
    if is_worth_trying and attempts.program(UNLIMITED).peak_bytes <= limit:
        return attempts.program(UNLIMITED)
    logger.warning(
        "%s does not fit in the device's %s of free memory, so it is planned to recompute.",
        attempts.prepared.graph.name,
        show_bytes(limit),
    )
    return _within_limit(attempts)


def _within_limit(attempts: Attempts) -> Program:
    """The fastest program found that fits, or else the smallest."""
    return _narrow_down(attempts) or smallest_program(attempts)


def _narrow_down(attempts: Attempts) -> Program | None:
    """The fastest found that fits, if any. Each measurement corrects the model."""
    room, cost = attempts.room, attempts.config.costs.of_graph
    factors = ScratchFactors(attempts.config.target.scratch_factor)
    allowance, fitting = Allowance(max(room.limit - room.fixed_bytes, 0), factors), None
    allowance = SMALLEST if _is_near_the_floor(attempts, allowance) else allowance
    for count in range(_MOST_ATTEMPTS):
        plan = attempts.planned(allowance).plan
        tried = SMALLEST if plan.gradients and plan.is_smallest else allowance
        # Planning costs far less than compiling, so the plan is costed first.
        seconds = cost(attempts.optimised(tried).graph)[0]
        if fitting and seconds * (1 + _LEAST_GAIN * count) >= fitting.seconds:
            break
        program = attempts.program(tried)
        plan, fits = program.optimised.plan, program.peak_bytes <= room.limit
        fitting = program if fits else fitting
        if plan.is_fastest if fits else plan.is_smallest:
            break
        allowance = _corrected(tried, program, room).times(1 if fits else 1 - _MARGIN * (count + 1))
        # The smallest plan is made with no factor at all.
        allowance = allowance._replace(factors=replace(allowance.factors, usual=factors.usual))
    return fitting


def _corrected(allowance: Allowance, program: Program, room: Room) -> Allowance:
    """Each segment's launches correct its own scratch space. What is left moves the allowance."""
    aim, measured = max(room.limit - room.fixed_bytes, 0), program.peak_bytes - room.fixed_bytes
    modelled = program.optimised.plan.peak * room.share or allowance.size
    found = []
    for launch, before, during in program.schedule.bytes_around_each_launch():
        if (source := launch.part.source) and isinstance(
            expected := source.expectation, Expectation
        ):
            is_backward = Phase.BACKWARD in (source.phase, source.jax_pass)
            scratch = expected.measured_scratch(
                (during - before) / room.share, is_backward=is_backward
            )
            assumed = expected.scratch * allowance.factors.of(expected.segment, expected.choice)
            found.append((expected, scratch, (scratch - assumed) * (during == program.peak_bytes)))
    if len(found) > 2:  # Or else one launch holds several segments.
        modelled += room.share * max((error for *_, error in found), key=abs)
        allowance = allowance._replace(factors=allowance.factors.corrected(x[:2] for x in found))
    if measured <= aim:
        return allowance._replace(size=max(allowance.size, modelled + aim - measured))
    # It may be an error of scale, or something that the model leaves out.
    size = max(modelled + aim - measured, modelled * aim / measured)
    return allowance._replace(size=min(size, allowance.size))
