"""What is fetched, sent and freed around each step of a schedule, and what that costs."""

import functools
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from anfgrad.backend_xla.offload.gaps import Gap, Usage, remaining_bytes
from anfgrad.ir.graph import Atom
from anfgrad.ir.target import Target


class Moves(NamedTuple):
    """Those that are made just before a step, or after the last, in this order."""

    sent: list[Atom]
    released: list[Atom]  # The device's copies, once the host has them.
    fetched: list[Atom]
    forgotten: list[Atom]  # The host's copies, which nothing will read again.


class Transfers:
    def __init__(
        self, usage: Usage, gaps: Sequence[Gap], arguments: Container[Atom], target: Target
    ) -> None:
        self.usage, self.gaps, self._target = usage, gaps, target
        count = len(usage.parts)
        self.moves = [Moves([], [], [], []) for _ in range(count + 1)]
        by_value: dict[Atom, list[Gap]] = defaultdict(list)
        for gap in sorted(gaps, key=lambda gap: gap.after):
            by_value[gap.value].append(gap)
        # The values that start a call on the host, and those that end it there.
        self.arriving = {x for x, own in by_value.items() if own[0].after < 0}
        self.leaving = {x for x, own in by_value.items() if own[-1].before == count}
        self._stays: dict[Atom, slice] = {}
        for x, own in by_value.items():
            if x not in arguments:
                self.moves[own[0].after + 1].sent.append(x)
            for gap in own:
                if gap.after >= 0:
                    self.moves[gap.start].released.append(x)
                if gap.before < count:
                    self.moves[gap.stop].fetched.append(x)
            last = max((gap.stop for gap in own if gap.before < count), default=0)
            self.moves[last].forgotten.append(x)
            self._stays[x] = slice(own[0].after + 1, last + 1)

    @property
    def device_bytes(self) -> list[int]:
        return [int(size) for size in remaining_bytes(self.usage, self.gaps)]

    def away(self, step: int) -> set[Atom]:
        return {gap.value for gap in self.gaps if gap.start <= step < gap.stop}

    def host_bytes(self, lasting: Container[Atom]) -> int:
        """The most at once. The caller holds the `lasting` values until the call has ended."""
        live = np.zeros(len(self.moves))
        for x, stay in self._stays.items():
            live[slice(stay.start, None) if x in lasting else stay] += self.usage.size[x]
        return int(live.max())

    def moved_bytes(self) -> tuple[int, int]:
        """To the host, and from it."""
        size = self.usage.size
        sent = sum(size[x] for moves in self.moves for x in moves.sent)
        return sent, sum(size[x] for moves in self.moves for x in moves.fetched)

    def exposed_seconds(self) -> float:
        """How long the device waits. Each direction of the link carries one copy at a time."""
        usage, rate = self.usage, self._target.host_link_rate
        if not self._target.launches_overlap_work:
            return sum(self.moved_bytes()) / rate
        now = out = back = 0.0
        done: dict[Atom, float] = {}
        for i, moves in enumerate(self.moves):
            for x in moves.sent:
                done[x] = out = max(out, now) + usage.size[x] / rate
            now = max([now, *(done.get(x, 0) for x in moves.released)])
            for x in moves.fetched:
                done[x] = back = max(back, now) + usage.size[x] / rate
            if i < len(usage.parts):
                needed = (gap.value for gap in self._ending_at[i])
                now = max([now, *(done[x] for x in needed)]) + usage.seconds[i]
        return max(now - sum(usage.seconds), 0)

    @functools.cached_property
    def _ending_at(self) -> dict[int, list[Gap]]:
        found = defaultdict(list)
        for gap in self.gaps:
            found[gap.before].append(gap)
        return found
