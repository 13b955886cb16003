"""Finds, from the dataflow, the nodes that can run in slices so that a large value never exists."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass

from anfgrad.ir.analysis.axis_flow import AxisFlow, lengths
from anfgrad.ir.analysis.cost import matmul_flops
from anfgrad.ir.families import EXTREMES, VIEWS
from anfgrad.ir.graph import Atom, Graph, Var
from anfgrad.ir.types import nbytes, size
from anfgrad.passes.chunk.slicing import sliceable_flows


@dataclass(frozen=True)
class Region:
    length: int  # Every axis that is sliced has a multiple of this length.
    flow_of: dict[int, AxisFlow]  # By node position.
    inner: set[Atom]  # The large values that exist only as slices.
    # A loop must end before anything reads its sums or the whole of its results. So a region may
    # be several loops, each of which computes the inner values that it needs for itself.
    loop_of: dict[int, int]
    compared: set[Atom]  # Those that are compared with their own maximum or minimum.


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
        flow_of, inner = self._grow(seed, axis)
        if seed not in inner:
            return None
        nodes = self.graph.nodes
        length = math.gcd(*(n for i, flow in flow_of.items() for n in lengths(nodes[i], flow)))
        if length == 1:
            return None
        self._bridge(flow_of, length)
        compared = self._keep_extremes_exact(flow_of, inner)
        return Region(length, flow_of, inner, self._loops(flow_of), compared)

    def _keep_extremes_exact(self, flow_of: dict[int, AxisFlow], inner: set[Atom]) -> set[Atom]:
        """A maximum's derivative looks for `x == max(x)`, and two loops may round `x` differently.

        So a loop that computes `x` takes its maximum again too. If it cannot, `x` stays whole.
        """
        nodes, compared = self.graph.nodes, set()
        for i in (i for i, node in enumerate(nodes) if node.op.name == "eq"):
            x = nodes[i].inputs[0]
            if self.producer.get(x) not in flow_of or not (path := self._from_extreme(i)):
                continue
            compared.add(x)
            steps = [(reader, nodes[made].outputs[0]) for reader, made in itertools.pairwise(path)]
            if all(i in flow_of for i in path) and all(
                self.makes_in_slices(v, flow_of[j].inputs[-1], flow_of) for j, v in steps
            ):
                inner.update(v for _, v in steps)
            else:
                inner.discard(x)
        return compared

    def _from_extreme(self, comparison: int) -> list[int]:
        """The nodes of `x == view(max(x))`, last first, if that is what the comparison is."""
        nodes, path = self.graph.nodes, [comparison]
        while (i := self.producer.get(nodes[path[-1]].inputs[-1])) is not None:
            path.append(i)
            if nodes[i].op.name not in VIEWS:
                is_own = nodes[i].inputs[:1] == nodes[comparison].inputs[:1]
                return path if is_own and nodes[i].op.name in EXTREMES else []
        return []

    def _grow(self, seed: Var, axis: int) -> tuple[dict[int, AxisFlow], set[Atom]]:
        """From one large value to its producer and readers, and on to their large values."""
        nodes, results = self.graph.nodes, set(self.graph.outputs)
        flow_of: dict[int, AxisFlow] = {}
        axis_of: dict[Atom, int] = {seed: axis}
        pending: list[Atom] = [seed]
        inner: set[Atom] = set()

        def is_like_seed(atom: Atom) -> bool:
            """A mask of the seed's size is worth slicing too, though it has fewer bytes."""
            return nbytes(atom.type) > self.limit or size(atom.type) >= size(seed.type)

        def join(i: int, value: Atom) -> bool:
            node, axis = nodes[i], axis_of[value]
            for flow in [flow_of[i]] if i in flow_of else sliceable_flows(node):
                pairs = [
                    *zip(node.inputs, flow.inputs, strict=True),
                    *((v, flow.output) for v in node.outputs),
                ]
                if all(at == axis for atom, at in pairs if atom is value):
                    flow_of[i] = flow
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
        return flow_of, inner

    def _bridge(self, flow_of: dict[int, AxisFlow], length: int) -> None:
        """Add the cheap nodes that lead from the region back into it, as a row's maximum does."""
        nodes = self.graph.nodes
        span = range(min(flow_of), max(flow_of) + 1)
        axis_of: dict[Atom, int | None] = {}
        bridges: dict[int, AxisFlow] = {}
        for i in span:
            node, flow = nodes[i], flow_of.get(i)
            known = [(j, axis_of[x]) for j, x in enumerate(node.inputs) if x in axis_of]
            if flow is None and known and not matmul_flops(node):
                fitting = (
                    s for s in sliceable_flows(node) if all(s.inputs[j] == at for j, at in known)
                )
                flow = next((s for s in fitting if not math.gcd(*lengths(node, s)) % length), None)
                if flow is not None and flow.output is not None:
                    bridges[i] = flow
            if flow is not None and flow.output is not None:
                axis_of.update(dict.fromkeys(node.outputs, flow.output))
        for i in reversed(bridges):
            if any(reader in flow_of for v in nodes[i].outputs for reader in self.readers[v]):
                flow_of[i] = bridges[i]

    def _loops(self, flow_of: dict[int, AxisFlow]) -> dict[int, int]:
        loop_of: dict[int, int] = {}
        after: dict[Atom, int] = {}  # The last loop that a value waits for.
        for i in range(min(flow_of), max(flow_of) + 1):
            node = self.graph.nodes[i]
            if i in flow_of:
                pairs = zip(node.inputs, flow_of[i].inputs, strict=True)
                waits = [
                    after[x] + (not self.makes_in_slices(x, at, flow_of))
                    for x, at in pairs
                    if x in after
                ]
                loop_of[i] = max(waits, default=0)
                after.update(dict.fromkeys(node.outputs, loop_of[i]))
            elif waits := [after[x] for x in node.inputs if x in after]:
                after.update(dict.fromkeys(node.outputs, max(waits)))
        return loop_of

    def makes_in_slices(self, atom: Atom, axis: int | None, flow_of: dict[int, AxisFlow]) -> bool:
        """Whether the region makes `atom` in the very slices that a reader wants along `axis`."""
        flow = flow_of.get(self.producer.get(atom, -1))
        return flow is not None and axis is not None and flow.output == axis
