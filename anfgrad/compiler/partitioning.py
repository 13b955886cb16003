"""The passes from an optimised step to the graphs that XLA is given, in the order run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from anfgrad.backend_xla.boundary import Boundary
from anfgrad.backend_xla.donation import with_donations
from anfgrad.backend_xla.joining import bundled, keeps_device_busy, with_followers_joined
from anfgrad.backend_xla.offload.loops import written_out
from anfgrad.backend_xla.partition import Body, is_worth_repeating, split, whole
from anfgrad.backend_xla.placement import Placement
from anfgrad.backend_xla.rewrites.attention import with_attention_in_tiles
from anfgrad.backend_xla.rewrites.cpu_convolutions import with_fast_convolutions
from anfgrad.backend_xla.rewrites.cpu_products import with_fast_products
from anfgrad.backend_xla.rewrites.cpu_random import with_fast_draws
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
from anfgrad.passes.finalise import validate
from anfgrad.passes.host_loops import with_host_loops
from anfgrad.passes.stacks.in_place import with_rows_in_place


@dataclass(frozen=True)
class BackendConfig:
    target: Target
    costs: Costs
    boundary: Boundary
    has_budget: bool
    offloads: bool = False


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


def _rows_in_place(step: Optimised, c: BackendConfig) -> Graph:
    if not Placement.of(step.graph, c.boundary, step.shardings).is_on_one_device:
        return step.graph
    return with_rows_in_place(step.graph, c.boundary.donated_params(step.graph))


def _host_loops(step: Optimised, c: BackendConfig) -> Graph:
    is_repeated = _is_repeated(step.graph, Placement.of(step.graph, c.boundary, step.shardings), c)
    return with_host_loops(step.graph, is_repeated, c.boundary.donated_params(step.graph))


def _is_repeated(graph: Graph, placement: Placement, c: BackendConfig) -> Callable[[Node], bool]:
    """Never on a mesh, where launches would need the shardings of the values within a loop."""
    may_split = placement.may_split and effects.UNPORTABLE not in graph.features
    if not (may_split and placement.is_on_one_device):
        return lambda _: False
    return partial(is_worth_repeating, costs=c.costs, has_budget=c.has_budget)


def _split(step: Partitioned, c: BackendConfig) -> Partitioned:
    is_repeated = _is_repeated(step.step, step.placement, c)

    def body_of(node: Node) -> Body | None:
        if not (isinstance(op := node.op, ops.Scan) and is_repeated(node)):
            return None
        consts, carries, _ = op.split_inputs(op.graph.params)
        trip = op.graph.with_params([*carries, *consts])
        boundary = c.boundary.of_a_trip(trip, types_of(node.outputs), step.placement.default)
        done = partition(Optimised(trip), replace(c, boundary=boundary, offloads=False))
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
TILES = Group[Partitioned, BackendConfig](
    "lower",
    {"attention": lambda s, c: s.map_parts(lambda x, _: with_attention_in_tiles(x, c.target))},
)
CPU_FORMS = Group[Partitioned, BackendConfig](
    "lower",
    {
        "cpu_products": lambda s, c: s.map_parts(partial(with_fast_products, target=c.target)),
        "cpu_random": lambda s, c: s.map_parts(partial(with_fast_draws, target=c.target)),
        "cpu_convolutions": lambda s, c: s.map_parts(
            partial(with_fast_convolutions, target=c.target)
        ),
    },
    when=lambda c: c.target.needs_cpu_forms,
)
OFFLOAD = Group[Partitioned, BackendConfig](
    "lower",
    {"write_out_loops": lambda s, _: s.with_parts(written_out(s.parts))},
    when=lambda c: c.offloads,
)
VALIDATE = Group[Partitioned, BackendConfig]("validate", {"verify": lambda s, _: validate(s.graph)})


def partition(optimised: Optimised, config: BackendConfig) -> Partitioned:
    """The graphs that XLA is given."""
    step = run([BEFORE_SPLIT], optimised, config)
    placement = Placement.of(step.graph, config.boundary, step.shardings)
    unsplit = Partitioned(step.graph, step.stages, step.graph, placement)
    return run([PARTITION, STRICT_FENCES, TILES, CPU_FORMS, OFFLOAD, VALIDATE], unsplit, config)
