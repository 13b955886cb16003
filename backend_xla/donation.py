"""Which launch may write its outputs over which of its inputs."""

import functools
from collections.abc import Hashable, Sequence
from typing import TypeVar

from anfgrad.backend_xla.partition import Part
from anfgrad.backend_xla.placement import Placement
from anfgrad.ir import ops
from anfgrad.ir.analysis.successors import successors
from anfgrad.ir.families import IN_PLACE
from anfgrad.ir.graph import Atom, Graph, last_reads, selected
from anfgrad.ir.target import Target
from anfgrad.ir.types import TOKEN

T = TypeVar("T")
# Positions of an input and of the output that takes its buffer.
Pairs = list[tuple[int, int]]


def with_donations(
    parts: Sequence[Part],
    step: Graph,
    donated: Sequence[bool],
    placement: Placement,
    target: Target,
) -> list[Part]:
    """The arguments that the user has `donated` are reused at their last read.

    On the host's heap, so are our own intermediates, which spares an allocation. Elsewhere it does
    not pay, since XLA often has to copy the old value first, unless only a part of it is written.
    """
    sharding_of = (placement.shardings if placement.is_planned else {}).get
    results = set(step.outputs)
    last_reader = last_reads([part.inputs for part in parts], step.outputs)
    ours = {output for part in parts for output in part.outputs}
    given_up = selected((x for x in step.params if x.type is not TOKEN), donated)
    successor = successors(
        (x for x in given_up if x not in results),
        (y for y in step.outputs if y in ours),
        sharding_of,
    )

    written_in_part = functools.cache(_written_in_part)

    def dying(i: int, part: Part) -> set[int]:
        partly = written_in_part(part.graph).values()
        return {
            position
            for position, atom in enumerate(part.inputs)
            if last_reader[atom] == i
            and (
                atom in successor
                or (atom in ours and (target.uses_host_heap or position in partly))
            )
            and part.inputs.count(atom) == 1
        }

    # Launches of one graph donate alike, or they could not share its executable.
    everywhere: dict[Graph, set[int]] = {}
    for i, part in enumerate(parts):
        positions = dying(i, part)
        everywhere[part.graph] = everywhere.get(part.graph, positions) & positions

    def pairs(part: Part) -> Pairs:
        inputs = {part.inputs[i]: i for i in sorted(everywhere[part.graph])}
        outputs: dict[Atom, int] = {output: j for j, output in enumerate(part.outputs)}
        partly = written_in_part(part.graph).items()
        paired: dict[Atom, Atom] = {
            part.inputs[i]: part.outputs[j] for j, i in partly if part.inputs[i] in inputs
        }
        free = set(outputs).difference(paired.values())
        paired |= {x: successor[x] for x in inputs if x not in paired and successor.get(x) in free}
        taken = set(paired.values())
        paired |= successors(
            (x for x in inputs if x not in paired),
            (y for y in outputs if y not in taken),
            sharding_of,
        )
        return [(inputs[x], outputs[y]) for x, y in paired.items()]

    chosen: dict[Hashable, Pairs] = {}
    keys = [(p.graph, *map(sharding_of, (*p.inputs, *p.outputs))) for p in parts]
    for key, part in zip(keys, parts, strict=True):
        if key not in chosen:
            chosen[key] = pairs(part)
    return [
        part if part.body else _donated_first(part, chosen[key])
        for key, part in zip(keys, parts, strict=True)
    ]


def _written_in_part(graph: Graph) -> dict[int, int]:
    """The position of each output that is a parameter with some slices replaced, and that one's."""
    origin: dict[Atom, int] = {param: i for i, param in enumerate(graph.params)}
    for node in graph.nodes:
        pairs = {0: 0} if node.op.name in IN_PLACE else {}
        if isinstance(node.op, ops.Call) and not IN_PLACE.isdisjoint(node.op.features):
            pairs = _written_in_part(node.op.graph)
        elif isinstance(node.op, ops.Fence):
            pairs = {i: i for i in range(len(node.inputs))}
        origin |= {
            node.outputs[j]: origin[node.inputs[i]]
            for j, i in pairs.items()
            if node.inputs[i] in origin
        }
    return {j: origin[y] for j, y in enumerate(graph.outputs) if y in origin}


def _donated_first(part: Part, pairs: Pairs) -> Part:
    """`jax.jit` pairs donated inputs with outputs in order, so this order states our pairing."""

    def leading(items: Sequence[T], side: int) -> tuple[T, ...]:
        order = dict.fromkeys((*(pair[side] for pair in pairs), *range(len(items))))
        return tuple(items[i] for i in order)

    old = part.graph
    graph = Graph(leading(old.params, 0), old.nodes, leading(old.outputs, 1), old.name)
    return Part(graph, leading(part.inputs, 0), leading(part.outputs, 1), part.source, len(pairs))
