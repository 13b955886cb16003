"""Chooses which values leave the device, and between which launches, to meet a limit.

It is greedy. At the step that is furthest over, it takes what relieves the most steps for each byte
moved, and it then drops whatever has become needless. It never reorders launches.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from anfgrad.backend_xla.partition import Part
from anfgrad.ir.graph import Atom

# A transfer overlaps at most this many steps.
_MOST_OVERLAPPED = 3


class Gap(NamedTuple):
    """A value's stay on the host between two uses. It takes no room in steps `start:stop`.

    Before those it is being sent, and after them it is being fetched.
    """

    value: Atom
    after: int  # The step that uses it last, or -1 for an argument that arrives on the host.
    before: int  # The step that uses it next, or the number of steps if none does.
    start: int
    stop: int


class Usage(NamedTuple):
    """A schedule as it would run with everything on the device."""

    parts: Sequence[Part]
    live: Sequence[int]  # The bytes during each.
    seconds: Sequence[float]
    size: Mapping[Atom, int]


class Residents(NamedTuple):
    """The arguments and results that are on the host between calls, and those that may be."""

    required: frozenset[Atom]
    optional: Sequence[tuple[Atom, ...]]  # Each is an argument, with the result that replaces it.
    arguments: frozenset[Atom]
    results: frozenset[Atom]


def chosen_gaps(usage: Usage, residents: Residents, limit: float, least_bytes: float) -> list[Gap]:
    """Few that meet the limit, or else the least peak. No smaller value leaves by choice."""
    finder = _Finder(usage, residents)
    required = [gap for x in finder.uses if x in residents.required for gap in finder.gaps(x)]
    units = [[gap for x in pair for gap in finder.gaps(x)] for pair in residents.optional]
    others = (x for x in finder.uses if x not in residents.required | residents.arguments)
    units += [[gap] for x in others for gap in finder.inner_gaps(x) if x not in finder.optional]
    units = [unit for unit in units if unit and usage.size[unit[0].value] >= least_bytes]

    every = [*required, *itertools.chain(*units)]
    limit = max(limit, remaining_bytes(usage, every).max())
    # Where even that much is too little, nothing is in flight, and the device waits.
    is_tight = remaining_bytes(usage, [finder.overlapped(x, ()) for x in every]) > limit
    tight = set(np.flatnonzero(is_tight).tolist())
    required = [finder.overlapped(gap, tight) for gap in required]
    units = [[finder.overlapped(gap, tight) for gap in unit] for unit in units]

    over = remaining_bytes(usage, required) - limit
    chosen = _pruned(_greedy(units, over, usage), over, usage)
    # Within a call, an argument that had to come from the host goes back only to make room.
    kept = [
        gap
        for unit in _pruned([[x] for x in required], over, usage, ends_stay=True)
        for gap in unit
    ]
    return [*kept, *itertools.chain(*chosen)]


def remaining_bytes(usage: Usage, gaps: Iterable[Gap]) -> np.ndarray:
    live = np.array(usage.live, float)
    for gap in gaps:
        live[gap.start : gap.stop] -= usage.size[gap.value]
    return live


class _Finder:
    def __init__(self, usage: Usage, residents: Residents) -> None:
        self._seconds, self._residents, self._count = usage.seconds, residents, len(usage.parts)
        self.optional = {x for pair in residents.optional for x in pair}
        self.uses: dict[Atom, list[int]] = defaultdict(list)
        for i, part in enumerate(usage.parts):
            for x in dict.fromkeys((*part.inputs, *part.outputs)):
                self.uses[x].append(i)
        self.uses.update({x: [] for x in residents.required if x not in self.uses})
        self._overwritten = {x for part in usage.parts for x in part.inputs[: part.donated]}

    def inner_gaps(self, value: Atom) -> list[Gap]:
        pairs = itertools.pairwise(self.uses.get(value, ()))
        return [Gap(value, a, b, a + 1, b) for a, b in pairs if b > a + 1]

    def gaps(self, value: Atom) -> list[Gap]:
        """For one that is on the host between calls."""
        uses, found = self.uses.get(value, []), self.inner_gaps(value)
        is_argument = value in self._residents.arguments
        edges = [-1] * is_argument + uses + [self._count] * (value not in self._overwritten)
        ends = (x for x in itertools.pairwise(edges) if x[0] == -1 or x[1] == self._count)
        return found + [Gap(value, a, b, a + 1, b) for a, b in ends]

    def overlapped(self, gap: Gap, tight: Container[int]) -> Gap:
        """With room for its transfers to run beside about a layer's work."""
        start, stop = gap.start, gap.stop
        if gap.before < self._count:
            stop -= self._lead(gap.before, range(stop - 1, start - 1, -1), tight)
        if gap.value not in self._residents.arguments:  # Or else the host has it already.
            start += self._lead(gap.after, range(start, stop), tight)
        return gap._replace(start=start, stop=stop)

    def _lead(self, user: int, nearest: range, tight: Container[int]) -> int:
        seconds = 0.0
        for count, i in enumerate(nearest[:_MOST_OVERLAPPED]):
            if i in tight or (count and 2 * seconds >= self._seconds[user]):
                return count
            seconds += self._seconds[i]
        return len(nearest[:_MOST_OVERLAPPED])


def _greedy(units: list[list[Gap]], over: np.ndarray, usage: Usage) -> list[list[Gap]]:
    """`over` has each step's excess, and is brought down to nothing."""
    if not units:
        return []
    owner = np.repeat(np.arange(len(units)), list(map(len, units)))
    start, stop = np.array([(gap.start, gap.stop) for unit in units for gap in unit]).T
    size = np.array([usage.size[unit[0].value] for unit in units], float)
    trips = np.array([_trips(unit, len(over)) for unit in units], float)
    is_free, chosen = np.ones(len(units), bool), []
    while over[worst := int(over.argmax())] > 0:
        crowded = np.concatenate([[0], np.cumsum(over > 0)])
        relieved = np.bincount(owner, crowded[stop] - crowded[start])
        helps = is_free & (np.bincount(owner, (start <= worst) & (worst < stop)) > 0)
        worth = np.where(helps, relieved / trips * np.minimum(over[worst] / size, 1), -math.inf)
        best = int(np.where(worth == worth.max(), size, 0).argmax())
        if not helps[best]:
            break
        is_free[best] = False
        chosen.append(units[best])
        for gap in units[best]:
            over[gap.start : gap.stop] -= usage.size[gap.value]
    return chosen


def _trips(unit: Sequence[Gap], count: int) -> int:
    """How often it crosses the link: one send, and a fetch for each use that follows a gap."""
    return 1 + sum(gap.before < count for gap in unit)


def _pruned(
    units: list[list[Gap]], over: np.ndarray, usage: Usage, *, ends_stay: bool = False
) -> list[list[Gap]]:
    """Less the units, and then the gaps within a call, that the limit does not need."""

    def can_drop(gaps: Sequence[Gap]) -> bool:
        after = over.copy()
        for gap in gaps:
            after[gap.start : gap.stop] += usage.size[gap.value]
        if is_needless := bool((after <= np.maximum(over, 0)).all()):
            over[:] = after
        return is_needless

    def is_an_end(gap: Gap) -> bool:
        return gap.after < 0 or gap.before == len(over)

    units = [unit for unit in reversed(units) if ends_stay or not can_drop(unit)]
    return [[gap for gap in unit if is_an_end(gap) or not can_drop([gap])] for unit in units]
