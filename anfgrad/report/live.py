"""The values that are on the device during each step of a schedule."""

import itertools
from collections.abc import Iterator

from anfgrad.backend_xla.schedule import Schedule
from anfgrad.ir.graph import Atom


def live_values(schedule: Schedule) -> Iterator[dict[Atom, Atom]]:
    """Each maps to the argument whose buffer it has taken, or else to itself."""
    arguments: list[Atom] = [*schedule.params, *schedule.constants]
    given, live = set(arguments), {x: x for x in arguments}
    if not schedule.steps:
        yield live
    for i, (step, freed) in enumerate(zip(schedule.steps, schedule.freed, strict=True)):
        part = step.part
        taken = [live.pop(old, old) for old in part.inputs[: part.donated]]
        live |= {v: v for v in part.outputs}
        live |= {new: old for new, old in zip(part.outputs, taken) if old in given}
        away = schedule.away(i)
        yield {x: origin for x, origin in live.items() if x not in away}
        for x in freed:
            live.pop(x, None)


def live_at(schedule: Schedule, step: int) -> dict[Atom, Atom]:
    return next(itertools.islice(live_values(schedule), step, None))
