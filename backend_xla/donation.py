"""Which launch may write its outputs over which of its inputs."""

from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

from anfgrad.backend_xla.partition import Part
from anfgrad.ir.graph import Atom, Graph, last_reads
from anfgrad.ir.types import is_array

# Positions of an input and of the output that takes its buffer.
Pairs = tuple[tuple[int, int], ...]


def plan_donation(
    graph: Graph,
    parts: Sequence[Part],
    donated: Collection[Atom],
    shardings: Mapping[Atom, Any],
    *,
    intermediates: bool,
) -> list[Pairs]:
    """The user's `donated` arguments are reused at their last read, as are our `intermediates`.

    Reusing those spares an allocation, but XLA often has to copy the old value first.
    """
    results = set(graph.outputs)
    last_reader = last_reads([part.inputs for part in parts], graph.outputs)
    ours = {output for part in parts for output in part.outputs}
    # A step returns its new state in the order in which it took the old, as `jax.jit` assumes too.
    successor: dict[Atom, Atom] = {
        graph.params[i]: graph.outputs[j]
        for i, j in _by_type(
            [
                (i, param)
                for i, param in enumerate(graph.params)
                if param in donated and param not in results
            ],
            [(j, output) for j, output in enumerate(graph.outputs) if output in ours],
            shardings,
        )
    }

    def dying(i: int, part: Part) -> set[int]:
        return {
            position
            for position, atom in enumerate(part.inputs)
            if last_reader[atom] == i
            and (atom in successor or (intermediates and atom in ours))
            and part.inputs.count(atom) == 1
        }

    # Launches of one graph donate alike, or they could not share its executable.
    everywhere: dict[Graph, set[int]] = {}
    for i, part in enumerate(parts):
        positions = dying(i, part)
        everywhere[part.graph] = everywhere.get(part.graph, positions) & positions

    def pairs(part: Part) -> Pairs:
        place: dict[Atom | None, int] = {output: j for j, output in enumerate(part.outputs)}
        positions = sorted(everywhere[part.graph])
        wanted = [(i, place.get(successor.get(part.inputs[i]))) for i in positions]
        paired = {j: i for i, j in wanted if j is not None}
        spare = _by_type(
            [(i, part.inputs[i]) for i, j in wanted if j is None],
            [(j, output) for j, output in enumerate(part.outputs) if j not in paired],
            shardings,
        )
        return (*((i, j) for j, i in paired.items()), *spare)

    chosen: dict[Hashable, Pairs] = {}
    keys = [(p.graph, *map(shardings.get, (*p.inputs, *p.outputs))) for p in parts]
    for key, part in zip(keys, parts, strict=True):
        if key not in chosen:
            chosen[key] = pairs(part)
    return [chosen[key] for key in keys]


def _by_type(
    inputs: Iterable[tuple[int, Atom]],
    outputs: Iterable[tuple[int, Atom]],
    shardings: Mapping[Atom, Any],
) -> Pairs:
    def kind(atom: Atom) -> Hashable:
        return atom.type.shape, atom.type.dtype, shardings.get(atom)

    waiting: dict[Hashable, deque[int]] = defaultdict(deque)
    for i, atom in inputs:
        if is_array(atom.type):
            waiting[kind(atom)].append(i)
    queues = ((waiting[kind(atom)], j) for j, atom in outputs)
    return tuple((queue.popleft(), j) for queue, j in queues if queue)
