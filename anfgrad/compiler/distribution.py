"""Chooses a strategy for a mesh, together with the recompute plan."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

from jax.sharding import NamedSharding, Sharding

from anfgrad.backend_xla.boundary import Boundary
from anfgrad.backend_xla.executables import ExecutableCache
from anfgrad.backend_xla.shardings import committed_sharding, constraint
from anfgrad.backend_xla.targets import target_of
from anfgrad.compiler.attempts import Attempts
from anfgrad.compiler.budget import Budget, show_bytes
from anfgrad.compiler.pipeline import Config, optimise
from anfgrad.compiler.program import Distribution, Program
from anfgrad.compiler.room import room_as_placed, room_on_mesh
from anfgrad.compiler.search import (
    NoPlanFitsError,
    best_program,
    prepare_and_search,
    smallest_program,
)
from anfgrad.compiler.stages import Optimised
from anfgrad.ir.errors import MemoryBudgetError, refuse
from anfgrad.ir.graph import Atom, Graph
from anfgrad.ir.source import here
from anfgrad.ir.target import Target
from anfgrad.ir.types import TOKEN
from anfgrad.parallel import Parallel
from anfgrad.passes.parallel.dimensions import Dimensions
from anfgrad.passes.parallel.sharding_plan import (
    ShardingPlan,
    Strategy,
    estimated_seconds,
    plan_shardings,
    read_spec,
)

# A strategy whose estimate is within this share of the best so far is not worth compiling.
_TOO_CLOSE_TO_TELL = 0.05


def compile_on_mesh(
    graph: Graph,
    boundary: Boundary,
    cache: ExecutableCache,
    budget: Budget,
    parallel: Parallel,
    batch: Mapping[int, tuple[int, str]],
    *,
    fuse: bool,
) -> Program:
    """`batch` gives the batch axis and the name of those inputs that have one, by position."""
    target = dataclasses.replace(target_of(boundary.device()), chunk_bytes=math.inf)
    # The choice of shardings cannot see through a fused kernel.
    target = dataclasses.replace(target.on_mesh(parallel.auto_mesh.size, ()), attention_kernel=None)
    search = functools.partial(_best_strategy, boundary, cache, budget, parallel, batch)
    room = room_as_placed(graph, boundary, budget, {})
    return prepare_and_search(graph, Config.of(target, fuses=fuse), budget, room, search)


def _best_strategy(
    boundary: Boundary,
    cache: ExecutableCache,
    budget: Budget,
    parallel: Parallel,
    batch: Mapping[int, tuple[int, str]],
    config: Config,
    prepared: Optimised,
) -> Program:
    target = config.target
    unplanned = optimise(prepared, config).graph
    dimensions = Dimensions(unplanned)
    params = [param for param in prepared.graph.params if param.type is not TOKEN]
    given: list[tuple[Atom, Sharding | None]] = [*zip(params, boundary.in_shardings, strict=True)]
    given += [
        (x, constraint(committed_sharding(x.value), parallel.auto_mesh)) for x in unplanned.arrays
    ]
    asked = {
        x: read_spec(s.spec, len(x.type.shape)) for x, s in given if isinstance(s, NamedSharding)
    }
    batch_axes: dict[Atom, int] = {params[i]: axis for i, (axis, _) in batch.items()}
    lengths = {name: params[i].type.shape[axis] for i, (axis, name) in batch.items()}
    bucket_bytes = target.bucket_bytes if parallel.bucket_bytes is None else parallel.bucket_bytes
    plans = [
        plan_shardings(dimensions, strategy, batch_axes, asked, bucket_bytes)
        for strategy in _that_divide(parallel.candidates(), lengths)
    ]

    def seconds(plan: ShardingPlan, planned: Graph) -> float:
        return estimated_seconds(plan, dimensions, config.costs.of_graph(planned)[0], target)

    def attempts_under(plan: ShardingPlan) -> Attempts:
        own = Config.of(_target_for(plan, dimensions, boundary), sharding_plan=plan)
        room = room_on_mesh(prepared.graph, boundary, budget, plan)
        return Attempts(prepared, own, boundary, cache, budget, room)

    attempts = {plan: attempts_under(plan) for plan in plans}
    # Recomputation only adds time, and working memory only adds bytes, so these bound the results.
    least = {
        plan: own.room.fixed_bytes if budget == "min" else seconds(plan, unplanned)
        for plan, own in attempts.items()
    }
    with_room = [plan for plan, own in attempts.items() if own.room.fixed_bytes <= own.room.limit]
    with_room = list(attempts) if boundary.host.may_offload and not with_room else with_room
    best: tuple[float, ShardingPlan, Program] | None = None
    refusals = []
    for plan in sorted(with_room, key=least.__getitem__):
        if best is not None and best[0] <= (1 + _TOO_CLOSE_TO_TELL) * least[plan]:
            break
        try:
            program = best_program(attempts[plan])
        except NoPlanFitsError as refusal:
            refusals.append(refusal)
            continue
        cost = program.peak_bytes if budget == "min" else seconds(plan, program.unsharded_graph)
        if best is None or cost < best[0]:
            best = cost, plan, program
    if best is None:
        raise min(refusals, key=lambda e: e.smallest.peak_bytes, default=None) or _no_room(attempts)
    return _described(*best[1:])


def _that_divide(strategies: Sequence[Strategy], lengths: Mapping[str, int]) -> list[Strategy]:
    def misfit(strategy: Strategy) -> str | None:
        parts = strategy.count(strategy.batch)
        return next((name for name, length in lengths.items() if length % parts), None)

    splitting = [strategy for strategy in strategies if strategy.batch]
    # Falling back on tensor parallelism alone would hide a ragged batch.
    if splitting and all(map(misfit, splitting)):
        strategy = min(splitting, key=lambda s: s.count(s.batch))
        name, parts = misfit(strategy) or "", strategy.count(strategy.batch)
        refuse(
            f"the batch of `{name}` has {lengths[name]} examples, which do not divide among "
            f"{parts} devices.",
            f'Make it a multiple of {parts}, pad it with `pad=`, or use the strategy "tensor".',
        )
    return [strategy for strategy in strategies if not misfit(strategy)]


def _target_for(plan: ShardingPlan, dimensions: Dimensions, boundary: Boundary) -> Target:
    lengths = (n for split in plan.split_dimensions(dimensions) for n in dimensions.lengths(split))
    return target_of(boundary.device()).on_mesh(plan.strategy.mesh.size, lengths)


def _no_room(attempts: Mapping[ShardingPlan, Attempts]) -> MemoryBudgetError:
    plan = min(attempts, key=lambda plan: attempts[plan].room.fixed_bytes)
    room, smallest = attempts[plan].room, smallest_program(attempts[plan]).peak_bytes
    advice = "more devices" if plan.strategy.axes("fsdp") else 'the strategy "fsdp" or "auto"'
    return MemoryBudgetError(
        f"{here()}: the mesh has no room for the weights. Under {plan.strategy}, the step's "
        f"inputs and results alone take {show_bytes(room.fixed_bytes)} on each device, which has "
        f"{show_bytes(room.limit)}. Donate the weights and the optimizer state, use {advice}, "
        f"pass `offload=True`, or give each device {show_bytes(smallest)} ({smallest} bytes).",
        smallest,
    )


def _described(plan: ShardingPlan, program: Program) -> Program:
    strategy = plan.strategy
    state = [x for x in plan.stored if x not in plan.batch_axes]
    distribution = Distribution(
        dict(zip(strategy.mesh.axis_names, strategy.roles, strict=True)),
        sum(map(plan.bytes_on_a_device, state)),
        list(program.optimised.buckets),
        str(strategy),
        program.schedule,
    )
    return dataclasses.replace(program, distribution=distribution)
