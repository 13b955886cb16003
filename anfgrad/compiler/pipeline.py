"""The passes on a whole step, in named groups, in the order in which they run."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from anfgrad.ad.differentiator import Differentiator
from anfgrad.ad.expand import expand_innermost
from anfgrad.backend_xla.rewrites.cpu_padding import without_negative_padding
from anfgrad.compiler.stages import Group, Optimised, run
from anfgrad.ir import ops
from anfgrad.ir.analysis.cost import Costs
from anfgrad.ir.graph import Graph
from anfgrad.ir.target import Target
from anfgrad.passes.attention import fuse_attention
from anfgrad.passes.chunk import chunk
from anfgrad.passes.closures import lift_closures
from anfgrad.passes.finalise import finalise
from anfgrad.passes.group import group_updates, in_loops_too, open_lone_calls
from anfgrad.passes.interfaces import prune, specialise_constants
from anfgrad.passes.microbatch import split_batches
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
from anfgrad.passes.recompute.segmentation import Offloaded
from anfgrad.passes.scan_rows import read_rows_in_place
from anfgrad.passes.simplify import REWRITES, simplify
from anfgrad.passes.softmax import join_softmaxes
from anfgrad.passes.stacks.unroll import unroll_layers
from anfgrad.passes.tied import scatter_into_sums
from anfgrad.passes.updates import with_updates_apart


@dataclass(frozen=True)
class Config:
    """What the passes are given. The costs and the planner only remember their own answers."""

    target: Target
    costs: Costs
    planner: Planner
    allowance: Allowance = UNLIMITED
    sharding_plan: ShardingPlan | None = None
    final: bool = True  # False if an outer JAX transform may still differentiate the result.
    fuses: bool = False

    @classmethod
    def of(cls, target: Target, **settings: Any) -> Self:
        costs, fences_cells = Costs(target), target.needs_strict_fences
        differentiator = Differentiator(ResidualChooser(costs), REWRITES, fences_cells=fences_cells)
        return cls(target, costs, Planner(differentiator, costs), **settings)


def _fuse(step: Optimised, c: Config) -> Optimised:
    graph, found = fuse_attention(step.graph, c.target, c.allowance.size, c.planner.differentiator)
    return replace(step, graph=graph, attentions=found)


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
    graph = rebuild_where_read(step.graph, limit)
    return graph if c.target.devices > 1 else read_rows_in_place(graph, limit)


def _plan_jax_gradients(step: Optimised, c: Config) -> Optimised:
    graph, plan = c.planner.plan_jax_gradients(step.graph, c.allowance)
    return replace(step, graph=graph, plan=plan)


def _plan_slices(step: Optimised, c: Config) -> Optimised:
    plan = step.plan if step.plan.gradients else c.planner.plan_slices(step.graph, c.allowance)
    return replace(step, plan=plan)


def _split_batches(step: Optimised, c: Config) -> Optimised:
    graph, splits = split_batches(step.graph, c.target)
    return replace(step, graph=graph, splits=splits)


def _updates_apart(step: Optimised, c: Config) -> Graph:
    if c.allowance.offloaded is Offloaded.NOTHING:
        return step.graph
    return with_updates_apart(step.graph, c.target.smallest_offloaded_bytes)


def _chunk(step: Optimised, c: Config) -> Optimised:
    limit = min(step.plan.chunk_bytes, c.target.chunk_bytes)
    # An axis that is split over devices is still so in a microbatch.
    sharded = c.target.sharded_lengths.union(*(split.sharded_lengths for split in step.splits))
    graph, chunked = chunk(step.graph, limit, replace(c.target, sharded_lengths=sharded))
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


# Each pass takes the step so far, `s`, and its config, `c`.
FUSE = Group[Optimised, Config]("fuse", {"attention": _fuse}, when=lambda c: c.fuses)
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
        "microbatches": _split_batches,
        "tied": lambda s, _: in_loops_too(scatter_into_sums, s.graph),
        "narrow_results": lambda s, _: in_loops_too(narrow_results, s.graph),
        "updates": lambda s, _: in_loops_too(group_updates, s.graph),
        "updates_apart": _updates_apart,
        "specialise": lambda s, _: specialise_constants(s.graph),
    },
)
CHUNK = Group[Optimised, Config](
    "opt_b",
    {
        "plan_slices": _plan_slices,
        "chunk": _chunk,
        "lift_closures": lambda s, _: lift_closures(s.graph),
    },
)
# Before `parallel`, which hides some convolutions within `shard_map`s.
CPU_PADDING = Group[Optimised, Config](
    "opt_b",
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


def prepare(graph: Graph, config: Config) -> Optimised:
    """The work that all attempts at a plan share. Its allowance is a first guess."""
    return run([FUSE, OUTLINE, OPT_A], Optimised(graph), config)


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
