"""Picks one option for each segment of a chain, or nests segments, under a limit on the peak.

While a segment runs backward, memory holds what all earlier segments keep, and its own peak. So a
dynamic program over the segments needs only the bytes kept so far as its state. It follows Rotor
(Beaumont et al., 2019), but is not exact: the states are thinned, and a long nest tries few plans.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anfgrad.ir.ops import Microbatches

# The frontier of (bytes kept, seconds) is thinned to this many points.
_RESOLUTION = 512
_NEST_LENGTHS = (2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
# In a chain of up to this many segments, every plan is tried for a nest of up to that many.
_SHORT_CHAIN, _SHORT_NEST = 32, 6


@dataclass(frozen=True, eq=False)
class Option:
    """One way to run segments `start:stop`, forward and backward."""

    start: int
    stop: int
    kept: float  # Bytes held from its forward pass until its backward pass.
    peak: float  # Bytes held while it runs, with `kept`.
    seconds: float
    flops: float
    # A segment's own choice, or the options that a recomputed nest of segments runs by.
    choice: Any = None
    nested: tuple["Option", ...] = ()
    expectation: Any = None
    microbatches: Microbatches | None = None  # Then `nested` has the options for one slice.

    @property
    def is_one_segment(self) -> bool:
        return self.stop == self.start + 1


@dataclass(frozen=True)
class Segment:
    menu: Sequence[Option]
    entry_bytes: float  # What crosses into it, which a nest that starts here must keep.
    forward_seconds: float
    forward_flops: float
    runs: Sequence[Option] = ()  # For it and some later segments together, in microbatches.


def peak_of(plan: Sequence[Option]) -> float:
    kept = peak = 0.0
    for option in plan:
        peak, kept = max(peak, kept + option.peak), kept + option.kept
    return peak


def seconds_of(plan: Sequence[Option]) -> float:
    return sum(option.seconds for option in plan)


def unnested(plan: Sequence[Option]) -> Iterator[Option]:
    """Each segment's own option."""
    for option in plan:
        yield from unnested(option.nested) if option.nested else [option]


def by_segment(plan: Sequence[Option]) -> Iterator[Option]:
    """The options that come from the segments' own menus."""
    for option in plan:
        if option.is_one_segment:
            yield option
        elif not option.microbatches:
            yield from by_segment(option.nested)


def nest(segments: Sequence[Segment], inner: Sequence[Option]) -> Option:
    """Keep only the inputs of a run of segments, and run it forward again when its turn comes."""
    start, stop = inner[0].start, inner[-1].stop
    run = segments[start:stop]
    return Option(
        start,
        stop,
        run[0].entry_bytes,
        peak_of(inner),
        seconds_of(inner) + sum(segment.forward_seconds for segment in run),
        sum(option.flops for option in inner) + sum(segment.forward_flops for segment in run),
        nested=tuple(inner),
    )


class Chain:
    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments
        self.fastest = [min(s.menu, key=lambda option: option.seconds) for s in segments]
        self._smallest = [min(s.menu, key=lambda o: (o.kept + o.peak, o.seconds)) for s in segments]
        self._halving = functools.cache(self._by_halves)
        self._best = functools.cache(self._best_plans)

    @functools.cached_property
    def _moves(self) -> list[list[Option]]:
        moves = [[*segment.menu, *segment.runs] for segment in self.segments]
        for start, options in enumerate(moves):
            for stop in (start + n for n in _NEST_LENGTHS if start + n < len(moves)):
                if stop - start <= _SHORT_NEST and len(moves) <= _SHORT_CHAIN:
                    options += self._nests(start, stop)
                    continue
                plans = [self.fastest[start:stop], self._smallest[start:stop]]
                plans += [list(self._halving(start, stop))] if stop - start > 4 else []
                options += [nest(self.segments, plan) for plan in plans]
        return moves

    def _nests(self, start: int, stop: int) -> list[Option]:
        return [nest(self.segments, plan) for _, _, plan in self._best(start, stop)]

    def _best_plans(self, start: int, stop: int) -> list[tuple[float, float, tuple[Option, ...]]]:
        """By rising peak, the plans that are 2% faster than all smaller ones, and their times."""
        if start == stop:
            return [(0.0, 0.0, ())]
        nests = [option for end in range(start + 2, stop) for option in self._nests(start, end)]
        plans = [
            (max(first.peak, first.kept + peak), first.seconds + seconds, (first, *rest))
            for first in (*self.segments[start].menu, *nests)
            for peak, seconds, rest in self._best(first.stop, stop)
        ]
        best = [min(plans, key=lambda plan: plan[:2])]
        for plan in sorted(plans, key=lambda plan: plan[:2]):
            if plan[1] < 0.98 * best[-1][1]:
                best.append(plan)
        return best

    def _by_halves(self, start: int, stop: int) -> tuple[Option, ...]:
        """Memory that grows with the log of the length."""
        if stop - start <= 2:
            return tuple(self._smallest[start:stop])
        middle = (start + stop + 1) // 2
        return nest(self.segments, self._halving(start, middle)), *self._halving(middle, stop)

    def fastest_within(self, limit: float) -> list[Option] | None:
        if peak_of(self.fastest) <= limit:
            return self.fastest
        count = len(self.segments)
        # Arrivals at each boundary: the option taken, and the states that it could be taken from.
        arrivals: list[list[tuple[Option, np.ndarray, np.ndarray]]] = [[] for _ in range(count + 1)]
        routes: list[tuple[np.ndarray, np.ndarray]] = []
        kept, seconds = np.zeros(1), np.zeros(1)
        for i in range(count + 1):
            if i:
                kept, seconds, route = _frontier(arrivals[i], limit)
                routes.append(route)
            for option in self._moves[i] if i < count else ():
                if fits := int(np.searchsorted(kept, limit - option.peak, "right")):
                    arrival = option, kept[:fits] + option.kept, seconds[:fits] + option.seconds
                    arrivals[option.stop].append(arrival)
        if not len(kept):
            return None
        plan, at, state = [], count, len(kept) - 1
        while at:
            which, previous = routes[at - 1]
            plan.append(arrivals[at][which[state]][0])
            at, state = plan[-1].start, previous[state]
        return plan[::-1]

    def least_peak(self) -> float:
        """The lowest limit that some plan meets."""
        needed = [math.inf] * len(self.segments) + [0.0]
        for i in reversed(range(len(self.segments))):
            needed[i] = min(max(o.peak, o.kept + needed[o.stop]) for o in self._moves[i])
        return needed[0]


def _frontier(
    arrivals: list[tuple[Option, np.ndarray, np.ndarray]], limit: float
) -> tuple[np.ndarray, np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """The states that no other beats in bytes and seconds, by rising bytes, and their routes."""
    if not arrivals:
        return np.zeros(0), np.zeros(0), (np.zeros(0), np.zeros(0))
    kept, seconds = (np.concatenate([arrival[i] for arrival in arrivals]) for i in (1, 2))  # type: ignore[misc]
    sizes = [len(arrival[1]) for arrival in arrivals]
    which = np.repeat(np.arange(len(sizes)), sizes)
    previous = np.arange(len(kept)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    order = np.lexsort((seconds, kept))
    best = np.minimum.accumulate(seconds[order])
    order = order[np.concatenate([[True], np.diff(best) < 0])]
    # The fastest of each bucket stays, and the smallest of all, so that a tight limit is met.
    bucket = kept[order] * _RESOLUTION // max(limit, 1)
    stays = np.concatenate([np.diff(bucket) > 0, [True]])
    stays[0] = True
    order = order[stays]
    return kept[order], seconds[order], (which[order], previous[order])
