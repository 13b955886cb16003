"""Launches a step's executables in order, and frees each value at its last use."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from anfgrad.backend_xla import heap
from anfgrad.backend_xla.executables import Executable
from anfgrad.backend_xla.partition import Part
from anfgrad.backend_xla.shardings import shard_bytes
from anfgrad.ir.graph import Atom, Const, Graph, last_reads
from anfgrad.ir.source import here
from anfgrad.ir.types import TOKEN, is_array, is_ref, show


@dataclass(frozen=True)
class Launch:
    executable: Executable
    part: Part


_is_deleted = operator.methodcaller("is_deleted")


def _getter(slots: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return operator.itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


class Schedule:
    """A callable from a step's argument arrays to its result arrays."""

    def __init__(
        self,
        graph: Graph,
        launches: Sequence[Launch],
        place: Mapping[Atom, Sharding | None],
        *,
        waits: bool,
    ) -> None:
        self.graph, self.launches, self._place = graph, launches, place
        self._waits = waits and len(launches) > 1
        self._trims: set[int] = set()
        self.params = [param for param in graph.params if param.type is not TOKEN]
        read = dict.fromkeys(atom for launch in launches for atom in launch.part.inputs)
        self.constants = [atom for atom in read if isinstance(atom, Const)]
        produced = [output for launch in launches for output in launch.part.outputs]
        slot = {atom: i for i, atom in enumerate((*self.params, *self.constants, *produced))}

        last_use = last_reads([launch.part.inputs + launch.part.outputs for launch in launches])
        # The step's own values that die with each launch.
        self.freed: list[list[Atom]] = [[] for _ in launches]
        for atom in set(produced).difference(graph.outputs):
            self.freed[last_use[atom]].append(atom)

        self._steps = []
        start = len(self.params) + len(self.constants)
        for launch, freed in zip(launches, self.freed, strict=True):
            written = slice(start, start := start + len(launch.part.outputs))
            inputs = _getter([slot[atom] for atom in launch.part.inputs])
            self._steps.append(
                (launch.executable.compiled, inputs, written, [slot[a] for a in freed])
            )
        self.in_shardings = [place.get(param) for param in self.params]
        self._rest: list[Any] = [None] * (len(self.constants) + len(produced))
        self._results = _getter([slot[atom] for atom in graph.outputs])
        given_up = {
            atom for launch in launches for atom in launch.part.inputs[: launch.part.donated]
        }
        self.donated = [i for i, param in enumerate(self.params) if param in given_up]
        # JAX checks a launch's own inputs, but by then an earlier one may have overwritten state.
        late = {x for launch in launches[1:] for x in launch.part.inputs if is_array(x.type)}
        checked = [slot[x] for x in (*self.params, *self.constants) if x in late]
        self._read_late = _getter(checked) if self.donated and checked else None

    @property
    def host_waits(self) -> int:
        """How often a call stops the host until the device has caught up."""
        return sum(bool(launch.part.outputs) for launch in self.launches) if self._waits else 0

    def load(self) -> list[Any]:
        """Bring the captured arrays to the device, before the first call, and return them."""
        captured = [_on_device(x, self._place.get(x)) for x in self.constants]
        self._rest[: len(captured)] = captured
        return captured

    def keep_heap_within(self, limit: float) -> None:
        """For a CPU, where the process's resident memory is what a budget is about."""
        entering, peaks = zip(*self._live_bytes(), strict=True)
        self._trims = heap.launches_to_trim_before(peaks, entering, limit)

    def __call__(self, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
        slots = [*arrays, *self._rest]
        if self._read_late and any(map(_is_deleted, self._read_late(slots))):
            type = next(jax.typeof(x) for x in self._read_late(slots) if x.is_deleted())
            raise RuntimeError(
                f"{here()}: the step was given a deleted array of type {show(type)}, "
                "and has not run. If an earlier call donated it, pass that call's result instead."
            )
        for position, (executable, inputs, written, freed) in enumerate(self._steps):
            if position in self._trims:
                heap.trim()
            slots[written] = executable(*inputs(slots))
            if self._waits and written.start < written.stop:
                slots[written.start].block_until_ready()
            for i in freed:
                slots[i] = None
        return self._results(slots)

    @functools.cached_property
    def bytes_on_one_device(self) -> dict[Atom, int]:
        """Of each value that passes between launches."""
        place: dict[Atom, Sharding | None] = dict.fromkeys((*self.params, *self.constants))
        for launch in self.launches:
            executable, atoms = launch.executable.compiled, launch.part.inputs + launch.part.outputs
            if any(is_ref(atom.type) for atom in atoms):  # Then JAX cannot list their shardings.
                place = dict.fromkeys(atoms) | place
            else:
                shardings = (*executable.input_shardings[0], *executable.output_shardings)
                place.update(zip(atoms, shardings, strict=False))
        return {x: shard_bytes(x, found or self._place.get(x)) for x, found in place.items()}

    def bytes_at_each_launch(self) -> list[int]:
        """The bytes that are live on one device while each launch runs, by XLA's own analysis."""
        return [peak for _, peak in self._live_bytes()]

    def _live_bytes(self) -> list[tuple[int, int]]:
        """Before each launch, and during it."""
        held = self.bytes_on_one_device
        live = sum(held[x] for x in self.params) + sum(held[x] for x in self.constants)
        profile = []
        for launch, freed in zip(self.launches, self.freed, strict=True):
            overwritten = launch.part.inputs[: launch.part.donated]
            before, live = live, live + sum(held[output] for output in launch.part.outputs)
            reused = min(sum(held[atom] for atom in overwritten), launch.executable.reused_bytes)
            profile.append((before, live - reused + launch.executable.temporary_bytes))
            live -= sum(held[atom] for atom in {*freed, *overwritten})
        return profile or [(live, live)]

    @functools.cached_property
    def peak_bytes(self) -> int:
        return max(self.bytes_at_each_launch())


def _on_device(constant: Const, sharding: Sharding | None) -> Any:
    """A NumPy array is copied, since its owner may go on to change it."""
    value = constant.value
    if not isinstance(value, jax.Array | jax.Ref):
        return jax.device_put(np.array(value, constant.type.dtype), sharding)
    is_there = sharding is None or sharding == value.sharding
    return value if is_there else jax.device_put(value, sharding)
