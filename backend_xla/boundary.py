"""What the caller asks of a step's arguments and results."""

import operator
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import jax
from jax.sharding import Mesh, Sharding

from anfgrad.backend_xla.absent import is_absent
from anfgrad.backend_xla.device import default_device
from anfgrad.backend_xla.shardings import committed_sharding
from anfgrad.ir.graph import Atom, Graph, selected
from anfgrad.ir.types import TOKEN, Type


class Hosted(NamedTuple):
    """What is in the host's memory between calls, by position among inputs and among results."""

    inputs: frozenset[int] = frozenset()
    results: frozenset[int] = frozenset()
    movable: frozenset[int] = frozenset()  # The inputs that a plan may put there too.
    successors: Mapping[int, int] = MappingProxyType({})  # The result that replaces each input.
    may_offload: bool = False

    @property
    def has_any(self) -> bool:
        return bool(self.inputs or self.results)


@dataclass(frozen=True)
class Boundary:
    """A sharding of None leaves the choice to the compiler."""

    donated: Sequence[bool]
    in_shardings: Sequence[Sharding | None]
    result_types: Sequence[Type]
    out_shardings: Sequence[Sharding | None]
    # For each result, whether it is an argument that the function returned as it was given.
    passed_through: Sequence[bool]
    options: dict[str, Any]  # XLA's.
    settings: Hashable  # JAX's.
    mesh: Mesh | None = None  # That of `parallel=`.
    moved_to: Sharding | None = None  # That of `target=`, if the inputs are on another device.
    host: Hosted = field(default_factory=Hosted)  # Its shardings are those on the device.

    def placed_inputs(self, graph: Graph) -> dict[Atom, Sharding | None]:
        """The sharding of each of the graph's arguments and captured arrays."""
        params = [param for param in graph.params if param.type is not TOKEN]
        place: dict[Atom, Sharding | None] = dict(zip(params, self.in_shardings, strict=True))
        place |= {array: committed_sharding(array.value) for array in graph.arrays}
        if self.moved_to is not None:
            return dict.fromkeys(place, self.moved_to)
        if is_absent(self.device()):  # Then real arrays only stand for their shapes.
            return {x: s if _is_on_absent_devices(s) else None for x, s in place.items()}
        return place

    def donated_params(self, graph: Graph) -> set[Atom]:
        return set(selected((x for x in graph.params if x.type is not TOKEN), self.donated))

    def of_a_trip(self, trip: Graph, carries: Sequence[Type], place: Sharding | None) -> Self:
        """For a loop's body on one device, which takes its carries first, and overwrites them."""
        results = [type for type in carries if type is not TOKEN]
        count = sum(param.type is not TOKEN for param in trip.params)
        return replace(
            self,
            donated=[i < len(results) for i in range(count)],
            in_shardings=[place] * count,
            result_types=results,
            out_shardings=[None] * len(results),
            passed_through=[False] * len(results),
            host=Hosted(),
        )

    def device(self) -> jax.Device:
        if self.mesh is not None:
            return self.mesh.local_devices[0]
        given = (self.moved_to, *self.in_shardings, *self.out_shardings)
        placed = [s for s in given if s is not None and hasattr(s, "addressable_devices")]
        if not placed:
            return default_device()
        first = next(filter(_is_on_absent_devices, placed), placed[0])
        return min(first.addressable_devices, key=operator.attrgetter("id"))


def _is_on_absent_devices(sharding: Sharding | None) -> bool:
    return any(map(is_absent, getattr(sharding, "device_set", ())))
