"""Memory against time: a sweep of budgets, each beside the fastest JAX variant that fits in it.

`python -m benchmarks --help` lists the variants. All donate their weights and optimizer state, so a
budget is the arguments plus an allowance of working memory. The sweep takes multiples of each
workload's target allowance. On a CPU, working memory is the growth of resident memory during a warm
step. A budget holds if the arguments and that growth stay within it plus 10% and 8 MiB.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

from benchmarks import steps
from benchmarks.command import (
    Case,
    Command,
    Report,
    Row,
    output_file,
    positive,
    target,
    with_geometric_mean,
)
from benchmarks.measure import MIB, least, race, table
from benchmarks.variants import JAX_VARIANTS, anfgrad_trainer


class Goal(NamedTuple):
    working_mib: int
    slowdown: float
    multiples: Sequence[float] = (0.5, 1, 2)


GOALS = {
    "gpt": Goal(30, 1.15, (1, 2, 4)),
    "gpt_long": Goal(75, 1.0, (1, 2)),
    "resnet": Goal(35, 1.2, (1, 1.2, 2)),
    "lstm": Goal(20, 1.3, (0.5, 1, 2)),
    "unet": Goal(15, 1.15, (1, 6)),
}
SLOWEST_DRAWN = 3  # Times plain JAX's step. A slower variant is drawn here, at the top edge.


def sweep(case: Case, variants: Sequence[str], goal: Goal, rounds: int) -> dict[str, Row]:
    """A row for each variant, and then for each allowance."""
    allowances = [float(goal.working_mib * multiple) for multiple in goal.multiples]
    budgeted = {f"anfgrad {allowance:g} MiB": allowance for allowance in allowances}
    contenders = steps.contenders(case, ["anfgrad", "plain", *variants])
    for name, allowance in budgeted.items():
        contenders[name] = partial(anfgrad_trainer, case, int(allowance * MIB))
    measured = race(contenders, rounds)
    for name, allowance in budgeted.items():
        measured[name]["allowance MiB"] = allowance
    return measured


def rival(measured: dict[str, Row], ours: Row) -> tuple[str | None, bool]:
    """The fastest JAX variant that fits in our memory, and whether any does.

    Where we overrun the allowance, JAX may too. Where none fits, it is the fastest of those within
    a tenth of the smallest, since the very smallest may be many times slower.
    """
    room = max(ours.get("allowance MiB", math.inf), ours.get("working MiB") or 0)
    rows = {name: measured.get(name, {}) for name in JAX_VARIANTS}
    sizes = {name: mib for name, row in rows.items() if (mib := row.get("working MiB")) is not None}
    smallest = min(sizes.values(), default=math.inf)
    fits = smallest <= room
    near = [name for name, mib in sizes.items() if mib <= (room if fits else 1.1 * smallest)]
    return least(measured, "step ms", near), fits


def ratio(row: Row, base: Row) -> float | None:
    return row["step ms"] / base["step ms"] if "step ms" in row and "step ms" in base else None


def comparison(name: str, measured: dict[str, Row]) -> Iterator[Row]:
    """A row for anfgrad with no budget, and one for each allowance."""
    plain = measured["plain"]
    for ours in (row for variant, row in measured.items() if variant.startswith("anfgrad")):
        best, fits = rival(measured, ours)
        theirs = measured.get(best, {})
        working = "failed" if "failed" in ours else ours.get("working MiB")
        if "refused: least MiB" in ours:
            working = f"refused: needs {math.ceil(ours['refused: least MiB'])}"
        yield {
            "workload": name,
            "allowance MiB": f"{ours['allowance MiB']:g}" if "allowance MiB" in ours else "none",
            "working MiB": working,
            "time / plain": ratio(ours, plain),
            "plain MiB": plain.get("working MiB"),
            "best JAX": best if fits or not best else f"{best} (does not fit)",
            "its MiB": theirs.get("working MiB"),
            "its time / plain": ratio(theirs, plain),
            "time / best": ratio(ours, theirs),
        }


def targets(name: str, measured: dict[str, Row], goal: Goal) -> Iterator[Row]:
    for row in (row for row in measured.values() if "allowance MiB" in row):
        allowance = row["allowance MiB"]
        label = f"{name} in {allowance:g} MiB"
        if allowance == goal.working_mib:
            if "refused: least MiB" in row:
                yield target(f"{label}: least MiB", row["refused: least MiB"], at_most=allowance)
            elif slowdown := ratio(row, measured["plain"]):
                yield target(f"{label}: time / plain", slowdown, at_most=goal.slowdown)
        if row.get("peak MiB") is not None:
            budget = row["peak MiB"] - row["working MiB"] + allowance
            limit = round(1.1 * budget + 8, 1)
            yield target(f"{label}: measured peak MiB", row["peak MiB"], at_most=limit)


def summarise(report: Report, sweeps: steps.Results, goals: dict[str, Goal]) -> None:
    rows, at_goals, verdicts = [], [], []
    for name, measured in sweeps.items():
        compared = list(comparison(name, measured))
        rows += compared
        at_goals += [r for r in compared if r["allowance MiB"] == f"{goals[name].working_mib:g}"]
        verdicts += targets(name, measured, goals[name])
        verdicts += steps.loss_target(name, measured, report.options.bfloat16)
    report.table("budgets", rows)
    means = with_geometric_mean(at_goals, ["time / plain", "time / best"], sweeps)
    report.table("at the target allowances", means)
    report.table("targets", verdicts)


def plot(sweeps: steps.Results, file: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    figure, legend = Figure(figsize=(max(3.2 * len(sweeps), 8), 3.7), layout="constrained"), {}
    (panels,) = figure.subplots(1, len(sweeps), squeeze=False)
    for axes, (name, measured) in zip(panels, sweeps.items()):
        base = measured["plain"].get("step ms", math.nan)
        points = {
            variant: (row["working MiB"], row["step ms"] / base)
            for variant, row in measured.items()
            if row.get("working MiB") is not None
        }
        ours = sorted(points[variant] for variant in points if variant.startswith("anfgrad"))
        if ours:
            (legend["anfgrad"],) = axes.plot(*zip(*ours), "o-", color="black", zorder=3)
        for i, (variant, marker) in enumerate(zip(JAX_VARIANTS, cycle("sP^DvXp<*>hd8"))):
            if variant in points:
                mib, time = points[variant]
                label = {"plain": "jax.jit", "checkpoint": "jax.checkpoint"}.get(variant, variant)
                (legend[label],) = axes.plot(mib, min(time, SLOWEST_DRAWN), marker, color=f"C{i}")
        # Most points lie at a small share of plain JAX's memory.
        axes.set(title=name, xlabel="measured working memory (MiB)", xscale="log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("step time / jax.jit's")
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(file, dpi=150)


def main(argv: list[str] | None = None) -> None:
    command = Command("benchmarks.memory", __doc__)
    command.add_workloads(GOALS)
    command.add_rounds()
    command.add_variants(list(JAX_VARIANTS))
    add = command.add_argument
    add("--sweep", type=float, nargs="+", help="multiples of the target allowance, such as 0.5 1 2")
    add("--working", type=positive, metavar="MIB", help="another target allowance, as for --set")
    add("--plot", type=output_file, metavar="FILE", help="draw memory against time: PNG, SVG, PDF")
    options = command.parse_args(argv)
    goals = {
        name: Goal(options.working or mib, slowdown, options.sweep or multiples)
        for name, (mib, slowdown, multiples) in GOALS.items()
    }
    cases, report, sweeps = command.cases(options), Report(options), {}
    for case in cases:
        sweeps[case.name] = sweep(case, options.variants, goals[case.name], options.rounds)
        report.table(case.name, table(sweeps[case.name]))
    summarise(report, sweeps, goals)
    if options.plot:
        plot(sweeps, options.plot)
    if report.has_failures():
        sys.exit(1)


if __name__ == "__main__":
    main()
