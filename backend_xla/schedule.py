"""Launches a step's executables in order, and frees each value at its last use."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from anfgrad.backend_xla import heap
from anfgrad.backend_xla.executables import Executable
from anfgrad.backend_xla.partition import Part
from anfgrad.backend_xla.shardings import shard_bytes
from anfgrad.ir.analysis.cost import total_bytes
from anfgrad.ir.graph import Atom, Const, Graph, Var, last_reads
from anfgrad.ir.memory_spaces import is_on_host
from anfgrad.ir.source import here
from anfgrad.ir.types import TOKEN, device_type, is_array, is_ref, show


@dataclass(frozen=True)
class Launch:
    executable: Executable
    part: Part

    @property
    def run(self) -> Callable[..., Sequence[jax.Array]]:
        return self.executable.compiled

    @property
    def temporary_bytes(self) -> int:
        return self.executable.temporary_bytes

    @property
    def reused_bytes(self) -> int:
        return self.executable.reused_bytes

    @property
    def host_bytes(self) -> int:
        return self.executable.host_bytes


@dataclass(frozen=True)
class Repeat:
    """A loop whose trips the host takes. Its carries lead its inputs, and are its to overwrite."""

    body: "Schedule"
    trips: int
    part: Part

    def run(self, *inputs: jax.Array) -> Sequence[jax.Array]:
        first, constants = inputs[: self.part.donated], inputs[self.part.donated :]
        carries = self.body(inputs)
        for array in first:  # The caller still holds those that no launch overwrote.
            if not array.is_deleted():
                array.delete()
        for _ in range(self.trips - 1):
            carries = self.body([*carries, *constants])
        return carries

    @property
    def temporary_bytes(self) -> int:
        held = self.body.bytes_on_one_device
        return self.body.peak_bytes - sum(held[x] for x in self.body.params)

    @property
    def reused_bytes(self) -> int:
        return total_bytes(self.part.outputs)

    @property
    def host_bytes(self) -> int:
        return self.body.host_bytes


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
        steps: Sequence[Launch | Repeat],
        place: Mapping[Atom, Sharding | None],
        *,
        waits: bool,
    ) -> None:
        self.graph, self.steps, self._place = graph, steps, place
        self.waits = waits and len(steps) > 1
        self._trims: set[int] = set()
        self._growth: list[float] = []
        self._kept_heap: int | None = None
        self.params = [param for param in graph.params if param.type is not TOKEN]
        read = dict.fromkeys(atom for step in steps for atom in step.part.inputs)
        self.constants = [atom for atom in read if isinstance(atom, Const)]
        produced = [output for step in steps for output in step.part.outputs]
        slot = {atom: i for i, atom in enumerate((*self.params, *self.constants, *produced))}
        self._slot = slot

        self.freed = freed_after([step.part for step in steps], graph.outputs)

        self._program = []
        start = len(self.params) + len(self.constants)
        for step, freed in zip(steps, self.freed, strict=True):
            written = slice(start, start := start + len(step.part.outputs))
            inputs = _getter([slot[atom] for atom in step.part.inputs])
            self._program.append((step.run, inputs, written, [slot[a] for a in freed]))
        self.in_shardings = [place.get(param) for param in self.params]
        self._rest: list[Any] = [None] * (len(self.constants) + len(produced))
        self._results = _getter([slot[atom] for atom in graph.outputs])
        given_up = {atom for step in steps for atom in step.part.inputs[: step.part.donated]}
        self.donated = [i for i, param in enumerate(self.params) if param in given_up]
        late = {x for step in steps[1:] for x in step.part.inputs}
        self._check_first(slot[x] for x in (*self.params, *self.constants) if x in late)

    def _check_first(self, slots: Iterable[int]) -> None:
        """JAX checks each launch's inputs, but an earlier one may have overwritten state."""
        given: list[Atom] = [*self.params, *self.constants]
        checked = [i for i in slots if is_array(given[i].type)]
        self._read_late = _getter(checked) if self.donated and checked else None

    @functools.cached_property
    def host_bytes(self) -> int:
        """The most that it holds in the host's memory, for one device."""
        parts = [step.part for step in self.steps]
        hosted = {x for part in parts for x in part.outputs if is_on_host(x.type)}
        size: dict[Atom, int] = defaultdict(int)
        size |= {x: shard_bytes(Var(device_type(x.type)), self._place.get(x)) for x in hosted}
        within = (step.host_bytes for step in self.steps)
        live = live_bytes([], parts, self.graph.outputs, size, within)
        return max(during for _, during in live)

    def away(self, step: int) -> set[Atom]:
        """The values that are live during that step, but not on the device."""
        return set()

    @property
    def host_waits(self) -> int:
        """How often a call stops the host until the device has caught up."""
        own = sum(bool(step.part.outputs) for step in self.steps) if self.waits else 0
        return own + sum(loop.trips * loop.body.host_waits for loop in self._loops)

    @property
    def _loops(self) -> list[Repeat]:
        return [step for step in self.steps if isinstance(step, Repeat)]

    def launches(self, *, every_trip: bool = True) -> Iterator[Launch]:
        """In the order run."""
        for step in self.steps:
            if isinstance(step, Launch):
                yield step
                continue
            for _ in range(step.trips if every_trip else 1):
                yield from step.body.launches(every_trip=every_trip)

    def load(self) -> list[Any]:
        """Bring the captured arrays to the device, before the first call, and return them."""
        if self._kept_heap is not None:
            heap.keep(self._kept_heap)
        captured = [_on_device(x, self._place.get(x)) for x in self.constants]
        self._rest[: len(captured)] = captured
        return captured + [x for loop in self._loops for x in loop.body.load()]

    def keep_heap_within(self, limit: float) -> None:
        """For a CPU, where the process's resident memory is what a budget is about."""
        entering, peaks = zip(*self._live_bytes(), strict=True)
        if limit == math.inf:
            self._kept_heap = heap.bytes_worth_keeping(max(peaks) - entering[0])
            return
        self._trims, self._kept_heap = heap.launches_to_trim_before(peaks, entering, limit), 0
        self._growth = heap.allowed_growth(peaks, entering, limit)
        for step, peak in zip(self.steps, peaks, strict=False):
            if isinstance(step, Repeat):
                step.body.keep_heap_within(limit - peak + step.body.peak_bytes)

    def _slots(self, arrays: Sequence[jax.Array]) -> list[Any]:
        slots = [*arrays, *self._rest]
        if self._read_late and any(map(_is_deleted, self._read_late(slots))):
            type = next(jax.typeof(x) for x in self._read_late(slots) if x.is_deleted())
            raise RuntimeError(
                f"{here()}: the step was given a deleted array of type {show(type)}, "
                "and has not run. If an earlier call donated it, pass that call's result instead."
            )
        return slots

    def __call__(self, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
        return self._results(self._run(self._slots(arrays)))

    def _run(self, slots: list[Any], before: Callable[[int], None] | None = None) -> list[Any]:
        growth = self._growth
        base = heap.resident_bytes() if growth else 0
        for position, (executable, inputs, written, freed) in enumerate(self._program):
            if before:
                before(position)
            if position in self._trims or (
                growth and heap.resident_bytes() > base + growth[position]
            ):
                heap.trim()
            slots[written] = executable(*inputs(slots))
            if self.waits and written.start < written.stop:
                slots[written.start].block_until_ready()
            for i in freed:
                slots[i] = None
        return slots

    @functools.cached_property
    def bytes_on_one_device(self) -> dict[Atom, int]:
        """Of each value that passes between launches."""
        return {x: shard_bytes(x, found) for x, found in self.shardings.items()}

    @property
    def left_on_host(self) -> set[Atom]:
        return set()

    @functools.cached_property
    def shardings(self) -> dict[Atom, Sharding | None]:
        """Of those values while they are on the device, as far as the executables say."""
        place: dict[Atom, Sharding | None] = dict.fromkeys((*self.params, *self.constants))
        for step in self.steps:
            atoms = step.part.inputs + step.part.outputs
            # A loop is on one device, and JAX cannot list the shardings of a launch with a ref.
            if isinstance(step, Repeat) or any(is_ref(atom.type) for atom in atoms):
                place = dict.fromkeys(atoms) | place
            else:
                executable = step.executable.compiled
                shardings = (*executable.input_shardings[0], *executable.output_shardings)
                place.update(zip(atoms, shardings, strict=False))
        return {x: found or self._place.get(x) for x, found in place.items()}

    def bytes_at_each_step(self) -> list[int]:
        """The bytes that are live on one device while each step runs, by XLA's own analysis."""
        return [peak for _, peak in self._live_bytes()]

    def bytes_around_each_launch(self) -> Iterator[tuple[Launch, int, int]]:
        """Those that are live before it and during it, with one trip of each loop."""
        for step, (before, peak) in zip(self.steps, self._live_bytes(), strict=False):
            if isinstance(step, Launch):
                yield step, before, peak
                continue
            rest = peak - step.body.peak_bytes
            yield from ((x, rest + a, rest + b) for x, a, b in step.body.bytes_around_each_launch())

    def _live_bytes(self) -> list[tuple[int, int]]:
        """Before each launch or loop, and during it."""
        held, parts = self.bytes_on_one_device, [step.part for step in self.steps]
        overwritten = (sum(held[x] for x in part.inputs[: part.donated]) for part in parts)
        added = (
            x.temporary_bytes - min(n, x.reused_bytes) for x, n in zip(self.steps, overwritten)
        )
        return live_bytes([*self.params, *self.constants], parts, self.graph.outputs, held, added)

    @functools.cached_property
    def peak_bytes(self) -> int:
        return max(self.bytes_at_each_step())

    @property
    def peak_step(self) -> int:
        return self.bytes_at_each_step().index(self.peak_bytes)


def freed_after(parts: Sequence[Part], results: Sequence[Atom]) -> list[list[Atom]]:
    """The step's own values that die with each launch or loop."""
    last_use = last_reads([part.inputs + part.outputs for part in parts])
    freed: list[list[Atom]] = [[] for _ in parts]
    for atom in {v for part in parts for v in part.outputs}.difference(results):
        freed[last_use[atom]].append(atom)
    return freed


def live_bytes(
    given: Sequence[Atom],
    parts: Sequence[Part],
    results: Sequence[Atom],
    size: Mapping[Atom, int],
    added: Iterable[int],
) -> list[tuple[int, int]]:
    """Before each part, and during it, when it holds `added` bytes beyond its outputs."""
    live, profile = sum(size[x] for x in given), []
    for part, freed, extra in zip(parts, freed_after(parts, results), added, strict=True):
        before, live = live, live + sum(size[output] for output in part.outputs)
        profile.append((before, live + extra))
        live -= sum(size[atom] for atom in {*freed, *part.inputs[: part.donated]})
    return profile or [(live, live)]


def _on_device(constant: Const, sharding: Sharding | None) -> Any:
    """A NumPy array is copied, since its owner may go on to change it."""
    value = constant.value
    if not isinstance(value, jax.Array | jax.Ref):
        return jax.device_put(np.array(value, constant.type.dtype), sharding)
    is_there = sharding is None or sharding == value.sharding
    return value if is_there else jax.device_put(value, sharding)
