"""The pipeline: every pass, in named groups, in the order in which they run."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from anfgrad.ad.differentiator import Differentiator
from anfgrad.ad.expand import expand_innermost
from anfgrad.backend_xla.boundary import Boundary
from anfgrad.backend_xla.donation import with_donations
from anfgrad.backend_xla.joining import bundled, keeps_device_busy, with_followers_joined
from anfgrad.backend_xla.partition import Body, is_worth_repeating, split, whole
from anfgrad.backend_xla.placement import Placement
from anfgrad.backend_xla.rewrites.cpu_convolutions import with_fast_convolutions
from anfgrad.backend_xla.rewrites.cpu_padding import without_negative_padding
from anfgrad.backend_xla.rewrites.cpu_products import with_fast_products
from anfgrad.backend_xla.rewrites.fences import (
    fence_in_sequence,
    fence_long_chains,
    without_entry_fence,
)
from anfgrad.backend_xla.rewrites.results import with_own_results
from anfgrad.compiler.stages import Group, Optimised, Partitioned, run
from anfgrad.ir import effects, ops
from anfgrad.ir.analysis.cost import Costs
from anfgrad.ir.graph import Graph, Node, types_of
from anfgrad.ir.target import Target
from anfgrad.ir.types import TOKEN
from anfgrad.passes.chunk import chunk
from anfgrad.passes.closures import lift_closures
from anfgrad.passes.finalise import finalise, validate
from anfgrad.passes.group import group_updates, in_loops_too, open_lone_calls
from anfgrad.passes.host_loops import with_host_loops
from anfgrad.passes.interfaces import prune, specialise_constants
from anfgrad.passes.narrow import narrow_results
from anfgrad.passes.outline import outline, settle_custom_rules
from anfgrad.passes.parallel import distribute
from anfgrad.passes.parallel.sharding_plan import ShardingPlan
from anfgrad.passes.parallel.starts import with_clamped_starts
from anfgrad.passes.parallel.windows import with_whole_windows
from anfgrad.passes.products import put_batch_axes_first
from anfgrad.passes.rebuild import rebuild_where_read
from anfgrad.passes.recompute.min_cut import ResidualChooser
from anfgrad.passes.recompute.planner import Planner
from anfgrad.passes.recompute.problem import CHUNK_SHARES, UNLIMITED, Allowance
from anfgrad.passes.simplify import REWRITES, simplify
from anfgrad.passes.softmax import join_softmaxes
from anfgrad.passes.stacks.in_place import with_rows_in_place
from anfgrad.passes.stacks.unroll import unroll_layers
from anfgrad.passes.tied import scatter_into_sums


@dataclass(frozen=True)
class Config:
    """What the passes are given. The costs and the planner only remember their own answers."""

    target: Target
    costs: Costs
    planner: Planner
    allowance: Allowance = UNLIMITED
    sharding_plan: ShardingPlan | None = None
    final: bool = True  # False if an outer JAX transform may still differentiate the result.

    @classmethod
    def of(cls, target: Target, **settings: Any) -> Self:
        costs, fences_cells = Costs(target), target.needs_strict_fences
        differentiator = Differentiator(ResidualChooser(costs), REWRITES, fences_cells=fences_cells)
        return cls(target, costs, Planner(differentiator, costs), **settings)


@dataclass(frozen=True)
class BackendConfig:
    target: Target
    costs: Costs
    boundary: Boundary
    has_budget: bool


def _plan(step: Optimised, c: Config) -> Optimised:
    graph, plan = c.planner.plan(step.graph, c.allowance)
    return replace(step, graph=graph, plan=step.plan.merged(plan))


def _unroll(step: Optimised, c: Config) -> Graph:
    """On a mesh, a step's layers might not be launched apart."""
    if c.allowance.size == math.inf or c.sharding_plan or c.target.sharded_lengths:
        return step.graph
    return unroll_layers(step.graph, c.costs, c.allowance.size * max(CHUNK_SHARES))


def _rebuild(step: Optimised, c: Config) -> Graph:
    if c.allowance.size == math.inf:
        return step.graph
    limit = max(c.allowance.size * min(CHUNK_SHARES), c.target.smallest_chunk_bytes)
    return rebuild_where_read(step.graph, limit)


def _plan_jax_gradients(step: Optimised, c: Config) -> Optimised:
    graph, plan = c.planner.plan_jax_gradients(step.graph, c.allowance)
    return replace(step, graph=graph, plan=plan)


def _plan_slices(step: Optimised, c: Config) -> Optimised:
    plan = step.plan if step.plan.gradients else c.planner.plan_slices(step.graph, c.allowance)
    return replace(step, plan=plan)


def _chunk(step: Optimised, c: Config) -> Optimised:
    limit = min(step.plan.chunk_bytes, c.target.chunk_bytes)
    graph, chunked = chunk(step.graph, limit, c.target.sharded_lengths)
    return replace(step, graph=graph, chunked=chunked)


def _distribute(step: Optimised, c: Config) -> Optimised:
    if c.sharding_plan is None:
        return step
    graph, shardings, buckets = distribute(step.graph, c.sharding_plan)
    return replace(
        step, graph=graph, unsharded=step.graph, shardings=shardings, buckets=(*buckets,)
    )


def _whole_windows(step: Optimised, c: Config) -> Graph:
    plan = c.sharding_plan
    return step.graph if plan is None else with_whole_windows(step.graph, plan.strategy.mesh)


def _fence_long_chains(step: Optimised, c: BackendConfig) -> Optimised:
    graph, shardings = fence_long_chains(step.graph, c.target), dict(step.shardings)
    for node in (node for node in graph.nodes if isinstance(node.op, ops.Fence)):
        pairs = zip(node.inputs, node.outputs, strict=True)
        shardings |= {y: shardings[x] for x, y in pairs if x in shardings and y not in shardings}
    return replace(step, graph=graph, shardings=shardings)


def _own_results(step: Optimised, c: BackendConfig) -> Optimised:
    graph = with_own_results(step.graph, c.boundary)
    old = (atom for atom in step.graph.outputs if atom.type is not TOKEN)
    copies = {y: step.shardings[x] for x, y in zip(old, graph.outputs) if x in step.shardings}
    return replace(step, graph=graph, shardings={**step.shardings, **copies})


def _host_loops(step: Optimised, c: BackendConfig) -> Graph:
    graph = step.graph
    if ops.Scan not in graph.features or not _may_repeat(
        graph, Placement.of(graph, c.boundary, step.shardings)
    ):
        return graph
    is_launched = partial(is_worth_repeating, costs=c.costs, has_budget=c.has_budget)
    return with_host_loops(graph, is_launched, c.boundary.donated_params(graph))


def _rows_in_place(step: Optimised, c: BackendConfig) -> Graph:
    if not Placement.of(step.graph, c.boundary, step.shardings).is_on_one_device:
        return step.graph
    return with_rows_in_place(step.graph, c.boundary.donated_params(step.graph))


def _may_repeat(graph: Graph, placement: Placement) -> bool:
    """The values within a loop have no shardings, which launches on a mesh would need."""
    return (
        placement.is_on_one_device
        and placement.may_split
        and effects.UNPORTABLE not in graph.features
    )


def _split(step: Partitioned, c: BackendConfig) -> Partitioned:
    def body_of(node: Node) -> Body | None:
        if not (
            _may_repeat(step.step, step.placement)
            and is_worth_repeating(node, c.costs, c.has_budget)
        ):
            return None
        op = node.op
        assert isinstance(op, ops.Scan)
        consts, carries, _ = op.split_inputs(op.graph.params)
        trip = op.graph.with_params([*carries, *consts])
        boundary = c.boundary.of_a_trip(trip, types_of(node.outputs), step.placement.default)
        done = partition(Optimised(trip), replace(c, boundary=boundary))
        return Body(done.step, done.parts, op.length) if len(done.parts) > 1 else None

    if not step.placement.may_split:
        return step.with_parts(whole(step.step))
    return step.with_parts(split(step.step, c.costs, c.has_budget, body_of))


def _drop_entry_fences(step: Partitioned, c: BackendConfig) -> Partitioned:
    applies = len(step.parts) > 1 and not c.target.needs_strict_fences
    return step.map_parts(lambda graph, _: without_entry_fence(graph)) if applies else step


def _join(step: Partitioned, c: BackendConfig) -> Partitioned:
    # Joining would hide the shardings between two parts. Under a scheduler that ignores memory, as
    # the CPU's does, it would also hold more at once.
    if step.placement.is_planned or (c.has_budget and c.target.needs_strict_fences):
        return step
    may_copy = c.target.launches_overlap_work
    return step.with_parts(with_followers_joined(step.parts, step.step.outputs, may_copy=may_copy))


def _bundle(step: Partitioned, c: BackendConfig) -> Partitioned:
    """If the host cannot launch the parts fast enough, even in bundles, the step is one launch."""
    if not c.target.launches_overlap_work or keeps_device_busy(step.parts, c.costs):
        return step
    parts = None
    if not step.placement.is_planned:
        parts = bundled(step.parts, step.step.outputs, c.costs, fenced=c.has_budget)
    return step.with_parts(parts or whole(step.step))


def _donate(step: Partitioned, c: BackendConfig) -> Partitioned:
    donated = c.boundary.donated
    return step.with_parts(with_donations(step.parts, step.step, donated, step.placement, c.target))


# Each pass takes the step so far, `s`, and its config, `c`.
OUTLINE = Group[Optimised, Config](
    "outline",
    {
        "custom_rules": lambda s, _: settle_custom_rules(s.graph),
        "repeats": lambda s, c: outline(s.graph, c.costs),
        "softmaxes": lambda s, c: join_softmaxes(s.graph, c.target),
        "products": lambda s, c: s if c.target.needs_cpu_forms else put_batch_axes_first(s.graph),
    },
    when=lambda c: c.final,
)
OPT_A = Group[Optimised, Config](
    "opt_a",
    {
        "specialise": lambda s, _: specialise_constants(s.graph),
        "simplify": lambda s, _: simplify(s.graph),
        "prune": lambda s, _: prune(s.graph),
    },
    to_fixpoint=True,
)
RECOVER = Group[Optimised, Config](
    "recompute",
    {"unroll": _unroll, "rebuild": _rebuild, "jax_gradients": _plan_jax_gradients},
    when=lambda c: c.final,
)
RECOMPUTE = Group[Optimised, Config]("recompute", {"plan": _plan}, when=lambda c: c.final)
EXPAND = Group[Optimised, Config](
    "expand", {"j": lambda s, c: expand_innermost(s.graph, c.planner.differentiator)}
)
OPT_B = Group[Optimised, Config](
    "opt_b",
    {
        "finalise": lambda s, _: finalise(s.graph),
        "prune": lambda s, _: prune(s.graph),
        "open_calls": lambda s, _: in_loops_too(open_lone_calls, s.graph),
    },
)
GROUP = Group[Optimised, Config](
    "group",
    {
        "tied": lambda s, _: in_loops_too(scatter_into_sums, s.graph),
        "narrow_results": lambda s, _: in_loops_too(narrow_results, s.graph),
        "updates": lambda s, _: in_loops_too(group_updates, s.graph),
        "specialise": lambda s, _: specialise_constants(s.graph),
    },
)
CHUNK = Group[Optimised, Config](
    "chunk",
    {
        "plan_slices": _plan_slices,
        "slices": _chunk,
        "lift_closures": lambda s, _: lift_closures(s.graph),
    },
)
# Before `parallel`, which hides some convolutions within `shard_map`s.
CPU_PADDING = Group[Optimised, Config](
    "chunk",
    {"cpu_padding": lambda s, _: without_negative_padding(s.graph)},
    when=lambda c: c.target.misreads_negative_padding,
)
PARALLEL = Group[Optimised, Config](
    "parallel",
    {
        "distribute": _distribute,
        "whole_windows": _whole_windows,
        "clamp_starts": lambda s, c: with_clamped_starts(s.graph) if c.sharding_plan else s,
    },
)
# The first passes of `partition` still see one graph.
BEFORE_SPLIT = Group[Optimised, BackendConfig](
    "partition",
    {
        "fence_long_chains": _fence_long_chains,
        "rows_in_place": _rows_in_place,
        "host_loops": _host_loops,
        "own_results": _own_results,
    },
)
PARTITION = Group[Partitioned, BackendConfig](
    "partition",
    {
        "split": _split,
        "drop_entry_fences": _drop_entry_fences,
        "join": _join,
        "bundle": _bundle,
        "donate": _donate,
    },
)
STRICT_FENCES = Group[Partitioned, BackendConfig](
    "lower",
    {"fence_in_sequence": lambda s, _: s.map_parts(lambda graph, _: fence_in_sequence(graph))},
    when=lambda c: c.target.needs_strict_fences,
)
CPU_FORMS = Group[Partitioned, BackendConfig](
    "lower",
    {
        "cpu_products": lambda s, c: s.map_parts(partial(with_fast_products, target=c.target)),
        "cpu_convolutions": lambda s, c: s.map_parts(
            partial(with_fast_convolutions, target=c.target)
        ),
    },
    when=lambda c: c.target.needs_cpu_forms,
)
VALIDATE = Group[Partitioned, BackendConfig]("validate", {"verify": lambda s, _: validate(s.graph)})


def prepare(graph: Graph, config: Config) -> Optimised:
    """The work that no plan for memory changes."""
    return run([OUTLINE, OPT_A], Optimised(graph), config)


def differentiate(prepared: Optimised, config: Config) -> Optimised:
    """Plan and expand one level of `J` at a time. The result can be differentiated again."""
    step = run([RECOVER], prepared, config)
    if step.graph is not prepared.graph and ops.J not in step.graph.features:
        return run([OPT_A], step, config)
    while ops.J in step.graph.features:
        step = run([RECOMPUTE, EXPAND], step, config)
        step = run([OUTLINE, OPT_A] if ops.J in step.graph.features else [OPT_A], step, config)
    return step


def finish(differentiated: Optimised, config: Config) -> Optimised:
    return run([OPT_B, GROUP, CHUNK, CPU_PADDING, PARALLEL], differentiated, config)


def optimise(prepared: Optimised, config: Config) -> Optimised:
    return finish(differentiate(prepared, config), config)


def partition(optimised: Optimised, config: BackendConfig) -> Partitioned:
    """The graphs that XLA is given."""
    step = run([BEFORE_SPLIT], optimised, config)
    placement = Placement.of(step.graph, config.boundary, step.shardings)
    unsplit = Partitioned(step.graph, step.stages, step.graph, placement)
    return run([PARTITION, STRICT_FENCES, CPU_FORMS, VALIDATE], unsplit, config)
