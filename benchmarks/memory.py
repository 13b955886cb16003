"""Memory against time: a sweep of budgets beside plain JAX and `jax.checkpoint` on every block.

Nothing is donated. A budget is the arguments and outputs plus an allowance of working memory, and
the sweep takes multiples of each workload's target allowance. On a CPU, the measured peak is the
inputs plus the growth of resident memory during a warm step. A budget holds if that stays within
it plus 10% and 8 MiB.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.command import Case, Command, Report, Row, output_file, positive, target
from benchmarks.measure import MIB, race
from benchmarks.variants import anfgrad_trainer, jax_trainer


class Goal(NamedTuple):
    working_mib: int
    slowdown: float


GOALS = {
    "gpt": Goal(110, 1.2),
    "gpt_long": Goal(120, 1.4),
    "resnet": Goal(60, 1.2),
    "lstm": Goal(40, 1.4),
}
BASELINES = {"plain": ("jax.jit", "s"), "checkpoint": ("jax.checkpoint", "^")}  # Label, marker.


def sweep(case: Case, allowances: list[float], rounds: int) -> list[Row]:
    """A row for each baseline, for anfgrad with no budget, and for each allowance in MiB."""
    budgeted = {f"anfgrad {allowance:g} MiB": allowance for allowance in allowances}
    contenders = {name: partial(jax_trainer, case, name) for name in BASELINES}
    contenders["anfgrad"] = partial(anfgrad_trainer, case)
    for name, allowance in budgeted.items():
        contenders[name] = partial(anfgrad_trainer, case, int(allowance * MIB))
    measured, refused = race(contenders, rounds)

    resident_mib = measured["plain"].input_and_output_bytes / MIB
    rows = []
    for name in contenders:
        row: Row = {"variant": name}
        if name in budgeted:
            row |= {"allowance MiB": budgeted[name], "budget MiB": resident_mib + budgeted[name]}
        if name in refused:
            row["refused: least budget MiB"] = refused[name] / MIB
        else:
            row |= measured[name].row()
            row |= {f"time / {b}": measured[name].median / measured[b].median for b in BASELINES}
        rows.append(row)
    return rows


def targets(name: str, rows: list[Row], goal: Goal) -> Iterator[Row]:
    for row in (row for row in rows if "budget MiB" in row):
        label = f"{name} in {row['allowance MiB']:g} MiB"
        if row["allowance MiB"] == goal.working_mib:
            if "time / plain" in row:
                yield target(f"{label}: time / plain", row["time / plain"], at_most=goal.slowdown)
            else:
                least = row["refused: least budget MiB"]
                yield target(f"{label}: least budget MiB", least, at_most=row["budget MiB"])
        if row.get("peak MiB") is not None:
            limit = 1.1 * row["budget MiB"] + 8
            yield target(f"{label}: measured peak MiB", row["peak MiB"], at_most=limit)


def plot(sweeps: dict[str, list[Row]], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.2 * len(sweeps), 3.2), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(sweeps), squeeze=False)[0], sweeps):
        points = {
            row["variant"]: (row["working MiB"], row["time / plain"])
            for row in sweeps[name]
            if row.get("working MiB") is not None
        }
        ours = sorted(points[variant] for variant in points if variant not in BASELINES)
        axes.plot(*zip(*ours), "o-", label="anfgrad")
        for variant, (label, marker) in BASELINES.items():
            axes.plot(*points.get(variant, ()), marker, label=label)
        axes.set(title=name, xlabel="measured working memory (MiB)")
        axes.update_datalim([(0, 0)])
        axes.autoscale()
        axes.set(xlim=(0, None), ylim=(0, None))
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("step time / jax.jit's")
    figure.axes[0].legend()
    figure.savefig(file, dpi=150)


def main(argv: list[str] | None = None) -> None:
    command = Command("benchmarks.memory", __doc__)
    command.add_workloads(GOALS)
    command.add_rounds()
    add = command.add_argument
    add("--sweep", type=float, nargs="+", default=[0.5, 1, 2], help="default: 0.5 1 2")
    add("--working", type=positive, metavar="MIB", help="another target allowance, as for --set")
    add("--plot", type=output_file, metavar="FILE", help="draw memory against time: PNG, SVG, PDF")
    options = command.parse_args(argv)
    cases, report, sweeps, verdicts = command.cases(options), Report(options), {}, []
    for case in cases:
        goal = Goal(options.working or GOALS[case.name].working_mib, GOALS[case.name].slowdown)
        allowances = [float(goal.working_mib * multiple) for multiple in options.sweep]
        rows = sweeps[case.name] = sweep(case, allowances, options.rounds)
        report.table(case.name, rows)
        verdicts += targets(case.name, rows, goal)
    report.table("targets", verdicts)
    if options.plot:
        plot(sweeps, options.plot)


if __name__ == "__main__":
    main()
