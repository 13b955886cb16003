"""Memory over a step's schedule, split by what holds it.

Between launches every buffer is known, and XLA gives the size of each launch's scratch space. How
that space is used over the launch, and how much of it is activations, comes from our own model.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anfgrad.compiler.program import Program
from anfgrad.ir.analysis.cost import Costs
from anfgrad.ir.analysis.memory import MemoryModel, live_bytes
from anfgrad.ir.graph import Atom, Graph
from anfgrad.ir.source import Phase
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
    for i, held in enumerate(_held_by_launches(program, roles, residuals)):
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


def _held_by_launches(
    program: Program, roles: Sequence[str], residuals: Residuals
) -> Iterator[Counter[str]]:
    """The buffers that are live during each launch, without its scratch space."""
    schedule, graph = program.schedule, program.schedule.graph
    kind_of: dict[Atom, str] = dict.fromkeys(residuals.made_in(graph, Phase.BACKWARD), GRADIENTS)
    kind_of |= dict.fromkeys(residuals.made_in(graph, Phase.RECOMPUTED), ACTIVATIONS)
    kind_of |= dict.fromkeys(residuals.kept(graph), ACTIVATIONS)
    kind_of |= dict.fromkeys(graph.outputs, RESULTS)
    kind_of |= dict.fromkeys(schedule.constants, CAPTURED)
    kind_of |= dict(zip(schedule.params, roles, strict=True))
    live: set[Atom] = {*schedule.params, *schedule.constants}
    size = schedule.bytes_on_one_device
    lasting = live.union(graph.outputs)

    held: Counter[str] = Counter()
    for atom in live:
        held[kind_of[atom]] += size[atom]
    if not schedule.steps:
        yield held
    for launch, freed in zip(schedule.steps, schedule.freed, strict=True):
        part = launch.part
        overwritten = part.inputs[: part.donated]
        for old, new in zip(overwritten, part.outputs, strict=False):
            held[kind_of.get(old, TEMPORARIES)] -= size[old]
            if old in lasting:  # An argument that is updated in place is still what it was.
                kind_of[new] = kind_of[old]
        for output in part.outputs:
            held[kind_of.get(output, TEMPORARIES)] += size[output]
        yield +held
        for atom in set(freed).difference(overwritten):
            held[kind_of.get(atom, TEMPORARIES)] -= size[atom]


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
