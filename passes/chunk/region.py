"""Finds, from the dataflow, the nodes that can run in slices so that a large value never exists."""

import math
from collections import defaultdict
from dataclasses import dataclass

from anfgrad.ir.analysis.cost import matmul_flops
from anfgrad.ir.graph import Atom, Graph, Var
from anfgrad.ir.types import nbytes, size
from anfgrad.passes.chunk.axes import Split, lengths, splits


@dataclass(frozen=True)
class Region:
    length: int  # Every axis that is sliced has a multiple of this length.
    split_of: dict[int, Split]  # By node position.
    inner: set[Atom]  # The large values that exist only as slices.
    # A loop must end before anything reads its sums or the whole of its results. So a region may
    # be several loops, each of which computes the inner values that it needs for itself.
    loop_of: dict[int, int]


class RegionFinder:
    def __init__(self, graph: Graph, limit: float) -> None:
        self.graph, self.limit = graph, limit
        self.producer: dict[Atom, int] = {}
        self.readers: dict[Atom, list[int]] = defaultdict(list)
        for i, node in enumerate(graph.nodes):
            self.producer.update(dict.fromkeys(node.outputs, i))
            for atom in node.inputs:
                self.readers[atom].append(i)

    def around(self, seed: Var, axis: int) -> Region | None:
        split_of, inner = self._spread(seed, axis)
        if seed not in inner:
            return None
        nodes = self.graph.nodes
        length = math.gcd(*(n for i, split in split_of.items() for n in lengths(nodes[i], split)))
        if length == 1:
            return None
        self._bridge(split_of, length)
        return Region(length, split_of, inner, self._loops(split_of))

    def _spread(self, seed: Var, axis: int) -> tuple[dict[int, Split], set[Atom]]:
        """From one large value to its producer and readers, and on to their large values."""
        nodes, results = self.graph.nodes, set(self.graph.outputs)
        split_of: dict[int, Split] = {}
        axis_of: dict[Atom, int] = {seed: axis}
        pending: list[Atom] = [seed]
        inner: set[Atom] = set()

        def is_like_seed(atom: Atom) -> bool:
            """A mask of the seed's size is worth slicing too, though it has fewer bytes."""
            return nbytes(atom.type) > self.limit or size(atom.type) >= size(seed.type)

        def join(i: int, value: Atom) -> bool:
            node, axis = nodes[i], axis_of[value]
            for split in [split_of[i]] if i in split_of else splits(node):
                pairs = [
                    *zip(node.inputs, split.inputs, strict=True),
                    *((v, split.output) for v in node.outputs),
                ]
                if all(at == axis for atom, at in pairs if atom is value):
                    split_of[i] = split
                    for atom, at in pairs:
                        is_large = is_like_seed(atom) and atom in self.producer
                        if is_large and at is not None and atom not in axis_of:
                            axis_of[atom] = at
                            pending.append(atom)
                    return True
            return False

        while pending:
            value = pending.pop()
            if join(self.producer[value], value) and value not in results:
                joined = [join(i, value) for i in self.readers[value]]
                inner.update([value] if all(joined) else ())
        return split_of, inner

    def _bridge(self, split_of: dict[int, Split], length: int) -> None:
        """Add the cheap nodes that lead from the region back into it, as a row's maximum does."""
        nodes = self.graph.nodes
        span = range(min(split_of), max(split_of) + 1)
        axis_of: dict[Atom, int | None] = {}
        bridges: dict[int, Split] = {}
        for i in span:
            node, split = nodes[i], split_of.get(i)
            known = [(j, axis_of[x]) for j, x in enumerate(node.inputs) if x in axis_of]
            if split is None and known and not matmul_flops(node):
                fitting = (s for s in splits(node) if all(s.inputs[j] == at for j, at in known))
                split = next((s for s in fitting if not math.gcd(*lengths(node, s)) % length), None)
                if split is not None and split.output is not None:
                    bridges[i] = split
            if split is not None and split.output is not None:
                axis_of.update(dict.fromkeys(node.outputs, split.output))
        for i in reversed(bridges):
            if any(reader in split_of for v in nodes[i].outputs for reader in self.readers[v]):
                split_of[i] = bridges[i]

    def _loops(self, split_of: dict[int, Split]) -> dict[int, int]:
        loop_of: dict[int, int] = {}
        after: dict[Atom, int] = {}  # The last loop that a value waits for.
        for i in range(min(split_of), max(split_of) + 1):
            node = self.graph.nodes[i]
            if i in split_of:
                pairs = zip(node.inputs, split_of[i].inputs, strict=True)
                waits = [
                    after[x] + (not self.flows(x, at, split_of)) for x, at in pairs if x in after
                ]
                loop_of[i] = max(waits, default=0)
                after.update(dict.fromkeys(node.outputs, loop_of[i]))
            elif waits := [after[x] for x in node.inputs if x in after]:
                after.update(dict.fromkeys(node.outputs, max(waits)))
        return loop_of

    def flows(self, atom: Atom, axis: int | None, split_of: dict[int, Split]) -> bool:
        """Whether the region makes `atom` in the very slices that a reader wants along `axis`."""
        split = split_of.get(self.producer.get(atom, -1))
        return split is not None and axis is not None and split.output == axis
