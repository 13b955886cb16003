"""A step's shared graphs, and its launches with their repeats folded."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from anfgrad.backend_xla.schedule import Repeat, Schedule
from anfgrad.ir import ops
from anfgrad.ir.graph import Graph

_LONGEST_PERIOD = 8


class Run(NamedTuple):
    """The `period` items from `start`, `repeats` times over."""

    start: int
    period: int
    repeats: int


def folded(items: Sequence[Hashable]) -> Iterator[Run]:
    start = 0
    while start < len(items):
        best = Run(start, 1, 1)
        for period in range(1, min(_LONGEST_PERIOD, len(items) - start) + 1):
            stop = start + period
            while stop < len(items) and items[stop] == items[stop - period]:
                stop += 1
            repeats = (stop - start) // period
            if repeats > 1 and repeats * period > best.repeats * best.period:
                best = Run(start, period, repeats)
        yield best
        start += best.repeats * best.period


def with_singles_joined(runs: Sequence[Run]) -> list[Run]:
    joined: list[Run] = []
    for run in runs:
        if joined and run.repeats == joined[-1].repeats == 1:
            run = Run(joined[-1].start, joined.pop().period + run.period, 1)
        joined.append(run)
    return joined


def launch_spans(schedule: Schedule) -> list[tuple[int, int]]:
    """The positions of each step's launches, where a loop's are listed once."""
    counts = (
        len(list(step.body.launches(every_trip=False))) if isinstance(step, Repeat) else 1
        for step in schedule.steps
    )
    return list(itertools.pairwise(itertools.accumulate(counts, initial=0)))


def loops_of(schedule: Schedule, offset: int = 0) -> Iterator[tuple[int, int, int]]:
    """The span of each loop's launches, and its trips."""
    for step, (start, stop) in zip(schedule.steps, launch_spans(schedule), strict=True):
        if isinstance(step, Repeat):
            yield offset + start, offset + stop, step.trips
            yield from loops_of(step.body, offset + start)


def shared_graphs(graph: Graph) -> list[tuple[Graph, int]]:
    """Each graph that is called from more than one place, and from how many."""
    within: dict[Graph, Counter[Graph]] = {}

    def calls(graph: Graph) -> Counter[Graph]:
        if graph not in within:
            found: Counter[Graph] = Counter()
            for op in (node.op for node in graph.nodes):
                found.update(op.graphs if isinstance(op, ops.Call) else ())
                for inner in op.graphs:
                    found.update(calls(inner))
            within[graph] = found
        return within[graph]

    return [(inner, count) for inner, count in calls(graph).items() if count > 1]
