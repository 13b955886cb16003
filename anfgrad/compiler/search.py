"""The one loop across the folders: plan, partition, compile, measure, and plan again."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from anfgrad.backend_xla.absent import is_absent
from anfgrad.backend_xla.build import Boundary, build_schedule
from anfgrad.backend_xla.device import capacity_bytes, free_bytes
from anfgrad.backend_xla.kernels import KernelCache
from anfgrad.backend_xla.schedule import Schedule, shard_bytes
from anfgrad.backend_xla.targets import target_of
from anfgrad.compiler.budget import Budget, show_bytes
from anfgrad.ir import progress
from anfgrad.ir.analysis.cost import Costs, total_bytes
from anfgrad.ir.analysis.memory import MemoryModel
from anfgrad.ir.carrier import with_tokens, without_tokens
from anfgrad.ir.errors import MemoryBudgetError
from anfgrad.ir.evaluator import Interpreter, with_weak_type
from anfgrad.ir.graph import Atom, Graph, selected
from anfgrad.ir.types import TOKEN, is_array, nbytes
from anfgrad.passes.chunk import Chunked
from anfgrad.passes.pipeline import Context, Stage, complete, optimise, prepare
from anfgrad.passes.recompute.planner import Plan
from anfgrad.report.advice import budget_advice
from anfgrad.tracer.context import settings

logger = logging.getLogger("anfgrad")

_MOST_ATTEMPTS = 6
# Once a plan fits, another is compiled only if it promises to be faster by this share.
_LEAST_GAIN = 0.03
# A plan that the model puts over the budget by this share may yet fit.
_MODEL_ERROR = 0.03


@dataclass(frozen=True)
class Program:
    graph: Graph  # As the passes left it.
    schedule: Schedule
    peak_bytes: int
    plan: Plan
    chunked: list[Chunked]
    buckets: list[int]
    costs: Costs
    stages: list[Stage]
    xla_seconds: float  # Of every attempt.
    budget: Budget
    distribution: Any = None

    @property
    def seconds(self) -> float:
        """Of one step, by the cost model."""
        return self.costs.of_graph(self.graph)[0]


def compile_graph(graph: Graph, boundary: Boundary, cache: KernelCache, budget: Budget) -> Program:
    target = target_of(boundary.device())
    if split := _split_inputs(graph, boundary):
        shapes = (
            (x.type.shape, sharding.shard_shape(x.type.shape)) for x, sharding in split.items()
        )
        lengths = {n for whole, part in shapes for n, m in zip(whole, part, strict=True) if n != m}
        target = target.on_mesh(max(s.num_devices for s in split.values()), lengths)
    context = Context(target)
    return Search(prepare(graph, context), context, boundary, cache, budget).best()


def _split_inputs(graph: Graph, boundary: Boundary) -> dict[Atom, Any]:
    """The arguments and captured arrays that lie on several devices, with their shardings."""
    return {
        x: sharding
        for x, sharding in boundary.placed_inputs(graph).items()
        if is_array(x.type) and getattr(sharding, "num_devices", 1) > 1
    }


class Search:
    """The planner's model of memory is only a guide, so each plan is compiled and measured.

    Bytes here are those of one device.
    """

    def __init__(
        self,
        prepared: Graph,
        context: Context,
        boundary: Boundary,
        cache: KernelCache,
        budget: Budget,
    ) -> None:
        self.prepared, self.context, self.first_stages = prepared, context, context.stages
        self.boundary, self.cache, self.budget = boundary, cache, budget
        self.attempts: dict[float, Program] = {}  # These also keep their executables in the cache.
        self.latest: tuple[float, Graph] | None = None
        self.xla_seconds = 0.0
        layout, params = context.layout, [x for x in prepared.params if x.type is not TOKEN]
        inputs: tuple[Atom, ...] = (*params, *prepared.arrays)
        split = _split_inputs(prepared, boundary)
        # The planner sees whole arrays, of which each device has this share.
        if layout:
            input_bytes = sum(map(layout.bytes_on_a_device, inputs))
            self.share = layout.share_of_activations
        else:
            input_bytes = sum(shard_bytes(x, split.get(x)) for x in inputs)
            # XLA chooses how values are split. Hope for the best, which is then measured.
            shares = (
                shard_bytes(x, s) / nbytes(x.type) for x, s in split.items() if nbytes(x.type)
            )
            self.share = min(shares, default=1.0)
        # Results are mostly the new state, and so are split as the inputs are.
        results = total_bytes(set(prepared.outputs).difference(params))
        results -= total_bytes(selected(params, boundary.donated))
        self.fixed_bytes = input_bytes + max(0, results) * input_bytes // (total_bytes(inputs) or 1)
        device = boundary.device()
        self.limit: float = math.inf
        if isinstance(budget, int):
            self.limit = budget
        elif budget is None and (layout or split):
            # Every process has to plan alike, whatever its devices hold just now.
            self.limit = capacity_bytes(device)
        elif budget is None:
            are_there = not is_absent(device)  # Then the arguments are not in its free memory.
            self.limit = free_bytes(device) + input_bytes * are_there

    def has_room_for_inputs(self) -> bool:
        return self.fixed_bytes <= self.limit

    def best(self) -> Program:
        if self.budget == "min":
            return self.smallest()
        if self.budget is not None:
            return self.fit(self.budget)
        if self.limit == math.inf:
            return self.attempt(math.inf)
        # Far past the limit, XLA may fail even to compile.
        optimised = self.optimise(math.inf)
        modelled = MemoryModel(self.context.costs.target).of_graph(optimised)
        if self.share * modelled <= 2 * self.limit:
            fastest = self.build(optimised, has_budget=False)
            if fastest.peak_bytes <= self.limit:
                return fastest
        logger.warning(
            "%s does not fit in the device's %s of free memory, so it is planned to recompute.",
            self.prepared.name,
            show_bytes(self.limit),
        )
        return self.fit(int(self.limit))

    def optimise(self, allowance: float) -> Graph:
        """The context then describes this graph, until the next call with another allowance."""
        if self.latest is not None and self.latest[0] == allowance:
            return self.latest[1]
        progress.note("planning" if allowance < math.inf else "differentiating")
        earlier = sum(stage.seconds for stage in self.context.stages[len(self.first_stages) :])
        self.context.stages = list(self.first_stages)
        if earlier:
            self.context.stages.append(Stage("recompute.earlier_plans", earlier, self.prepared))
        self.context.start_plan(allowance / self.share)
        self.latest = allowance, complete(self.prepared, self.context)
        return self.latest[1]

    def build(self, graph: Graph, *, has_budget: bool) -> Program:
        context, start = self.context, time.perf_counter()
        shardings = context.placement.shardings
        schedule = build_schedule(
            graph, self.boundary, shardings, context.costs, self.cache, has_budget=has_budget
        )
        if self.budget is not None and context.costs.target.uses_host_heap:
            schedule.keep_heap_within(schedule.peak_bytes if self.budget == "min" else self.limit)
        self.xla_seconds += time.perf_counter() - start
        return Program(
            graph,
            schedule,
            schedule.peak_bytes,
            context.plan,
            context.chunked,
            context.placement.buckets,
            context.costs,
            context.stages,
            self.xla_seconds,
            self.budget,
        )

    def attempt(self, allowance: float) -> Program:
        if allowance not in self.attempts:
            is_free = self.budget is None and allowance == math.inf
            self.attempts[allowance] = self.build(self.optimise(allowance), has_budget=not is_free)
        return self.attempts[allowance]

    def smallest(self) -> Program:
        """On a small step, fences and thin slices can cost more than they save."""
        return min(map(self.attempt, (math.inf, 1, 0)), key=lambda p: p.peak_bytes)

    def _may_gain(self, fitting: Program, allowance: float, unreached: float) -> bool:
        """Whether the plan for `allowance` is worth compiling, which costs far more than it."""
        worthwhile = fitting.seconds / (1 + _LEAST_GAIN)
        costs = self.context.costs
        return unreached < worthwhile and costs.of_graph(self.optimise(allowance))[0] < worthwhile

    def fit(self, budget: int) -> Program:
        """Each measurement corrects the allowance, between what has fitted and what has not."""
        fixed = self.fixed_bytes
        allowance: float = max(budget - fixed, 0)
        fitting, enough = None, 0.0
        too_much, unreached = math.inf, 0.0  # The least that was over, and that plan's seconds.
        for count in range(1, _MOST_ATTEMPTS + 1):
            program = self.attempt(allowance)
            plan, spare = program.plan, budget - program.peak_bytes
            used = plan.peak * self.share or allowance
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
                scaled = used * (budget - fixed) / max(program.peak_bytes - fixed, 1)
                allowance = max(min(scaled, used) * margin, (used + spare) * margin, 0)
                allowance = max(allowance, (enough + too_much) / 2) if fitting else allowance
            if fitting and not self._may_gain(fitting, allowance, unreached):
                allowance *= 1 + _MODEL_ERROR
                if too_much < math.inf or not self._may_gain(fitting, allowance, unreached):
                    break
        if fitting is None:
            fitting = self.attempt(0)
        if fitting.peak_bytes > budget:
            fitting = self.smallest()
        if fitting.peak_bytes > budget:
            least, is_asked = fitting.peak_bytes, self.budget is not None
            message = budget_advice(
                fitting.graph, fitting.costs, budget, least, fixed, is_asked=is_asked
            )
            raise MemoryBudgetError(message, least)
        return dataclasses.replace(fitting, xla_seconds=self.xla_seconds)


def compile_eager(graph: Graph, shardings: Sequence[Any]) -> Schedule:
    """For one of our transforms that is called outside `compile`."""
    types = [type for type in graph.output_types if type is not TOKEN]
    unplaced = [None] * len(types)
    boundary = Boundary([False] * len(shardings), shardings, types, unplaced, {}, settings())
    schedule = compile_graph(graph, boundary, KernelCache(), None).schedule
    schedule.load()
    return schedule


def interpret_graph(graph: Graph, boundary: Boundary) -> Callable[[Sequence[Any]], Sequence[Any]]:
    optimised = optimise(graph, Context(target_of(boundary.device())))

    def run(arrays: Sequence[Any]) -> list[Any]:
        results = Interpreter().run(optimised, with_tokens(arrays, optimised.param_types))
        arrays = [jnp.asarray(result) for result in without_tokens(results)]
        return list(map(with_weak_type, arrays, boundary.result_types))

    return run
