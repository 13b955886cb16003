"""A prepared step's plans and programs, each made once for its allowance."""

import math
import time
from dataclasses import replace

from anfgrad.backend_xla.boundary import Boundary
from anfgrad.backend_xla.build import build_schedule
from anfgrad.backend_xla.executables import ExecutableCache
from anfgrad.backend_xla.offload.transfers import Transfers
from anfgrad.compiler.budget import Budget
from anfgrad.compiler.offloading import estimated_transfers, with_transfers
from anfgrad.compiler.partitioning import BackendConfig, partition
from anfgrad.compiler.pipeline import Config, differentiate, finish
from anfgrad.compiler.program import Program
from anfgrad.compiler.room import Room
from anfgrad.compiler.stages import Optimised, Partitioned, Stage
from anfgrad.ir import progress
from anfgrad.ir.analysis.cost import Costs
from anfgrad.ir.analysis.successors import updated_state
from anfgrad.passes.recompute.problem import SMALLEST, Allowance
from anfgrad.passes.recompute.segmentation import Offloaded

SMALLEST_OFFLOADED = SMALLEST._replace(offloaded=Offloaded.RESIDUALS_TOO)
_MOST_FILLED = 0.9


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
        done, boundary = self.partitioned(SMALLEST_OFFLOADED), self._boundary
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
