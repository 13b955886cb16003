"""Chooses the cuts, the sizes of slice and the options for one gradient, under an allowance."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anfgrad.ir import ops
from anfgrad.ir.graph import Node
from anfgrad.ir.types import nbytes
from anfgrad.passes.recompute.chain import Option, peak_of, seconds_of, unnested
from anfgrad.passes.recompute.menus import Aim, largest_value
from anfgrad.passes.recompute.scratch import ScratchFactors
from anfgrad.passes.recompute.segmentation import Offer, Offloaded, Segmentation

# No plan may take more than this many times the FLOPs of the fastest.
MOST_FLOPS = 4.0
# Slices are tried at these shares of the allowance.
CHUNK_SHARES = (1 / 8, 1 / 32)
# With more, the launches would cost more than thinner slices save.
_MOST_MICROBATCHES = 32
_NEARLY_AS_FAST = 1.15
# For a plan that takes so many times as long as the fastest, layers are tried in parts. Those have
# more executables, and so must be faster by the second factor.
_SLOW, _FINER_GAIN = 1.5, 1.05
# Microbatches are more executables, so the smallest plan has them only to be this much smaller.
_WORTH_SPLITTING = 1.1
# Plans whose peaks are within this factor count as equally small.
_STEP = 1.03
# A plan may take this much more time, to be quicker to compile. Thin slices are slow to compile.
_SLACK = {Aim.WITHIN_A_LIMIT: 0.015, Aim.SMALLEST: 0.1}


class Allowance(NamedTuple):
    size: float  # The working memory that a gradient may use.
    factors: ScratchFactors = ScratchFactors()
    offloaded: Offloaded = Offloaded.NOTHING

    def less(self, held: float) -> "Allowance":
        return self._replace(size=max(self.size - held, 0))

    def times(self, share: float) -> "Allowance":
        return self._replace(size=self.size * share)


# Nothing fits the second, which gives the smallest plan, with the thinnest slices.
UNLIMITED, SMALLEST = Allowance(math.inf), Allowance(0)


@dataclass(frozen=True)
class Plan:
    """What the planner expects of the marks that it placed."""

    peak: float = 0.0  # The gradient's working bytes, by the model.
    chunk_bytes: float = math.inf  # Outside the calls that have a size of their own.
    is_fastest: bool = True
    is_smallest: bool = True
    gradients: int = 0

    def merged(self, other: "Plan") -> "Plan":
        """The plan of a step that runs both, one after the other."""
        return Plan(
            max(self.peak, other.peak),
            min(self.chunk_bytes, other.chunk_bytes),
            self.is_fastest and other.is_fastest,
            self.is_smallest and other.is_smallest,
            self.gradients + other.gradients,
        )


_Found = tuple[Segmentation, list[Option]]


class Problem:
    """One gradient, with each way to cut it into segments."""

    def __init__(
        self, segmentations: Sequence[Segmentation], finer: Callable[[], list[Segmentation]] = list
    ) -> None:
        self._finer = functools.cache(finer)
        self.segmentations, self.graph = segmentations, segmentations[0].graph
        target = segmentations[0].menus.costs.target
        self.default, self.least = target.chunk_bytes, target.smallest_chunk_bytes
        self.largest = largest_value(self.graph.nodes)
        # No plan slices these. A thicker slice than they are would set the floor.
        passed = segmentations[-1].liveness.crossing()[list(segmentations[-1].cuts)]
        self.widest = max([*passed, *(nbytes(x.type) for x in self.graph.params)])

    def solve(self, allowance: Allowance, lanes: int) -> tuple[Sequence[Node], Plan]:
        limit, factors, offloaded = allowance
        aim = Aim.FASTEST if limit == math.inf else Aim.WITHIN_A_LIMIT
        whole = Offer((self.default,), aim, factors, (), offloaded)
        first = self.segmentations[-1 if self.largest > self.default else 0]
        fastest = first.chain(whole).fastest
        if peak_of(fastest) <= limit:
            return first.planned(fastest, lanes), _plan(fastest, self.default, lanes, True, False)
        thin = self._thin(whole, lanes)
        found = self._within_limit(whole, thin, fastest, limit, lanes)
        if is_smallest := found is None:
            limit = self._least_peak(thin := thin._replace(factors=ScratchFactors()))
        while found is None:
            found = self._fastest(fastest, [thin], limit := limit * _STEP + 1)
        segments, options = found
        # A segment that is inlined has no call to hold its size of slice, so the step takes that.
        choices = [option.choice for option in unnested(options)]
        inlined = [choice for choice in choices if not _stays_a_call(choice.mark)]
        size = min(choice.chunk_bytes for choice in inlined or choices)
        return segments.planned(options, lanes), _plan(options, size, lanes, False, is_smallest)

    def _thin(self, whole: Offer, lanes: int) -> Offer:
        """The smallest plans have one size of slice.

        Segments that chose their own would fill the limit by the model, which leaves out kernels'
        scratch space.
        """
        unsliced = self._least_peak(whole._replace(factors=ScratchFactors()))
        sizes = self._chunk_sizes(min(unsliced / 3, self.widest / 2 / min(CHUNK_SHARES)))
        plain = Offer(sizes[:1], Aim.SMALLEST, ScratchFactors(), (), whole.offloaded)
        split = plain._replace(slices=self._slices(math.inf, lanes)[-1:])
        pays = self._least_peak(split) * _WORTH_SPLITTING < self._least_peak(plain)
        return (split if pays else plain)._replace(factors=whole.factors)

    def _within_limit(
        self, whole: Offer, thin: Offer, fastest: Sequence[Option], limit: float, lanes: int
    ) -> _Found | None:
        slices = self._slices(peak_of(fastest) / max(limit, 1), lanes)
        # Estimates of chunks take longest, and cannot gain much on a plan that is nearly as fast.
        found = self._fastest(fastest, [whole._replace(slices=slices)], limit)
        if found and seconds_of(found[1]) <= _NEARLY_AS_FAST * seconds_of(fastest):
            return found
        offers = [usual := whole._replace(chunk_sizes=self._chunk_sizes(limit), slices=slices)]
        if limit <= _STEP * self._least_peak(usual):
            if limit <= _STEP * self._least_peak(thin):
                return None
            sizes = tuple(sorted({*thin.chunk_sizes, *usual.chunk_sizes[-2:]}))
            offers = [usual._replace(chunk_sizes=sizes), thin]  # Only some may need thin slices.
        found = self._fastest(fastest, offers, limit)
        if found and seconds_of(found[1]) > _SLOW * seconds_of(fastest):
            finer = self._fastest(fastest, [usual._replace(slices=())], limit, self._finer())
            if finer and seconds_of(finer[1]) * _FINER_GAIN < seconds_of(found[1]):
                return finer
        return found

    def _least_peak(self, menus: Offer) -> float:
        return min(each.chain(menus).least_peak() for each in self.segmentations)

    def _fastest(
        self,
        unlimited: Sequence[Option],
        every: Sequence[Offer],
        limit: float,
        among: Sequence[Segmentation] | None = None,
    ) -> _Found | None:
        most_flops = MOST_FLOPS * sum(option.flops for option in unlimited)
        found = [
            (options, segments, menus)
            for segments, menus in itertools.product(
                self.segmentations if among is None else among, every
            )
            if (options := segments.chain(menus).fastest_within(limit)) is not None
            and sum(option.flops for option in options) <= most_flops
        ]
        if not found:
            return None
        options, segments, menus = min(found, key=lambda entry: seconds_of(entry[0]))
        chain = segments.chain(menus)
        return segments, segments.with_fewer_variants(options, chain, limit, _SLACK[menus.aim])

    def _slices(self, excess: float, lanes: int) -> tuple[int, ...]:
        """The numbers of microbatches to try, where the fastest plan is so many times too large."""
        most = min(max(each.most_slices for each in self.segmentations), _MOST_MICROBATCHES)
        if most == 1 or lanes > 1:
            return ()
        doublings = math.ceil(math.log2(min(2 * excess, most)))
        return tuple(min(2**n, most) for n in range(1, doublings + 1))

    def _chunk_sizes(self, allowance: float) -> tuple[float, ...]:
        """Those that are worth trying. Each segment picks its own."""
        sizes = {2 ** math.floor(math.log2(max(allowance * s, self.least))) for s in CHUNK_SHARES}
        return (*sorted(n for n in sizes if n < min(self.largest, self.default)), self.default)


def _plan(
    options: Sequence[Option], chunk_bytes: float, lanes: int, is_fastest: bool, is_smallest: bool
) -> Plan:
    return Plan(peak_of(options) * lanes, chunk_bytes * lanes, is_fastest, is_smallest, 1)


def _stays_a_call(mark: ops.Mark | None) -> bool:
    return isinstance(mark, ops.Cell) or mark == ops.Recompute()
