"""A step's shared graphs, and its launches with their repeats folded."""

import itertools
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from types import CodeType
from typing import NamedTuple

from anfgrad.backend_xla.schedule import Repeat, Schedule
from anfgrad.ir import jax_compat, ops
from anfgrad.ir.graph import Graph, Node
from anfgrad.ir.source import is_users_file

_LONGEST_PERIOD = 8
_OUR_WORDS = re.compile(r"^(layer|segment|between)(?=_|$)")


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


def title_of(graph: Graph) -> str:
    """Its name, with the user's function in place of a word that is only ours."""
    names = (
        code.co_qualname.removesuffix(".__call__").rpartition(".")[2] for code, _ in _home(graph)
    )
    return _OUR_WORDS.sub(next(filter(str.isidentifier, names), "step"), graph.name)


def line_of(graph: Graph) -> str | None:
    return next((f"{code.co_filename}:{line}" for code, line in _home(graph)), None)


def _home(graph: Graph) -> list[tuple[CodeType, int]]:
    """Its first line in each of the user's functions that holds all of it, innermost first.

    Its first node's own line is most often in some helper that every layer calls.
    """
    found: list[tuple[CodeType, int]] = []
    stacks = [s for inner in graph.walk() for node in inner.nodes if (s := _users_frames(node))]
    frames: set[tuple[CodeType, int]] = set()
    for depth in itertools.count():
        deeper = [stack[depth] for stack in stacks if len(stack) > depth]
        if len(frames) > 1 or not deeper:
            break
        # JAX starts a new stack in each function that it traces, so not all are in one function.
        ((function, _),) = Counter(code for code, _ in deeper).most_common(1)
        frames = {frame for frame in deeper if frame[0] is function}
        stacks = [stack for stack in stacks if stack[depth:] and stack[depth][0] is function]
        found.insert(0, (function, min(line for _, line in frames)))
    return found


def _users_frames(node: Node) -> list[tuple[CodeType, int]]:
    """Outermost first."""
    if node.source is None or (traceback := node.source.traceback) is None:
        return []
    return list(jax_compat.frames(traceback, is_users_file))[::-1]
