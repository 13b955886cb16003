"""Where each value lies while it passes between a step's launches."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import jax
from jax.sharding import Sharding, make_single_device_sharding

from anfgrad.backend_xla.boundary import Boundary
from anfgrad.backend_xla.partition import Part
from anfgrad.backend_xla.shardings import device_count
from anfgrad.ir.graph import Atom, Graph
from anfgrad.ir.memory_spaces import DEVICE, HOST, in_space, is_on_host
from anfgrad.ir.types import TOKEN


@dataclass(frozen=True)
class Placement:
    shardings: Mapping[Atom, Sharding | None]
    # On one device, that of the committed arguments, which all other values follow.
    default: Sharding | None
    is_on_one_device: bool
    is_planned: bool  # Whether `parallel=` has chosen a sharding for every value.
    # Splitting needs each intermediate's sharding in advance, or launches would reshard values.
    may_split: bool

    @classmethod
    def of(cls, step: Graph, boundary: Boundary, planned: Mapping[Atom, Sharding]) -> Self:
        inputs = boundary.placed_inputs(step)
        given = {in_space(s, DEVICE) for s in inputs.values() if s is not None}
        on_one_device = not planned and [getattr(s, "num_devices", 0) for s in given] in ([], [1])
        default = next(iter(given), boundary.moved_to) if on_one_device else None
        if on_one_device and any(is_on_host(v.type) for node in step.nodes for v in node.outputs):
            # To name its memories.
            default = default or make_single_device_sharding(boundary.device())
        results = (x for x in step.outputs if x.type is not TOKEN)
        asked = {x: s for x, s in zip(results, boundary.out_shardings, strict=True) if s}
        may_split = bool(planned) or (on_one_device and {*asked.values()} <= {default})
        return cls(
            {**(planned or inputs), **asked}, default, on_one_device, bool(planned), may_split
        )

    def of_each(self, atoms: Iterable[Atom]) -> tuple[Sharding | None, ...]:
        pairs = ((self.shardings.get(x) or self.default, is_on_host(x.type)) for x in atoms)
        return tuple(in_space(s, HOST) if s and is_hosted else s for s, is_hosted in pairs)

    def is_sharded(self, part: Part) -> bool:
        """Whether the part runs on more than one device."""
        counts = map(device_count, self.of_each((*part.inputs, *part.outputs)))
        return max([jax.sharding.get_abstract_mesh().size, *counts]) > 1
