"""Every CPU benchmark in turn, so that all figures come from one run on one machine.

Each part writes NAME.json and NAME.md into the folder as it goes. memory.svg is the chart, and
run.md has the machine, the outcome of each part and the targets that were missed. A part that fails
does not stop the rest. Step time and memory are taken from the same processes, so that no variant
is compiled twice.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import memory, steps
from benchmarks.command import Case, Report, Row, positive
from benchmarks.measure import failure, race, table
from benchmarks.workloads import WORKLOADS

# Rounds are cheap where steps are small, and those need more of them.
COMMANDS = {
    "depth": "depth",
    "passes": "passes",
    "recipes": "recipes",
    "varying": "varying --measures steps",
    "sink": "sink --rounds 15",
    "state": "state --rounds 15",
    "control_flow": "control_flow --rounds 15",
    "parallel_4": "parallel --devices 4 --rounds 5",
    "parallel_8": "parallel --devices 8 --rounds 5",
}
PARTS = [*WORKLOADS, *COMMANDS]


def report_in(folder: Path, name: str, rounds: int) -> Report:
    files = {"json": folder / f"{name}.json", "markdown": folder / f"{name}.md"}
    return Report(argparse.Namespace(**files, rounds=rounds, bfloat16=False))


class Training:
    """The step-time and memory benchmarks, a workload at a time."""

    def __init__(self, folder: Path, rounds: int) -> None:
        self.chart, self.rounds = folder / "memory.svg", rounds
        self.steps = report_in(folder, "steps", rounds)
        self.memory = report_in(folder, "memory", rounds)
        self.results: steps.Results = {}

    def run(self, name: str) -> None:
        if name in memory.GOALS:
            measured = memory.sweep(Case(name), steps.VARIANTS, memory.GOALS[name], self.rounds)
        else:
            measured = race(steps.contenders(Case(name), steps.VARIANTS), self.rounds)
        self.results[name] = measured
        self.steps.table(name, table(measured))
        steps.summarise(self.steps, self.results)
        if name in memory.GOALS:
            sweeps = {name: rows for name, rows in self.results.items() if name in memory.GOALS}
            self.memory.save(name, table(measured))
            memory.summarise(self.memory, sweeps, memory.GOALS)
            memory.plot(sweeps, self.chart)
        if failed := [variant for variant, row in measured.items() if "failed" in row]:
            raise RuntimeError(f"no figures for {', '.join(failed)}")


def run_command(folder: Path, name: str) -> None:
    """In a process of its own, since some time their contenders in it, or add devices."""
    module, *options = COMMANDS[name].split()
    files = ["--json", folder / f"{name}.json", "--markdown", folder / f"{name}.md"]
    command = [sys.executable, "-m", f"benchmarks.{module}", *options, *files]
    if status := subprocess.run(command, cwd=Path(__file__).parents[1]).returncode:
        raise RuntimeError(f"exit status {status}")


def attempt(name: str, part: Callable[[str], None]) -> Row:
    start, outcome = time.monotonic(), {}
    try:
        part(name)
    except Exception as error:
        traceback.print_exc()
        outcome = {"failed": failure(error)}
    return {"part": name, "minutes": (time.monotonic() - start) / 60} | outcome


def missed_targets(folder: Path) -> list[Row]:
    files = [folder / f"{name}.json" for name in ("steps", "memory", *COMMANDS)]
    return [
        {"benchmark": file.stem} | row
        for file in files
        if file.exists()
        for row in json.loads(file.read_text()).get("targets", [])
        if not row["met"]
    ]


def main(argv: list[str] | None = None) -> None:
    command = argparse.ArgumentParser("python -m benchmarks.all", description=__doc__)
    add = command.add_argument
    add("--out", type=Path, required=True, metavar="FOLDER", help="a new or empty one")
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    add("--rounds", type=positive, default=5, help="of each workload's step (default: 5)")
    options = command.parse_args(argv)
    folder = options.out.expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        command.error(f"{options.out} is not an empty folder, and runs must not mix")
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["JAX_PLATFORMS"] = "cpu"  # For the workers.

    run, training = report_in(folder, "run", options.rounds), Training(folder, options.rounds)
    outcomes = []
    for name in options.parts:
        part = training.run if name in WORKLOADS else partial(run_command, folder)
        outcomes.append(attempt(name, part))
        run.save("parts", outcomes)
    run.table("parts", outcomes)
    run.table("missed targets", missed_targets(folder))
    if run.has_failures():
        sys.exit(1)


if __name__ == "__main__":
    main()
