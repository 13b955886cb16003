"""One way to cut a gradient into segments, and the chain of options that it gives."""

import abc
import enum
import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from anfgrad.ir import ops
from anfgrad.ir.analysis.cost import total_bytes
from anfgrad.ir.graph import Atom, Graph, Node, Op
from anfgrad.ir.source import SourceInfo
from anfgrad.ir.target import Target
from anfgrad.ir.types import is_differentiable
from anfgrad.passes.extract import Liveness
from anfgrad.passes.recompute.chain import Chain, Option, Segment, by_segment, peak_of, seconds_of
from anfgrad.passes.recompute.loops import LoopPolicy
from anfgrad.passes.recompute.menus import Aim, Choice, Menus, OnASlice, Piece
from anfgrad.passes.recompute.microbatches import Run, runs_of, split_options
from anfgrad.passes.recompute.scratch import Expectation, ScratchFactors

_SLACK_FOR_ONE_SIZE = 0.06


class Offloaded(enum.Enum):
    """What the planner may expect to wait in the host's memory, and so to take none of its room."""

    NOTHING, GRADIENTS, RESIDUALS_TOO = enum.auto(), enum.auto(), enum.auto()


class Offer(NamedTuple):
    """What the segments' menus are to hold."""

    chunk_sizes: tuple[float, ...]
    aim: Aim
    factors: ScratchFactors
    slices: tuple[int, ...] = ()  # The numbers of microbatches.
    offloaded: Offloaded = Offloaded.NOTHING


class Segmentation(abc.ABC):
    """A forward graph that is cut at `cuts`. A subclass supplies the backward pass."""

    calls: Sequence[Node]  # For each segment.
    pieces: Sequence[Piece]
    waiting: Sequence[int]  # The bytes of later segments' gradients, while each runs backward.

    def __init__(self, graph: Graph, cuts: Sequence[int], menus: Menus) -> None:
        self.graph, self.cuts, self.menus = graph, cuts, menus
        self.liveness = Liveness(graph)
        self._chains: dict[Offer, Chain] = {}

    @abc.abstractmethod
    def planned(self, options: Sequence[Option], lanes: int) -> Sequence[Node]:
        """The nodes that run by these options."""

    def slice_bytes(self, option: Option, lanes: int) -> float:
        return float(min(option.choice.chunk_bytes * lanes, self.menus.costs.target.chunk_bytes))

    def chain(self, offer: Offer) -> Chain:
        if offer not in self._chains:
            whole = self._segments(0, self.pieces, offer, 1.0)
            splits: dict[tuple[int, bool], list[Option]] = defaultdict(list)
            for run in self._runs if offer.slices else ():
                for option in self._splits(run, offer, whole):
                    splits[option.start, option.is_one_segment].append(option)
            self._chains[offer] = Chain(
                [
                    replace(x, menu=[*x.menu, *splits[i, True]], runs=splits[i, False])
                    for i, x in enumerate(whole)
                ]
            )
        return self._chains[offer]

    @functools.cached_property
    def _runs(self) -> list[Run]:
        joints = [x.joint(LoopPolicy(), x.op.mark or ops.Cell()) for x in self.pieces]
        return list(runs_of(self.calls, joints, self.menus.slicer))

    @property
    def most_slices(self) -> int:
        return max((run.window(1, self.menus.costs.target).length for run in self._runs), default=1)

    def _splits(self, run: Run, offer: Offer, whole: Sequence[Segment]) -> Iterator[Option]:
        target = self.menus.costs.target
        # Slices are small already, so one size of chunk will do for what is still large.
        inner = offer._replace(chunk_sizes=offer.chunk_sizes[-2:][:1])
        for window in dict.fromkeys(run.window(count, target) for count in offer.slices):
            if window.size == window.length:
                continue
            pieces = [OnASlice(x, e, window) for x, e in zip(self.pieces[run.start :], run.entries)]
            sliced = self._segments(run.start, pieces, inner, window.size / window.length)
            if all(segment.menu for segment in sliced):
                yield from split_options(run, window, sliced, whole, self._waiting(offer), target)

    def _waiting(self, offer: Offer) -> Sequence[int]:
        return self.waiting if offer.offloaded is Offloaded.NOTHING else [0] * len(self.waiting)

    def _pending_cotangents(self, i: int) -> int:
        """Those of a segment's inputs that later ones read too, as a residual connection does."""
        last_read, stop = self.liveness.last_read, self.cuts[i + 1]
        inputs = set(self.calls[i].inputs).difference(self.graph.params, self.graph.arrays)
        return total_bytes(
            x for x in inputs if is_differentiable(x.type) and last_read.get(x, 0) >= stop
        )

    def _segments(
        self, start: int, pieces: Sequence[Piece | OnASlice], offer: Offer, share: float
    ) -> list[Segment]:
        """From `start` on, for that share of the examples."""
        crossing, last = self.liveness.crossing(), len(self.pieces) - 1
        menus = {
            i: self.menus.estimates(x, i == last, offer.chunk_sizes, offer.aim)
            for i, x in enumerate(pieces, start)
        }
        waiting_bytes = self._waiting(offer)
        # An input is charged to the first segment that may keep it; parameters exist anyway.
        keepers: dict[Atom, list[int]] = defaultdict(list)
        for i, menu in menus.items():
            for j, x in enumerate(self.calls[i].inputs):
                if any(j in estimate.kept_inputs for estimate in menu):
                    keepers[x].append(i)
        for x in keepers.keys() & {*self.graph.params, *self.graph.arrays}:
            del keepers[x]

        def segment(i: int, piece: Piece | OnASlice) -> Segment:
            call, number, menu = self.calls[i], self.menus.number(piece), []
            own = {j: x for j, x in enumerate(call.inputs) if x in keepers and keepers[x][0] == i}
            entering = share * crossing[self.cuts[i]]
            waiting = waiting_bytes[i] * (share == 1) + share * self._pending_cotangents(i)
            for e in menus[i]:
                # An input that a later segment may keep is charged here, whichever option is taken.
                inputs = {x for j, x in own.items() if j in e.kept_inputs or keepers[x][-1] > i}
                kept = e.kept + share * total_bytes(inputs)
                expected = Expectation(number, e.choice, e.working - e.kept, e.kept, e.cotangents)
                scratch = expected.scratch * offer.factors.of(number, e.choice)
                peak = max(kept, entering + e.kept + scratch) + waiting
                figures = kept, peak, e.seconds, e.flops
                menu.append(Option(i, i + 1, *figures, e.choice, expectation=expected))
            if offer.offloaded is Offloaded.RESIDUALS_TOO and share == 1:
                menu += [_sent(option, self.menus.costs.target) for option in menu]
            return Segment(menu, entering, *self.menus.costs.of_node(call))

        return [segment(i, piece) for i, piece in enumerate(pieces, start)]

    def with_fewer_variants(
        self, options: list[Option], chain: Chain, limit: float, slack: float
    ) -> list[Option]:
        """Each way to run a layer is more to compile, so it must save `slack` of the time."""
        if len(counts := _microbatch_counts(options)) > 1:
            chains = [_with_one_count(chain, count) for count in sorted(counts)]
            found = [(plan, x) for x in chains if (plan := x.fastest_within(limit))]
            plan, simpler = min(found, key=lambda x: seconds_of(x[0]), default=(options, chain))
            # Every layer would be compiled again for each size of microbatch.
            if seconds_of(plan) <= seconds_of(options) * (1 + max(slack, _SLACK_FOR_ONE_SIZE)):
                options, chain = plan, simpler
        most = seconds_of(options) * (1 + slack)
        if not all(option.is_one_segment for option in options):
            alike = self._with_usual_choices(options, chain).fastest_within(limit)
            if alike and seconds_of(alike) <= most:
                return alike
        layers: dict[Piece, list[int]] = defaultdict(list)
        for i, option in enumerate(options):
            if option.is_one_segment:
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
        counts = Counter((self.pieces[x.start], x.choice) for x in by_segment(options))
        usual = dict(pair for pair, _ in reversed(counts.most_common()))
        menus = (
            [x for x in segment.menu if x.choice == usual.get(piece)] or segment.menu
            for piece, segment in zip(self.pieces, chain.segments, strict=True)
        )
        return Chain([replace(s, menu=menu) for s, menu in zip(chain.segments, menus, strict=True)])


def _sent(option: Option, target: Target) -> Option:
    """What it keeps goes to the host and back, beside a neighbour's work."""
    seconds = 2 * option.kept / target.host_link_rate
    # Even a transfer that is hidden takes the link from the weights and the optimizer's state.
    hidden = min(0.75 * seconds, option.seconds / 2) if target.launches_overlap_work else 0
    return replace(option, kept=0, seconds=option.seconds + seconds - hidden)


def expecting(option: Option, nodes: Iterable[Node]) -> list[Node]:
    sources = ((node, node.source or SourceInfo()) for node in nodes)
    return [n._replace(source=s._replace(expectation=option.expectation)) for n, s in sources]


def in_microbatches(option: Option, nodes: Iterable[Node]) -> list[Node]:
    def marked(op: Op) -> Op:
        if isinstance(op, ops.Call) and op.mark is not None:
            return replace(op, microbatches=option.microbatches)
        return op

    return [n._replace(op=marked(n.op)) if option.microbatches else n for n in nodes]


def _microbatch_counts(options: Iterable[Option]) -> set[float]:
    own = {x.microbatches.slices for x in options if x.microbatches}
    return own.union(*(_microbatch_counts(x.nested) for x in options))


def _with_one_count(chain: Chain, count: float) -> Chain:
    def among(options: Sequence[Option]) -> list[Option]:
        return [x for x in options if not x.microbatches or x.microbatches.slices == count]

    return Chain([replace(x, menu=among(x.menu), runs=among(x.runs)) for x in chain.segments])


def _with_choice(
    chain: Chain, options: list[Option], positions: Sequence[int], old: Choice, new: Choice
) -> list[Option]:
    changed = list(options)
    for i in (i for i in positions if options[i].choice == old):
        menu = chain.segments[options[i].start].menu
        changed[i] = next((option for option in menu if option.choice == new), options[i])
    return changed
