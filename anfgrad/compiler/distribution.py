"""Chooses a strategy for a mesh, together with the recompute plan."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anfgrad.backend_xla.build import Boundary
from anfgrad.backend_xla.kernels import KernelCache
from anfgrad.backend_xla.schedule import Schedule
from anfgrad.backend_xla.targets import target_of
from anfgrad.backend_xla.traffic import bytes_communicated
from anfgrad.compiler.budget import Budget, show_bytes
from anfgrad.compiler.search import Program, Search
from anfgrad.ir.errors import MemoryBudgetError, refuse
from anfgrad.ir.graph import Atom, Graph
from anfgrad.ir.source import here
from anfgrad.ir.target import Target
from anfgrad.ir.types import TOKEN
from anfgrad.parallel import Parallel
from anfgrad.passes.parallel.dimensions import Dimensions
from anfgrad.passes.parallel.layout import (
    Layout,
    Strategy,
    choose_layout,
    estimated_seconds,
    read_spec,
)
from anfgrad.passes.pipeline import Context, complete, prepare
from anfgrad.runtime.placing import constraint, placement

# A strategy whose estimate is within this share of the best so far is not worth compiling.
_TOO_CLOSE_TO_TELL = 0.05


@dataclass(frozen=True)
class Distribution:
    """What `explain` says of a step on a mesh. Bytes are those of one device."""

    strategy: dict[str, str]
    state_bytes: int  # Of the inputs other than the batch.
    buckets: list[int]
    _description: str
    _schedule: Schedule

    @property
    def communicated_bytes(self) -> int:
        launches = [launch.kernel for launch in self._schedule.launches]
        sent = {kernel: bytes_communicated(kernel.executable) for kernel in set(launches)}
        return sum(sent[kernel] for kernel in launches)

    def __str__(self) -> str:
        peak = show_bytes(self._schedule.peak_bytes)
        count = len(self.buckets)
        buckets = f", with gradients in {count} bucket{'s' * (count > 1)}" if count else ""
        return (
            f"{self._description}\n"
            f"each device holds {show_bytes(self.state_bytes)} of weights and state, "
            f"and {peak} at its peak\n"
            f"each communicates {show_bytes(self.communicated_bytes)} a step{buckets}"
        )


def compile_on_mesh(
    graph: Graph,
    boundary: Boundary,
    cache: KernelCache,
    budget: Budget,
    parallel: Parallel,
    batch: Mapping[int, tuple[int, str]],
) -> Program:
    """`batch` gives the batch axis and the name of those inputs that have one, by position."""
    target = dataclasses.replace(target_of(boundary.device()), chunk_bytes=math.inf)
    context = Context(target)
    prepared = prepare(graph, context)
    first_stages = list(context.stages)
    unplanned = complete(prepared, context)
    dimensions = Dimensions(unplanned)
    params = [param for param in prepared.params if param.type is not TOKEN]
    given: list[tuple[Atom, Any]] = [*zip(params, boundary.in_shardings, strict=True)]
    given += [(x, constraint(placement(x.value), parallel.auto_mesh)) for x in unplanned.arrays]
    asked = {x: read_spec(s.spec, len(x.type.shape)) for x, s in given if s is not None}
    batch_axes: dict[Atom, int] = {params[i]: axis for i, (axis, _) in batch.items()}
    lengths = {name: params[i].type.shape[axis] for i, (axis, name) in batch.items()}
    bucket_bytes = target.bucket_bytes if parallel.bucket_bytes is None else parallel.bucket_bytes
    layouts = [
        choose_layout(dimensions, strategy, batch_axes, asked, bucket_bytes)
        for strategy in _that_divide(parallel.candidates(), lengths)
    ]

    def seconds(layout: Layout, planned: Graph) -> float:
        return estimated_seconds(layout, dimensions, context.costs.of_graph(planned)[0], target)

    def search(layout: Layout) -> Search:
        own = Context(_target_for(layout, dimensions, boundary), layout=layout)
        own.stages = first_stages
        return Search(prepared, own, boundary, cache, budget)

    # Recomputation only adds time, and working memory only adds bytes, so these bound the results.
    searches = {layout: search(layout) for layout in layouts}
    least = {
        layout: found.fixed_bytes if budget == "min" else seconds(layout, unplanned)
        for layout, found in searches.items()
    }
    ranked = sorted(layouts, key=least.__getitem__)
    with_room = [layout for layout in ranked if searches[layout].has_room_for_inputs()]
    best: tuple[float, Layout, Program] | None = None
    refusals = []
    for layout in with_room:
        if best is not None and best[0] <= (1 + _TOO_CLOSE_TO_TELL) * least[layout]:
            break
        try:
            program = searches[layout].best()
        except MemoryBudgetError as refusal:
            refusals.append(refusal)
            continue
        planned = [stage for stage in program.stages if stage.name.startswith("group.")][-1].graph
        cost = program.peak_bytes if budget == "min" else seconds(layout, planned)
        if best is None or cost < best[0]:
            best = cost, layout, program
    if best is None:
        raise min(refusals, key=lambda e: e.minimum_bytes, default=None) or _no_room(searches)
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


def _target_for(layout: Layout, dimensions: Dimensions, boundary: Boundary) -> Target:
    lengths = (
        n for split in layout.split_dimensions(dimensions) for n in dimensions.lengths(split)
    )
    return target_of(boundary.device()).on_mesh(layout.strategy.mesh.size, lengths)


def _no_room(searches: Mapping[Layout, Search]) -> MemoryBudgetError:
    layout, search = min(searches.items(), key=lambda pair: pair[1].fixed_bytes)
    smallest = search.smallest().peak_bytes
    advice = "more devices" if layout.strategy.axes("fsdp") else 'the strategy "fsdp" or "auto"'
    return MemoryBudgetError(
        f"{here()}: the mesh has no room for the weights. Under {layout.strategy}, the step's "
        f"inputs and results alone take {show_bytes(search.fixed_bytes)} on each device, which has "
        f"{show_bytes(search.limit)}. Donate the weights and the optimizer state, use {advice}, or "
        f"give each device {show_bytes(smallest)} ({smallest} bytes).",
        smallest,
    )


def _described(layout: Layout, program: Program) -> Program:
    strategy = layout.strategy
    state = [x for x in layout.stored if x not in layout.batch_axes]
    distribution = Distribution(
        dict(zip(strategy.mesh.axis_names, strategy.roles, strict=True)),
        sum(map(layout.bytes_on_a_device, state)),
        program.buckets,
        str(strategy),
        program.schedule,
    )
    return dataclasses.replace(program, distribution=distribution)
