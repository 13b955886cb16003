"""Turns a strategy into a sharding for each of a step's inputs, and estimates its cost."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from jax.sharding import Mesh, NamedSharding, PartitionSpec

from anfgrad.ir.graph import Atom
from anfgrad.ir.target import Target
from anfgrad.ir.types import is_array, is_differentiable, nbytes
from anfgrad.passes.parallel.dimensions import Dimensions, Matmul

Axes = tuple[str, ...]
# The mesh axes that each axis of a value is split over.
Spec = tuple[Axes, ...]


@dataclass(frozen=True)
class Strategy:
    mesh: Mesh
    roles: tuple[str, ...]  # "data", "fsdp" or "tensor", for each axis of the mesh.

    def axes(self, *roles: str) -> Axes:
        named = zip(self.mesh.axis_names, self.roles, strict=True)
        return tuple(name for name, role in named if role in roles and self.mesh.shape[name] > 1)

    @cached_property
    def batch(self) -> Axes:
        return self.axes("data", "fsdp")

    @cached_property
    def tensor(self) -> Axes:
        return self.axes("tensor")

    def count(self, axes: Iterable[str]) -> int:
        return math.prod(self.mesh.shape[name] for name in axes)

    def sharding(self, spec: Spec) -> NamedSharding:
        return NamedSharding(self.mesh, partition_spec(spec))

    def __str__(self) -> str:
        named = zip(self.mesh.shape.items(), self.roles, strict=True)
        return ", ".join(f"{role} over {name!r} ({size} devices)" for (name, size), role in named)


def partition_spec(spec: Spec) -> PartitionSpec:
    last = max((i for i, axes in enumerate(spec) if axes), default=-1)
    return PartitionSpec(*(axes or None for axes in spec[: last + 1]))


def read_spec(given: PartitionSpec, rank: int) -> Spec:
    named = [entry if isinstance(entry, str | tuple) else () for entry in given]
    entries = [(entry,) if isinstance(entry, str) else entry for entry in named]
    return (*entries, *[()] * (rank - len(entries)))


@dataclass(frozen=True, eq=False)
class ShardingPlan:
    """All that is decided before recomputation is planned."""

    strategy: Strategy
    batch_axes: Mapping[Atom, int]
    stored: Mapping[Atom, Spec]  # For each argument and captured array.
    bucket_bytes: float

    @property
    def share_of_activations(self) -> float:
        """A guess: tensor parallelism splits some activations, and leaves the rest whole."""
        strategy = self.strategy
        return 1 / strategy.count(strategy.batch) / math.sqrt(strategy.count(strategy.tensor))

    def split_dimensions(self, dimensions: Dimensions) -> dict[int, Axes]:
        """Those that computation is split along."""
        strategy, split = self.strategy, {}
        for atom, spec in self.stored.items():
            for dimension, axes in zip(dimensions.of(atom), spec, strict=True):
                if on_tensor := tuple(name for name in axes if name in strategy.tensor):
                    split[dimension] = on_tensor
        for atom, axis in self.batch_axes.items() if strategy.batch else ():
            split[dimensions.of(atom)[axis]] = strategy.batch
        return split

    def bytes_on_a_device(self, atom: Atom) -> int:
        names = [name for axes in self.stored.get(atom, ()) for name in axes]
        return nbytes(atom.type) // self.strategy.count(names)

    def is_gathered(self, atom: Atom) -> bool:
        """Whether it is a weight that is whole only while it is used."""
        names = {name for axes in self.stored[atom] for name in axes}
        return atom not in self.batch_axes and not names.isdisjoint(self.strategy.batch)


def computed_spec(
    atom: Atom, dimensions: Sequence[int], split: Mapping[int, Axes], strategy: Strategy
) -> Spec:
    """How a value is split while it is computed with. A mesh axis can split it only once."""
    spec: list[Axes] = []
    for length, dimension in zip(atom.type.shape, dimensions, strict=False):
        axes = split.get(dimension, ())
        is_free = all(set(axes).isdisjoint(earlier) for earlier in spec)
        spec.append(axes if is_free and length % strategy.count(axes) == 0 else ())
    return tuple(spec)


class StoredLike:
    """A value over the same dimensions as a weight, such as its gradient, is stored as that is."""

    def __init__(self, dimensions: Dimensions, specs: Mapping[Atom, Spec]) -> None:
        self._dimensions = dimensions
        self._specs: dict[tuple[tuple[int, int], ...], list[Axes]] = {}
        for atom, spec in specs.items():
            key, order = self._sorted(atom)
            self._specs.setdefault(key, [spec[axis] for axis in order])

    def _sorted(self, atom: Atom) -> tuple[tuple[tuple[int, int], ...], list[int]]:
        axes = list(zip(self._dimensions.of(atom), atom.type.shape, strict=False))
        order = sorted((i for i, (_, n) in enumerate(axes) if n > 1), key=axes.__getitem__)
        return tuple(axes[i] for i in order), order

    def get(self, atom: Atom) -> Spec | None:
        key, order = self._sorted(atom)
        if key not in self._specs:
            return None
        by_axis = dict(zip(order, self._specs[key], strict=True))
        return tuple(by_axis.get(axis, ()) for axis in range(len(atom.type.shape)))


def plan_shardings(
    dimensions: Dimensions,
    strategy: Strategy,
    batch_axes: Mapping[Atom, int],
    asked: Mapping[Atom, Spec],
    bucket_bytes: float,
) -> ShardingPlan:
    """`asked` holds the user's own shardings, which stay, and which related values follow."""
    graph = dimensions.graph
    given: list[Atom] = [*graph.params, *graph.arrays]
    inputs = [atom for atom in given if is_array(atom.type)]
    weights = [atom for atom in inputs if atom not in batch_axes]
    split = ShardingPlan(strategy, batch_axes, asked, bucket_bytes).split_dimensions(dimensions)
    batch = {dimensions.of(atom)[axis] for atom, axis in batch_axes.items()}
    if strategy.tensor:
        features = {d for atom in weights for d in dimensions.of(atom)} - batch
        split |= _feature_dimensions(dimensions, strategy, features, split.keys() - batch, batch)
    like_asked = StoredLike(dimensions, {a: s for a, s in asked.items() if a not in batch_axes})

    def stored(atom: Atom) -> Spec:
        axes = dimensions.of(atom)
        spec = list(computed_spec(atom, axes, split, strategy))
        if not batch.isdisjoint(axes):
            return tuple(spec)
        sharded = strategy.axes("fsdp")
        fitting = [
            axis
            for axis, length in enumerate(atom.type.shape)
            if length and length % strategy.count((*spec[axis], *sharded)) == 0
        ]
        if fitting:
            # An early axis is gathered and scattered with no transpose. But one that a loop steps
            # along, or that is much shorter than the rest, may run over stacked layers.
            parts, longest = strategy.count(sharded), max(atom.type.shape)
            axis = min(
                fitting,
                key=lambda i: (
                    not dimensions.divides(axes[i], parts),
                    len(spec[i]),
                    4 * atom.type.shape[i] < longest,
                ),
            )
            spec[axis] += sharded
        return like_asked.get(atom) or tuple(spec)

    specs = {atom: asked[atom] if atom in asked else stored(atom) for atom in inputs}
    return ShardingPlan(strategy, batch_axes, specs, bucket_bytes)


def _feature_dimensions(
    dimensions: Dimensions,
    strategy: Strategy,
    features: set[int],
    taken: Collection[int],
    batch: set[int],
) -> dict[int, Axes]:
    """At most one for each matmul: those that split the most FLOPs for each byte that is summed.

    In a transformer these are each layer's heads and hidden units, and never the residual stream.
    """
    uses: dict[int, list[tuple[int, Matmul]]] = defaultdict(list)
    for i, matmul in enumerate(dimensions.matmuls):
        for dimension in (*matmul.kept, *matmul.summed):
            uses[dimension].append((i, matmul))

    def bytes_for_a_flop(dimension: int) -> float:
        own = [matmul for _, matmul in uses[dimension]]
        sent = sum(matmul.result_bytes for matmul in own if dimension in matmul.summed)
        return sent / sum(matmul.flops for matmul in own)

    chosen, busy = {}, {i for dimension in taken for i, _ in uses[dimension]}
    parts = strategy.count(strategy.tensor)
    candidates = [d for d in sorted(features) if uses.get(d) and dimensions.divides(d, parts)]
    for dimension in sorted(candidates, key=bytes_for_a_flop):
        positions = {i for i, _ in uses[dimension]}
        # A dimension that a matmul has twice, as a recurrent weight does, cannot be split there.
        if busy.isdisjoint(positions) and len(positions) == len(uses[dimension]):
            chosen[dimension] = strategy.tensor
            busy |= positions
    return chosen


def estimated_seconds(
    plan: ShardingPlan, dimensions: Dimensions, whole_seconds: float, target: Target
) -> float:
    """Compute and communication on each device, for a step that takes `whole_seconds` on one."""
    strategy, split = plan.strategy, plan.split_dimensions(dimensions)
    shards, parts = strategy.count(strategy.batch), strategy.count(strategy.tensor)
    seconds = own_seconds = sent = 0.0
    for matmul in dimensions.matmuls:
        names = {name for d in (*matmul.kept, *matmul.summed) for name in split.get(d, ())}
        whole = matmul.flops / target.matmul_rate(matmul.dtype)
        seconds, own_seconds = seconds + whole, own_seconds + whole / strategy.count(names)
        if any(split.get(d, strategy.batch) != strategy.batch for d in matmul.summed):
            sent += 2 * (1 - 1 / parts) * matmul.result_bytes / shards
    # Values over the same dimensions are one weight and its optimizer state.
    weights = {
        dimensions.of(atom): atom
        for atom in plan.stored
        if atom not in plan.batch_axes and is_differentiable(atom.type)
    }
    for atom in weights.values():
        on_tensor = [name for axes in plan.stored[atom] for name in axes]
        own = nbytes(atom.type) / strategy.count(set(on_tensor).intersection(strategy.tensor))
        # Reducing a gradient passes it round the ring twice. Gathering for each pass adds one.
        sent += (2 + plan.is_gathered(atom)) * (1 - 1 / shards) * own
    elsewhere = max(0, whole_seconds - seconds) * plan.share_of_activations
    return own_seconds + elsewhere + sent / target.link_rate
