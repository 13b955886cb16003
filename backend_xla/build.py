"""From an optimised graph to a schedule of compiled kernels."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anfgrad.backend_xla.absent import is_absent
from anfgrad.backend_xla.device import compiler_options, default_device
from anfgrad.backend_xla.donation import Pairs, plan_donation
from anfgrad.backend_xla.joining import bundled, keeps_device_busy, with_followers_joined
from anfgrad.backend_xla.kernels import KernelCache, KernelSpec
from anfgrad.backend_xla.partition import Part, partition, with_own_results
from anfgrad.backend_xla.rewrites.fences import fence_long_chains, without_entry_fence
from anfgrad.backend_xla.schedule import Launch, Schedule
from anfgrad.ir import ops
from anfgrad.ir.analysis.cost import Costs
from anfgrad.ir.graph import Atom, Const, Graph, selected, types_of
from anfgrad.ir.types import TOKEN, Type


@dataclass(frozen=True)
class Boundary:
    """What the caller asks of a step's arguments and results. A sharding of None leaves it open."""

    donated: Sequence[bool]
    in_shardings: Sequence[Any]
    result_types: Sequence[Type]
    out_shardings: Sequence[Any]
    options: dict[str, Any]
    settings: Hashable
    mesh: Any = None  # That of `parallel=`.
    moved_to: Any = None  # The sharding of `target=`, where that is not the inputs' own device.

    def placed_inputs(self, graph: Graph) -> dict[Atom, Any]:
        """The sharding of each of the graph's arguments and captured arrays."""
        params = [param for param in graph.params if param.type is not TOKEN]
        place: dict[Atom, Any] = dict(zip(params, self.in_shardings, strict=True))
        place |= {array: _committed_sharding(array) for array in graph.arrays}
        if self.moved_to is not None:
            return dict.fromkeys(place, self.moved_to)
        if is_absent(self.device()):  # Then real arrays only stand for their shapes.
            return {x: s if _is_on_absent_devices(s) else None for x, s in place.items()}
        return place

    def device(self) -> Any:
        if self.mesh is not None:
            return self.mesh.local_devices[0]
        placed = [
            s
            for s in (self.moved_to, *self.in_shardings, *self.out_shardings)
            if hasattr(s, "addressable_devices")
        ]
        if not placed:
            return default_device()
        first = next(filter(_is_on_absent_devices, placed), placed[0])
        return min(first.addressable_devices, key=lambda d: d.id)


def build_schedule(
    graph: Graph,
    boundary: Boundary,
    chosen: Mapping[Atom, Any],
    costs: Costs,
    cache: KernelCache,
    *,
    has_budget: bool,
) -> Schedule:
    """On a mesh, `chosen` has a sharding for each of the graph's own values."""
    params = [param for param in graph.params if param.type is not TOKEN]
    results = [atom for atom in graph.outputs if atom.type is not TOKEN]
    target = costs.target
    graph = fence_long_chains(graph, target)
    graph = with_own_results(graph, boundary.result_types, boundary.out_shardings)
    place = boundary.placed_inputs(graph)
    given = {sharding for sharding in place.values() if sharding is not None}
    on_one_device = not chosen and len(given) <= 1 and all(map(_is_one_device, given))
    # On one device, every kernel goes where the committed arguments are.
    everywhere = next(iter(given), boundary.moved_to) if on_one_device else None
    if chosen:
        place = _with_fenced(graph, chosen)
        place |= {new: chosen[old] for old, new in zip(results, graph.outputs, strict=True)}
    asked = {x: s for x, s in zip(graph.outputs, boundary.out_shardings, strict=True) if s}
    place |= asked
    # Between kernels every value needs a known place, or XLA's choice would have to be moved.
    may_split = bool(chosen) or (on_one_device and not asked)
    parts = _parts(graph, costs, may_split=may_split, has_budget=has_budget, on_mesh=bool(chosen))

    donated = set(selected(params, boundary.donated))
    donations = plan_donation(
        graph, parts, donated, place if chosen else {}, intermediates=target.uses_host_heap
    )
    parts = list(map(_donated_first, parts, donations))
    options = functools.cache(functools.partial(compiler_options, target, boundary.options))
    absent = is_absent(boundary.device())
    specs = [
        KernelSpec(
            part.graph,
            types_of(part.outputs),
            len(pairs),
            tuple(place.get(atom) or everywhere for atom in part.inputs),
            tuple(place.get(atom) or everywhere for atom in part.outputs),
            tuple(options(part.graph).items()),
            boundary.settings,
            target,
            absent,
        )
        for part, pairs in zip(parts, donations, strict=True)
    ]
    launches = list(map(Launch, cache.compile(specs), parts, map(len, donations)))
    # Devices that run ahead into a collective can hold all of a shared pool's threads, while the
    # device that they wait for needs one to finish the launch before.
    may_deadlock = target.devices_share_threads and not on_one_device
    waits = may_deadlock or (has_budget and target.queued_launches_hold_memory)
    return Schedule(graph, launches, place, waits=waits)


def _parts(
    graph: Graph, costs: Costs, *, may_split: bool, has_budget: bool, on_mesh: bool
) -> list[Part]:
    parts = partition(graph, costs, may_split=may_split, has_budget=has_budget)
    overlaps = costs.target.launches_overlap_work
    if len(parts) > 1 and not costs.target.needs_strict_fences:
        opened = functools.cache(without_entry_fence)
        parts = [dataclasses.replace(part, graph=opened(part.graph)) for part in parts]
    # A joined kernel hides shardings. It also holds more at once, if XLA's schedule is a CPU's.
    if not on_mesh and not (has_budget and costs.target.needs_strict_fences):
        parts = with_followers_joined(parts, graph.outputs, may_copy=overlaps)
    if not overlaps or keeps_device_busy(parts, costs):
        return parts
    bundles = None if on_mesh else bundled(parts, graph.outputs, costs, fenced=has_budget)
    return bundles or partition(graph, costs, may_split=False, has_budget=has_budget)


def _with_fenced(graph: Graph, chosen: Mapping[Atom, Any]) -> dict[Atom, Any]:
    place = dict(chosen)
    for node in graph.nodes:
        if isinstance(node.op, ops.Fence):
            for before, after in zip(node.inputs, node.outputs, strict=True):
                place.setdefault(after, place.get(before))
    return place


def _committed_sharding(array: Const) -> Any:
    return array.value.sharding if getattr(array.value, "committed", False) else None


def _is_on_absent_devices(sharding: Any) -> bool:
    return any(map(is_absent, getattr(sharding, "device_set", ())))


def _is_one_device(sharding: Any) -> bool:
    return getattr(sharding, "num_devices", None) == 1


def _donated_first(part: Part, pairs: Pairs) -> Part:
    """`jax.jit` pairs donated inputs with outputs in order, so this order states our pairing."""

    def leading(items: Sequence[Any], side: int) -> tuple[Any, ...]:
        order = dict.fromkeys((*(pair[side] for pair in pairs), *range(len(items))))
        return tuple(items[i] for i in order)

    old = part.graph
    graph = Graph(leading(old.params, 0), old.nodes, leading(old.outputs, 1), old.name)
    return Part(graph, leading(part.inputs, 0), leading(part.outputs, 1), part.source)
