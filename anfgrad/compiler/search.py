"""The search for the fastest plan that fits: plan, compile, measure, and plan again.

The planner's model of memory is only a guide, so XLA's analysis of each plan corrects the model
for the next. Bytes here are those of one device.
"""

import itertools
import logging
import math
from collections.abc import Callable
from dataclasses import replace

import jax

from anfgrad.backend_xla.boundary import Boundary
from anfgrad.backend_xla.executables import ExecutableCache
from anfgrad.backend_xla.shardings import device_count
from anfgrad.backend_xla.targets import target_of
from anfgrad.compiler.attempts import SMALLEST_OFFLOADED, Attempts
from anfgrad.compiler.budget import Budget, show_bytes
from anfgrad.compiler.pipeline import Config, prepare
from anfgrad.compiler.program import Program
from anfgrad.compiler.room import Room, room_as_placed
from anfgrad.compiler.stages import Optimised
from anfgrad.ir.analysis.memory import MemoryModel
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


class NoPlanFitsError(Exception):
    """`report/advice.py` turns this into the `MemoryBudgetError` that users see."""

    def __init__(self, smallest: Program, room: Room, is_cured: Callable[[], bool]) -> None:
        super().__init__(smallest, room)
        self.smallest, self.room = smallest, room
        self.is_cured_by_offloading = is_cured  # It plans again, so only the last refusal asks.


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
        return attempts.program(SMALLEST_OFFLOADED)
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
    return fitting or attempts.program(SMALLEST_OFFLOADED)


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
