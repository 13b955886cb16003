"""What the planner expects of XLA's scratch space, and what it learns when a plan is measured."""

import functools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

# A guess from another option of the same segment lies between the usual factor and this.
_MOST_FACTOR = 3.0


class Expectation(NamedTuple):
    """The planner leaves one in the source of each segment's calls, to compare with XLA's figures.

    Equal graphs share their sources, so it holds nothing of a plan or of a place in one.
    """

    segment: Hashable
    choice: Hashable
    scratch: int  # By the model alone.
    kept: int
    cotangents: int

    def measured_scratch(self, added: float, *, is_backward: bool) -> float:
        """From the bytes that a launch adds to those before it."""
        return max(added + self.cotangents if is_backward else added - self.kept, 0)


@dataclass(frozen=True)
class ScratchFactors:
    """XLA's scratch space over the model's."""

    usual: float = 1.0
    measured: tuple[tuple[Hashable, Hashable, float], ...] = ()  # By segment and choice.

    @functools.cached_property
    def _known(self) -> dict[Hashable, float]:
        guesses = {s: min(max(f, self.usual), _MOST_FACTOR) for s, _, f in self.measured}
        return guesses | {(segment, choice): f for segment, choice, f in self.measured}

    def of(self, segment: Hashable, choice: Hashable) -> float:
        return self._known.get((segment, choice), self._known.get(segment, self.usual))

    def corrected(self, measured: Iterable[tuple[Expectation, float]]) -> "ScratchFactors":
        """Given the scratch space of each launch."""
        found: dict[tuple[Hashable, Hashable], float] = {}
        for (segment, choice, modelled, *_), scratch in measured:
            found[segment, choice] = max(
                scratch / max(modelled, 1), found.get((segment, choice), 0)
            )
        learnt = sorted(((*key, factor) for key, factor in found.items()), key=lambda x: x[2])
        return ScratchFactors(self.usual, (*self.measured, *learnt))
