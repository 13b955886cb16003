"""Finds back-to-back repeats in a sequence of symbols."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_SHORTEST_PERIOD = 2
_PERIODS_TRIED = 24


class Repeat(NamedTuple):
    """Within `start:stop`, each symbol equals the one `period` before it."""

    start: int
    stop: int
    period: int

    @property
    def count(self) -> int:  # type: ignore[override]
        return (self.stop - self.start) // self.period


def find_repeats(symbols: NDArray[np.int64]) -> list[Repeat]:
    """Every longest stretch that repeats at a likely period, those that spare the most first."""
    found = [
        repeat for period in _likely_periods(symbols) for repeat in _stretches(symbols, period)
    ]
    return sorted(found, key=lambda r: (-(r.count - 1) * r.period, r.period))


def _likely_periods(symbols: NDArray[np.int64]) -> list[int]:
    """Some short phrase occurs once in a layer, and so recurs after exactly one layer."""
    votes: Counter[int] = Counter()
    phrases = symbols
    for length in (1, 2, 4, 8, 16, 32, 64):
        order = np.argsort(phrases, kind="stable")
        gaps = np.diff(order)[np.diff(phrases[order]) == 0]
        votes.update(
            dict(zip(*(x.tolist() for x in np.unique(gaps, return_counts=True)), strict=True))
        )
        phrases = phrases[:-length] * 1_000_003 + (phrases[length:] ^ (phrases[length:] >> 7))
    # A period's multiples get votes too, and may get more, so many of the leaders are tried.
    return [gap for gap, _ in votes.most_common(_PERIODS_TRIED) if gap >= _SHORTEST_PERIOD]


def _stretches(symbols: NDArray[np.int64], period: int) -> Iterator[Repeat]:
    same = np.concatenate([[False], symbols[period:] == symbols[:-period], [False]])
    edges = np.flatnonzero(np.diff(same)).reshape(-1, 2)
    for start, stop in edges[edges[:, 1] - edges[:, 0] >= period].tolist():
        yield Repeat(start, stop + period, period)
