"""One way to cut a gradient into segments, and the chain of options that it gives."""

import abc
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from anfgrad.ir.analysis.cost import total_bytes
from anfgrad.ir.graph import Atom, Graph, Node
from anfgrad.ir.source import SourceInfo
from anfgrad.passes.extract import Liveness
from anfgrad.passes.recompute.chain import Chain, Option, Segment, peak_of, seconds_of, unnested
from anfgrad.passes.recompute.menus import Aim, Choice, Estimate, Menus, Piece
from anfgrad.passes.recompute.scratch import Expectation, ScratchFactors


class Segmentation(abc.ABC):
    """A forward graph that is cut at `cuts`. A subclass supplies the backward pass."""

    calls: Sequence[Node]  # For each segment.
    pieces: Sequence[Piece]
    waiting: Sequence[int]  # The bytes of later segments' gradients, while each runs backward.

    def __init__(self, graph: Graph, cuts: Sequence[int], menus: Menus) -> None:
        self.graph, self.cuts, self.menus = graph, cuts, menus
        self.liveness = Liveness(graph)
        self._chains: dict[tuple[tuple[float, ...], Aim, ScratchFactors], Chain] = {}

    @abc.abstractmethod
    def planned(self, options: Sequence[Option], lanes: int) -> Sequence[Node]:
        """The nodes that run by these options."""

    def slice_bytes(self, option: Option, lanes: int) -> float:
        return float(min(option.choice.chunk_bytes * lanes, self.menus.costs.target.chunk_bytes))

    def chain(self, chunk_sizes: tuple[float, ...], aim: Aim, factors: ScratchFactors) -> Chain:
        if (key := (chunk_sizes, aim, factors)) not in self._chains:
            crossing, last = self.liveness.crossing(), len(self.pieces) - 1
            menus = [
                self.menus.estimates(x, i == last, chunk_sizes, aim)
                for i, x in enumerate(self.pieces)
            ]
            # An input is charged to the first segment that may keep it; parameters exist anyway.
            keepers: dict[Atom, list[int]] = defaultdict(list)
            for i, (call, menu) in enumerate(zip(self.calls, menus, strict=True)):
                for j in {j for estimate in menu for j in estimate.kept_inputs}:
                    keepers[call.inputs[j]].append(i)
            for x in keepers.keys() & {*self.graph.params, *self.graph.arrays}:
                del keepers[x]
            segments = [
                self._segment(i, menu, keepers, crossing[self.cuts[i]], factors)
                for i, menu in enumerate(menus)
            ]
            self._chains[key] = Chain(segments)
        return self._chains[key]

    def _segment(
        self,
        i: int,
        estimates: Sequence[Estimate],
        keepers: Mapping[Atom, list[int]],
        entering: float,
        factors: ScratchFactors,
    ) -> Segment:
        call, number, menu = self.calls[i], self.menus.number(self.pieces[i]), []
        own = {j: x for j, x in enumerate(call.inputs) if x in keepers and keepers[x][0] == i}
        for e in estimates:
            # An input that a later segment may keep is charged here, whichever option is taken.
            inputs = {x for j, x in own.items() if j in e.kept_inputs or keepers[x][-1] > i}
            kept = e.kept + total_bytes(inputs)
            expected = Expectation(number, e.choice, e.working - e.kept, e.kept, e.cotangents)
            scratch = expected.scratch * factors.of(number, e.choice)
            peak = max(kept, entering + e.kept + scratch) + self.waiting[i]
            menu.append(Option(i, i + 1, kept, peak, e.seconds, e.flops, e.choice, (), expected))
        return Segment(menu, entering, *self.menus.costs.of_node(call))

    def with_fewer_variants(
        self, options: list[Option], chain: Chain, limit: float, slack: float
    ) -> list[Option]:
        """Each way to run a layer is more to compile, so it must save `slack` of the time."""
        most = seconds_of(options) * (1 + slack)
        if any(option.nested for option in options):
            alike = self._with_usual_choices(options, chain).fastest_within(limit)
            if alike and seconds_of(alike) <= most:
                return alike
        layers: dict[Piece, list[int]] = defaultdict(list)
        for i, option in enumerate(options):
            if not option.nested:
                layers[self.pieces[option.start]].append(i)
        for positions in layers.values():
            choices = [x for x, _ in Counter(options[i].choice for i in positions).most_common()]
            for rare in choices[::-1]:
                others = (x for x in choices if x != rare)
                plainer = (_with_choice(chain, options, positions, rare, x) for x in others)
                fitting = [x for x in plainer if seconds_of(x) <= most and peak_of(x) <= limit]
                if fitting:
                    options = min(fitting, key=seconds_of)
                    choices.remove(rare)
        return options

    def _with_usual_choices(self, options: Sequence[Option], chain: Chain) -> Chain:
        """The chain in which each layer runs as it most often does, within nests too."""
        counts = Counter((self.pieces[x.start], x.choice) for x in unnested(options))
        usual = dict(pair for pair, _ in reversed(counts.most_common()))
        menus = (
            [x for x in segment.menu if x.choice == usual[piece]] or segment.menu
            for piece, segment in zip(self.pieces, chain.segments, strict=True)
        )
        return Chain([replace(s, menu=menu) for s, menu in zip(chain.segments, menus, strict=True)])


def expecting(option: Option, nodes: Iterable[Node]) -> list[Node]:
    sources = ((node, node.source or SourceInfo()) for node in nodes)
    return [n._replace(source=s._replace(expectation=option.expectation)) for n, s in sources]


def _with_choice(
    chain: Chain, options: list[Option], positions: Sequence[int], old: Choice, new: Choice
) -> list[Option]:
    changed = list(options)
    for i in (i for i in positions if options[i].choice == old):
        menu = chain.segments[options[i].start].menu
        changed[i] = next((option for option in menu if option.choice == new), options[i])
    return changed
