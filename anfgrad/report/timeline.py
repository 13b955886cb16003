"""Memory over a step's schedule, split by what holds it.

Between launches every buffer is known, and XLA gives the size of each launch's scratch space. How
that space is used over the launch, and how much of it is activations, comes from our own model.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from anfgrad.backend_xla.schedule import Schedule
from anfgrad.compiler.program import Program
from anfgrad.ir.analysis.cost import Costs
from anfgrad.ir.analysis.memory import MemoryModel, live_bytes
from anfgrad.ir.graph import Atom, Graph
from anfgrad.ir.source import Phase
from anfgrad.report.live import live_values
from anfgrad.report.residuals import Residuals
from anfgrad.report.roles import OTHER, STATE, WEIGHTS

CAPTURED, RESULTS, GRADIENTS = "captured arrays", "results", "gradients"
ACTIVATIONS, TEMPORARIES = "activations", "temporaries"
KINDS = (WEIGHTS, STATE, OTHER, CAPTURED, RESULTS, GRADIENTS, ACTIVATIONS, TEMPORARIES)


class Moment(NamedTuple):
    launch: int
    seconds: float  # How long it lasts, by the cost model.
    by_kind: Counter[str]


class _Scratch(NamedTuple):
    """A launch's modelled scratch space while one of its nodes runs."""

    seconds: float
    total: float
    kept: float


def timeline(program: Program, roles: Sequence[str], residuals: Residuals) -> list[Moment]:
    """The largest of the moments adds up to `program.peak_bytes`."""
    schedule, moments = program.schedule, []
    totals = schedule.bytes_at_each_step()
    profiles: dict[Graph, list[_Scratch]] = {}
    for i, held in enumerate(_held_by_launches(schedule, kinds_of(program, roles, residuals))):
        if not schedule.steps:
            return [Moment(0, 0.0, held)]
        graph = schedule.steps[i].part.graph
        if graph not in profiles:
            profiles[graph] = _modelled_scratch(graph, program.costs, residuals)
        scratch, most = totals[i] - held.total(), max(step.total for step in profiles[graph])
        for step in profiles[graph]:
            used = round(scratch * (step.total / most)) if most else scratch
            kept = round(min(step.kept, used * step.kept / max(step.total, 1)))
            by_kind = held + Counter({ACTIVATIONS: kept, TEMPORARIES: used - kept})
            moments.append(Moment(i, step.seconds, by_kind))
    return moments


def kinds_of(program: Program, roles: Sequence[str], residuals: Residuals) -> dict[Atom, str]:
    """Of the values that pass between launches. Any other is a temporary."""
    schedule, graph = program.schedule, program.schedule.graph
    kind_of: dict[Atom, str] = dict.fromkeys(residuals.made_in(graph, Phase.BACKWARD), GRADIENTS)
    kind_of |= dict.fromkeys(residuals.made_in(graph, Phase.RECOMPUTED), ACTIVATIONS)
    kind_of |= dict.fromkeys(residuals.kept(graph), ACTIVATIONS)
    kind_of |= dict.fromkeys(graph.outputs, RESULTS)
    kind_of |= dict.fromkeys(schedule.constants, CAPTURED)
    kind_of |= dict(zip(schedule.params, roles, strict=True))
    return kind_of


def _held_by_launches(schedule: Schedule, kind_of: Mapping[Atom, str]) -> Iterator[Counter[str]]:
    """The buffers that are live during each launch, without its scratch space."""
    size = schedule.bytes_on_one_device
    for live in live_values(schedule):
        held: Counter[str] = Counter()
        for x, origin in live.items():  # An argument that is updated in place is still what it was.
            held[kind_of.get(origin, TEMPORARIES)] += size[x]
        yield +held


def _modelled_scratch(graph: Graph, costs: Costs, residuals: Residuals) -> list[_Scratch]:
    nodes, model = graph.nodes, MemoryModel(costs.target)
    results, kept = set(graph.outputs), residuals.kept(graph)
    buffers = [each for each in model.buffers(nodes, graph.outputs) if each.value not in results]
    totals = live_bytes(buffers, len(nodes))
    activations = live_bytes([each for each in buffers if each.value in kept], len(nodes))
    profile = []
    for node, total, held in zip(nodes, totals, activations, strict=True):
        inner = model.within(node)
        held += min(inner, residuals.kept_within(node).total())
        profile.append(_Scratch(costs.of_node(node)[0], total + inner, held))
    return profile
