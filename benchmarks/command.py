"""The options and the output that the benchmark commands share."""

import argparse
import json
import os
import platform
from collections.abc import Collection
from dataclasses import dataclass, field
from inspect import signature
from pathlib import Path
from typing import Any

import jax

from benchmarks.measure import in_fresh_process
from benchmarks.workloads import LARGE_WORKLOADS, WORKLOADS, Workload, in_bfloat16

Row = dict[str, Any]
_BUILDERS = WORKLOADS | LARGE_WORKLOADS


@dataclass(frozen=True)
class Case:
    """The recipe for a workload, which can be sent to another process."""

    name: str
    settings: dict[str, Any] = field(default_factory=dict)
    bfloat16: bool = False

    def options(self) -> Row:
        """The workload's keyword arguments: its defaults, with those settings that it takes."""
        parameters = signature(_BUILDERS[self.name]).parameters
        return {name: self.settings.get(name, parameters[name].default) for name in parameters}

    def build(self) -> Workload:
        workload = _BUILDERS[self.name](**self.options())
        return in_bfloat16(workload) if self.bfloat16 else workload


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def output_file(text: str) -> Path:
    path = Path(text).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file in a folder that exists")
    return path


def size_setting(text: str) -> tuple[str, int]:
    name, _, value = text.partition("=")
    return name, positive(value)


class Command(argparse.ArgumentParser):
    """A benchmark's command line. Every benchmark takes --json."""

    def __init__(self, module: str, description: str | None) -> None:
        super().__init__(
            f"python -m {module}",
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        self.add_argument("--json", type=output_file, metavar="FILE", help="also write JSON")

    def add_rounds(self) -> None:
        self.add_argument(
            "--rounds", type=positive, default=9, help="timings of each (default: %(default)s)"
        )

    def add_workloads(self, names: Collection[str]) -> None:
        self.workload_names = names
        add = self.add_argument
        add("workloads", nargs="*", default=list(names), metavar="WORKLOAD", help=", ".join(names))
        add(
            "--set",
            type=size_setting,
            action="append",
            default=[],
            metavar="NAME=N",
            help="change a size in the workloads that have it, such as layers=2; may be repeated",
        )
        add("--bfloat16", action="store_true", help="compute in bfloat16, from float32 weights")
        add(
            "--attention",
            choices=["cudnn", "xla"],
            help="use jax.nn.dot_product_attention; cudnn needs a GPU and --bfloat16",
        )

    def cases(self, options: argparse.Namespace) -> list[Case]:
        for name in options.workloads:
            if name not in self.workload_names:
                self.error(f"no workload {name}: choose from {', '.join(self.workload_names)}")
        if options.attention == "cudnn" and not options.bfloat16:
            self.error("cuDNN attention does not take float32: add --bfloat16")
        settings = dict(options.set) | {"attention": options.attention}
        cases = [Case(name, settings, options.bfloat16) for name in options.workloads]
        for name, _ in options.set:
            if not any(type(case.options().get(name)) is int for case in cases):
                self.error(f"--set {name}: no chosen workload has a size of that name")
        return cases


def machine() -> Row:
    return {
        "jax": jax.__version__,
        "python": platform.python_version(),
        "device": jax.devices()[0].device_kind,
        "architecture": platform.machine(),
        "cores": os.cpu_count(),
    }


def cell_text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:#.4g}"
    return "-" if value is None else str(value)


class Report:
    """Named tables. Each is printed, and saved, as soon as it is known: a full run is long."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.json_file = options.json
        self.content = {"machine": in_fresh_process(machine), "options": vars(options)}
        print(", ".join(f"{name} {value}" for name, value in self.content["machine"].items()))

    def table(self, title: str, rows: list[Row]) -> None:
        if not rows:
            return
        columns = list(dict.fromkeys(column for row in rows for column in row))
        lines = [columns, *([cell_text(row.get(column)) for column in columns] for row in rows)]
        widths = [max(map(len, cells)) for cells in zip(*lines)]
        aligns = [str.ljust if isinstance(rows[0].get(c), str) else str.rjust for c in columns]
        print(f"\n{title}")
        for line in lines:
            cells = (align(cell, width) for align, cell, width in zip(aligns, line, widths))
            print("  " + "  ".join(cells).rstrip(), flush=True)
        self.save(title, rows)

    def save(self, title: str, rows: list[Row]) -> None:
        self.content[title] = rows
        if self.json_file:
            self.json_file.write_text(json.dumps(self.content, indent=2, default=str) + "\n")


def target(name: str, value: float, *, at_most: float | None = None, at_least: float = 0) -> Row:
    """A row of a table of targets."""
    bound = f"at least {at_least:g}" if at_most is None else f"at most {at_most:g}"
    met = value >= at_least if at_most is None else value <= at_most
    return {"quantity": name, "measured": value, "target": bound, "met": met}
