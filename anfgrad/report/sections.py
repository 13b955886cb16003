"""The report's content, as tables that the text and the page both lay out."""

import functools
import linecache
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anfgrad.backend_xla.schedule import Schedule
from anfgrad.compiler.budget import show_bytes
from anfgrad.compiler.program import Program
from anfgrad.compiler.stages import Stage
from anfgrad.ir import ops
from anfgrad.ir.analysis.titles import line_of, title_of
from anfgrad.ir.graph import Graph
from anfgrad.ir.source import where
from anfgrad.ir.types import nbytes, show
from anfgrad.report.launches import (
    folded,
    launch_spans,
    loops_of,
    shared_graphs,
    with_singles_joined,
)
from anfgrad.report.makers import Makers
from anfgrad.report.residuals import Residuals
from anfgrad.report.timeline import KINDS, Moment
from anfgrad.report.unplanned import unplanned_gradient
from anfgrad.tracer.parameter import Parameter

_RUNS_ON_SCREEN, _LARGEST_TENSORS = 7, 10


class Line(NamedTuple):
    """A line of the user's source."""

    path: str
    number: int

    @classmethod
    def at(cls, place: str | None) -> "Line | None":
        path, _, number = (place or "").rpartition(":")
        return cls(path, int(number)) if number.isdigit() else None

    @property
    def code(self) -> str:
        return linecache.getline(self.path, self.number).rstrip()

    def __str__(self) -> str:
        return f"{os.path.basename(self.path)}:{self.number}"


class Row(NamedTuple):
    cells: tuple[str, ...]
    line: Line | None = None


@dataclass(frozen=True)
class Section:
    title: str
    summary: str
    rows: Sequence[Row]
    align: str  # For each column, `<` or `>`.
    on_screen: int  # How many rows the text has room for.
    brief: Sequence[Row] = ()  # Fewer rows that say the same, for the text.
    digest: str = ""  # The rows run on after the summary, where the text has room for none.
    is_prose: bool = False  # Whether each row is a sentence, which the text gives whole.


def headline(name: str, program: Program, unplanned: Program | None) -> str:
    text = f"{name}: peak memory {show_bytes(program.peak_bytes)}"
    target = program.costs.target
    device = "device" if target.name == "cpu" else target.name
    if any(launch.executable.is_sharded for launch in program.schedule.launches(every_trip=False)):
        text += f" on each {device}"
    elif target.name != "cpu":
        text += f" on one {device}"
    if program.budget == "min":
        text += ", the smallest found"
    elif program.budget is not None:
        text += f", within a budget of {show_bytes(program.budget)}"
    if program.peak_bytes > target.memory_bytes:
        text += f", but over the card's {show_bytes(target.memory_bytes)}"
    return text + (f" ({show_bytes(unplanned.peak_bytes)} with no budget)" if unplanned else "")


def memory(peak: Moment, schedule: Schedule, members: dict[str, list[str]]) -> Section:
    """`members` names the arguments of each kind."""
    total = peak.by_kind.total()
    rows = [
        Row((kind, show_bytes(size), f"{size / total:.0%}", _named(members.get(kind, []))))
        for kind in KINDS
        if (size := peak.by_kind[kind])
    ]
    spans, summary = launch_spans(schedule), ""
    if spans and spans[-1][1] > 1:
        summary = f"during launch {_span(*spans[peak.launch])} of {spans[-1][1]}"
    return Section("Memory at the peak", summary, rows, "<>><", len(KINDS))


def _named(names: Sequence[str]) -> str:
    if len(names) <= 2:
        return ", ".join(names)
    roots = dict.fromkeys(name.replace(".", "[").partition("[")[0] for name in names)
    return f"{len(names)} arrays in {', '.join(roots)}"


def tensors(program: Program) -> Section:
    """The largest values that get a buffer and are no result, one for each line and size."""
    graph, makers = program.graph, Makers()
    stored = [
        (v, inner)
        for inner in graph.walk()
        for buffers in [program.costs.materialised(inner.nodes, inner.outputs) - {*graph.outputs}]
        for node in inner.nodes
        if not isinstance(node.op, ops.Call | ops.Cond)
        for v in node.outputs
        if v in buffers and nbytes(v.type)
    ]
    rows: dict[tuple[str | None, int], Row] = {}
    for value, inner in sorted(stored, key=lambda entry: -nbytes(entry[0].type)):
        if len(rows) < _LARGEST_TENSORS and (maker := makers.of(inner, value)):
            line, size = maker.line or line_of(inner) or line_of(graph), nbytes(value.type)
            cells = show_bytes(size), show(value.type), maker.operation
            rows.setdefault((line, size), Row(cells, Line.at(line)))
    return Section("Largest tensors", "", list(rows.values()), "><<", 3)


def plan(program: Program, unplanned: Program | None, residuals: Residuals) -> list[Section]:
    graph, costs = program.graph, program.costs
    seconds = costs.of_graph(graph)[0]
    kept, again = residuals.kept_bytes(graph), residuals.recomputed_seconds(graph)
    if unplanned and unplanned.peak_bytes > program.peak_bytes:
        spared, how = residuals.kept_bytes(unplanned.graph) - kept, "saved"
    else:
        spared, how = residuals.recomputed_bytes(graph), "recomputed"
    kept_rows = [Row((show_bytes(size),), Line.at(at)) for at, size in kept.most_common() if size]
    recomputed_rows = [
        Row((show_bytes(spared[at]), f"{again[at] / seconds:.1%}"), Line.at(at))
        for at in sorted(again, key=lambda at: (-spared[at], -again[at]))
        if spared[at] or again[at] >= seconds / 2000
    ]
    # A value is sliced once in the forward pass and once in the backward, but is one line's.
    chunks = {(where(c.source), c.type.shape): c for c in program.optimised.chunked}
    saving = {at: nbytes(c.type) * (1 - 1 / c.slices) for at, c in chunks.items()}
    chunk_rows = [
        Row(
            (show_bytes(saving[at]), f"{show(c.type)} in {c.slices} along axis {c.axis}"),
            Line.at(at[0]),
        )
        for at, c in sorted(chunks.items(), key=lambda item: -saving[item[0]])
    ]
    share = again.total() / (seconds or 1)
    trade = f"{show_bytes(sum(spared[at] for at in again))} {how}, for {share:.0%} of the time"
    return [
        Section("Plan", _trade(program, unplanned), [], "", 0),
        Section("Kept", f"{show_bytes(kept.total())} for the backward pass", kept_rows, ">", 2),
        Section("Recomputed", trade, recomputed_rows, ">>", 3),
        Section("Chunked", "bytes saved by running in slices", chunk_rows, "><", 2),
    ]


def _trade(program: Program, unplanned: Program | None) -> str:
    if unplanned is None and program.budget is not None:
        return "no plan that was found fits the device's own memory"
    if unplanned is None:
        fits = "" if program.optimised.plan.is_fastest else " that fits the device"
        return f"no budget was given, so this is the fastest plan found{fits}"
    saved = unplanned.peak_bytes - program.peak_bytes
    if saved <= 0:
        return "the fastest plan found" + (" fits" if program.budget != "min" else " is smallest")
    before, after = unplanned.seconds, program.seconds
    extra = max(after / (before or 1) - 1, 0)
    return f"saves {show_bytes(saved)} at the peak, for an estimated {extra:.0%} more time"


def unplanned_part(traced: Graph) -> list[Section]:
    if (found := unplanned_gradient(traced)) is None:
        return []
    summary = f"{found._replace(line=None)}. Use ag.grad."
    return [Section("Unplanned gradient", summary, [Row((), Line.at(found.line))], "", 1)]


def distribution(description: object) -> list[Section]:
    rows = [Row((line,)) for line in str(description).splitlines()]
    return [] if description is None else [Section("Devices", "", rows, "<", len(rows))]


def cells(program: Program) -> Section:
    shared = shared_graphs(program.graph)
    shared.sort(key=lambda entry: -entry[0].node_count * entry[1])
    rows = [
        Row(
            (title_of(graph), f"{count} calls", f"{graph.node_count} nodes"),
            Line.at(line_of(graph)),
        )
        for graph, count in shared
    ]
    return Section("Shared cells", "", rows, "<>>", 3)


def order(program: Program) -> Section:
    """A loop's launches are listed once."""
    launches = list(program.schedule.launches(every_trip=False))
    graphs, titles = [launch.part.graph for launch in launches], functools.cache(title_of)

    def row(start: int, period: int, repeats: int) -> Row:
        names = ", ".join(map(titles, graphs[start : start + period]))
        if repeats > 1:
            names = f"{repeats} x {f'({names})' if period > 1 else names}"
        heaviest = max(graphs[start : start + period], key=program.costs.of_graph)
        line = line_of(heaviest) or line_of(program.graph)
        return Row((_span(start, start + period * repeats), names), Line.at(line))

    runs = list(folded([launch.executable for launch in launches]))
    joined = runs if len(runs) <= _RUNS_ON_SCREEN else with_singles_joined(runs)
    executables = len({launch.executable for launch in launches})
    summary = f"{_counted(len(launches), 'launch')} of {_counted(executables, 'executable')}"
    for start, stop, trips in loops_of(program.schedule):
        summary += f", with {_span(start, stop)} run {trips} times"
    rows, brief = [row(*run) for run in runs], [row(*run) for run in joined]
    return Section("Execution order", summary, rows, "><", _RUNS_ON_SCREEN, brief)


def _span(start: int, stop: int) -> str:
    return f"{start + 1}-{stop}" if stop > start + 1 else str(stop)


def updates(written: Sequence[Parameter]) -> Section:
    names = [parameter.name or f"unnamed {show(parameter.type)}" for parameter in written]
    rows = [Row((name, show(p.type))) for name, p in zip(names, written, strict=True)]
    summary = _counted(len(names), "Parameter")
    return Section("Updates", summary, rows, "<<", 0, digest=f": {', '.join(names)}")


def compile_time(stages: Sequence[Stage], xla_seconds: float) -> Section:
    seconds: dict[str, float] = defaultdict(float)
    for stage in stages:
        seconds[stage.name.partition(".")[0]] += stage.seconds
    seconds["XLA"] = xla_seconds
    rows = [Row((name, f"{amount:.2f} s")) for name, amount in seconds.items()]
    each = ", ".join(f"{name}\N{NO-BREAK SPACE}{amount:.2f}" for name, amount in seconds.items())
    total = f"{sum(seconds.values()):.2f} s"
    return Section("Compile time", total, rows, "<>", 0, digest=f" ({each})")


def _counted(count: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith("ch") else "s")
    return f"{count} {noun if count == 1 else plural}"
