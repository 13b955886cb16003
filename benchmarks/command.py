"""The options and the output that the benchmark commands share."""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import metadata
from inspect import signature
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import jax
import numpy as np

from benchmarks.measure import Row, in_fresh_process
from benchmarks.workloads import LARGE_WORKLOADS, WORKLOADS, Workload, in_bfloat16

LIBRARIES = ["jax", "optax", "flax", "equinox", "torch"]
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

    def changed(self, **settings: Any) -> "Case":
        return replace(self, settings=self.settings | settings)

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
    """A benchmark's command line. Every benchmark takes --json and --markdown."""

    def __init__(self, module: str, description: str | None) -> None:
        super().__init__(
            f"python -m {module}",
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        self.add_argument("--json", type=output_file, metavar="FILE", help="also write JSON")
        self.add_argument("--markdown", type=output_file, metavar="FILE", help="and Markdown")

    def add_rounds(self, default: int = 9) -> None:
        self.add_argument(
            "--rounds",
            type=positive,
            default=default,
            help="timings of each (default: %(default)s)",
        )

    def add_variants(self, names: list[str], default: list[str] | None = None) -> None:
        shown = " ".join(default) if default else "all that apply"
        self.add_argument(
            "--variants",
            nargs="+",
            choices=names,
            default=default or names,
            help=f"default: {shown}",
        )

    def add_sizes(self) -> None:
        self.add_argument(
            "--set",
            type=size_setting,
            action="append",
            default=[],
            metavar="NAME=N",
            help="change a size in the workloads that have it, such as layers=2; may be repeated",
        )

    def add_workloads(self, names: Collection[str]) -> None:
        self.workload_names = names
        add = self.add_argument
        add("workloads", nargs="*", default=list(names), metavar="WORKLOAD", help=", ".join(names))
        self.add_sizes()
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


def processor() -> str:
    info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    name = re.search(r"model name\s*: (.*)", info)
    vectors = [flag for flag in ("avx2", "avx512f", "sve") if flag in info.split()]
    return ", ".join([name[1] if name else platform.processor(), *vectors])


def commit() -> str | None:
    command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except FileNotFoundError:
        return None


def machine() -> Row:
    versions = {}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions | {
        "python": platform.python_version(),
        "commit": commit(),
        "device": jax.devices()[0].device_kind,
        "processor": processor(),
        "architecture": platform.machine(),
        "cores": os.cpu_count(),
    }


def cell_text(value: Any) -> str:
    """Three significant digits, which is all that a timing has."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        whole = isinstance(value, int) or abs(value) >= 99.95
        return f"{value:,.0f}" if whole else f"{value:#.3g}"
    return "-" if value is None else str(value)


def cells(rows: list[Row]) -> list[list[str]]:
    """The heading, and then each row."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    return [columns, *([cell_text(row.get(column)) for column in columns] for row in rows)]


def markdown(rows: list[Row]) -> str:
    heading, *body = (f"| {' | '.join(line)} |\n" for line in cells(rows))
    return "".join([heading, "|---" * len(cells(rows)[0]) + "|\n", *body])


class Report:
    """Named tables. Each is printed, and saved, as soon as it is known: a full run is long."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.machine = options, in_fresh_process(machine)
        self.tables: dict[str, list[Row]] = {}
        print(", ".join(f"{name} {value}" for name, value in self.machine.items()))

    def table(self, title: str, rows: list[Row]) -> None:
        if not rows:
            return
        lines = cells(rows)
        widths = [max(map(len, column)) for column in zip(*lines)]
        aligns = [str.ljust if isinstance(rows[0].get(c), str) else str.rjust for c in lines[0]]
        print(f"\n{title}")
        for line in lines:
            padded = (align(cell, width) for align, cell, width in zip(aligns, line, widths))
            print("  " + "  ".join(padded).rstrip(), flush=True)
        self.save(title, rows)

    def save(self, title: str, rows: list[Row]) -> None:
        self.tables[title] = rows
        if file := self.options.json:
            content = {"machine": self.machine, "options": vars(self.options)} | self.tables
            file.write_text(json.dumps(content, indent=2, default=str) + "\n")
        if file := self.options.markdown:
            tables = {"machine": [self.machine]} | self.tables
            file.write_text("\n".join(f"## {t}\n\n{markdown(r)}" for t, r in tables.items() if r))

    def has_failures(self) -> bool:
        return any("failed" in row for rows in self.tables.values() for row in rows)


def target(name: str, value: float, *, at_most: float | None = None, at_least: float = 0) -> Row:
    """A row of a table of targets."""
    bound = f"at least {at_least:g}" if at_most is None else f"at most {at_most:g}"
    met = value >= at_least if at_most is None else value <= at_most
    return {"quantity": name, "measured": value, "target": bound, "met": met}


def same_loss(name: str, losses: Iterable[float], tolerance: float = 1e-3) -> Row:
    """The target that contenders train alike, without which their times cannot be compared."""
    values = np.array(list(losses))
    error = float(np.ptp(values) / np.abs(values).max())
    return target(f"{name}: difference in the third loss", error, at_most=tolerance)


def with_geometric_mean(rows: list[Row], columns: list[str], over: Collection[str]) -> list[Row]:
    """Adds a row for the workloads in `over`. A column that one of them lacks has no mean."""
    counted = [row for row in rows if row["workload"] in over]
    if len(counted) < 2:
        return rows
    complete = [column for column in columns if all(row.get(column) for row in counted)]
    means = {column: geometric_mean(row[column] for row in counted) for column in complete}
    return [*rows, {"workload": f"geometric mean of {len(counted)}"} | means]
