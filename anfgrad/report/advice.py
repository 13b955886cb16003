"""The message when a budget is refused: what holds the smallest peak, why, and what would help."""

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from anfgrad.compiler.budget import show_bytes
from anfgrad.compiler.program import Program
from anfgrad.compiler.room import Room
from anfgrad.compiler.search import NoPlanFitsError
from anfgrad.ir.analysis.successors import successors
from anfgrad.ir.errors import MemoryBudgetError
from anfgrad.ir.graph import Atom, Graph
from anfgrad.ir.types import show
from anfgrad.report.floor import Floor, Holding, Why
from anfgrad.report.live import live_at
from anfgrad.report.roles import STATE, WEIGHTS, argument_roles
from anfgrad.report.timeline import CAPTURED
from anfgrad.report.unplanned import unplanned_gradient

_MOST_ROWS = 12
# A part of less than these shares of the peak gets no row of its own, or no advice.
_WORTH_A_ROW, _WORTH_ADVICE = 0.005, 0.05
_OFFLOAD = (
    "Pass `offload=True`. By our estimate, the step then fits, with state in the host's memory."
)
_FROM_ACTIVATIONS = (Why.KEPT, Why.PASSED, Why.SLICE, Why.BETWEEN_LOOPS, Why.WHOLE, Why.SCRATCH)


@contextlib.contextmanager
def with_budget_advice(traced: Graph) -> Iterator[None]:
    """Around a search, so that its failure tells the user what takes the memory."""
    try:
        yield
    except NoPlanFitsError as error:
        advice = _budget_advice(traced, error.smallest, error.room, error.is_cured_by_offloading())
        raise MemoryBudgetError(advice, error.smallest.peak_bytes) from None


def _budget_advice(traced: Graph, smallest: Program, room: Room, can_offload: bool) -> str:
    minimum, card = smallest.peak_bytes, None if smallest.budget else smallest.costs.target.name
    limit = show_bytes(room.limit)
    memory = f"the {limit} that it may use of the {card}" if card else f"a memory_budget of {limit}"
    given, holdings = _given_bytes(traced, smallest), Floor(smallest).holdings
    more = "Shard it over more devices with `parallel=`." if card else "Raise the budget."
    steps = [_OFFLOAD] * can_offload + [*_steps(traced, smallest, given, holdings), more]
    return "\n".join(
        [
            f"{traced.name} does not fit in {memory}. The smallest budget that works is {minimum} "
            f"bytes ({show_bytes(minimum)}). At that peak it holds:",
            *(f"{show_bytes(size):>12}  {kind}" for kind, size in given.most_common() if size),
            *_rows(holdings, _WORTH_A_ROW * minimum),
            "What would help:",
            *(f"- {step}" for step in steps),
        ]
    )


def _given_bytes(traced: Graph, program: Program) -> Counter[str]:
    schedule, found = program.schedule, Counter[str]()
    kinds = [*argument_roles(traced), *[CAPTURED] * len(schedule.constants)]
    given: list[Atom] = [*schedule.params, *schedule.constants]
    kind_of = dict(zip(given, kinds, strict=True))
    for x, origin in live_at(schedule, schedule.peak_step).items():
        found.update(
            {kind_of[origin]: schedule.bytes_on_one_device[x]} if origin in kind_of else {}
        )
    return found


def _rows(holdings: Sequence[Holding], least: float) -> Iterator[str]:
    """One for each line and reason, the largest first."""
    groups: dict[object, list[Holding]] = defaultdict(list)
    for each in (each for each in holdings if each.size):
        groups[each.maker.line, each.why, each.culprit].append(each)
    ranked = sorted(groups.values(), key=_size, reverse=True)
    count = sum(_size(group) >= least for group in ranked[:_MOST_ROWS])
    for group in ranked[:count]:
        _, type, (operation, line), why, culprit = max(group, key=lambda each: each.size)
        what = f"{show(type)} {operation}" if type else ""
        what += f" and {len(group) - 1} more" if type and len(group) > 1 else ""
        reason = why.format(culprit.operation) if culprit else why
        parts = filter(None, [what, line and os.path.basename(line)])
        yield f"{show_bytes(_size(group)):>12}  {'  '.join(parts)}: {reason}"
    if rest := ranked[count:]:
        yield f"{show_bytes(sum(map(_size, rest))):>12}  smaller parts"


def _size(holdings: Sequence[Holding]) -> int:
    return sum(each.size for each in holdings)


def _steps(
    traced: Graph, program: Program, given: Counter[str], holdings: Sequence[Holding]
) -> list[str]:
    """Those that act on the most bytes come first."""

    def held(*reasons: Why) -> int:
        return _size([each for each in holdings if each.why in reasons])

    steps = Counter[str]()
    if spared := _spared_by_donation(program):
        steps[
            "Donate the arguments that the step replaces, with `donate_argnums`. Their old and "
            f"new values both count now, which takes {show_bytes(spared)} more."
        ] = spared
    for each in holdings:
        if each.culprit:
            place = f" at {each.culprit.line}" if each.culprit.line else ""
            steps[
                f"Give `{each.culprit.operation}`{place} fewer rows at a time, as with `lax.map`."
            ] += each.size
    steps["Use a smaller batch, or accumulate microbatches in a `lax.scan`."] = held(
        *_FROM_ACTIVATIONS
    )
    steps[
        "Update each weight without waiting for the other gradients: clip each by its own norm, "
        "and not by the global one."
    ] = held(Why.WAITING)
    steps["Carry less in the loop, or in a narrower type."] = held(Why.CARRIED)
    steps[
        'Keep less state, in a narrower type, or split it over devices with the strategy "fsdp".'
    ] = given[WEIGHTS] + given[STATE]
    if unplanned := unplanned_gradient(traced):
        steps[f"Use ag.grad: the gradient from {unplanned}."] = program.peak_bytes
    return [step for step, size in steps.most_common() if size > _WORTH_ADVICE * program.peak_bytes]


def _spared_by_donation(program: Program) -> int:
    schedule = program.schedule
    made = {v for step in schedule.steps for v in step.part.outputs}
    pairs = successors(schedule.params, (y for y in schedule.graph.outputs if y in made))
    donated = {schedule.params[i] for i in schedule.donated}
    return sum(schedule.bytes_on_one_device[x] for x in pairs if x not in donated)
