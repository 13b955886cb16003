"""How compilation grows with depth: each workload as it is, and with ten times its graph.

The number of executables and XLA's time should stay about the same. Tracing, the passes and the
compiler's own resident memory should grow no faster than the graph. No step is run.

The deep model is also compiled by variants of JAX, which `python -m benchmarks --help` lists. That
command compares them at the first depth. Every step donates, and compile time is by the clock.
"""

import math
import time
from collections.abc import Iterator
from typing import Any

from benchmarks.command import (
    Case,
    Command,
    Report,
    Row,
    cell_text,
    positive,
    target,
    with_geometric_mean,
)
from benchmarks.compilation import stage_times
from benchmarks.measure import high_water_bytes, in_fresh_process, least, mebibytes, table
from benchmarks.variants import JAX_VARIANTS, anfgrad_step, argument_shapes, jax_step
from benchmarks.workloads import BATCH_AXIS, REFERENCE_WORKLOADS, shapes_of

BASELINES = ["plain", "scan", "scan_checkpoint"]
START_SECONDS = 5  # Beyond the time limit, for a worker to import JAX and find the shapes.


def deepened(case: Case, times: int) -> Case:
    options: dict[str, Any] = case.options()
    if "sizes" in options:
        first, *hidden, last = options["sizes"]
        change = {"sizes": (first, *hidden * times, last)}
    else:
        change = {name: options[name] * times for name in ("layers", "blocks") if name in options}
    return case.changed(**change)


def compile_case(case: Case) -> Row:
    workload = shapes_of(case.build)
    args = argument_shapes(workload)
    before, start = high_water_bytes(), time.perf_counter()
    report = anfgrad_step(workload.loss).explain(*args)
    seconds = time.perf_counter() - start
    times = stage_times(report.stages) | {"XLA s": report.xla_seconds}
    del times["planning s"]
    return {
        "nodes": report.stages[0].graph.node_count,
        "executables": report.executables,
        **times,
        "compile s": seconds,
        "compiler MiB": mebibytes(high_water_bytes() - before),
    }


def compile_baseline(case: Case, name: str) -> Row:
    variant = JAX_VARIANTS[name]
    workload = shapes_of(variant.rewritten(case).build)
    args = argument_shapes(workload)
    before, start = high_water_bytes(), time.perf_counter()
    jax_step(workload.loss, variant, batch_axis=BATCH_AXIS.get(case.name, 0)).lower(*args).compile()
    seconds = time.perf_counter() - start
    return {"compile s": seconds, "compiler MiB": mebibytes(high_water_bytes() - before)}


def baseline(case: Case, name: str, seconds: int) -> Row:
    deadline = time.monotonic() + START_SECONDS + seconds
    try:
        return in_fresh_process(compile_baseline, case, name, deadline=deadline)
    except TimeoutError:
        return {"stopped after s": seconds}


def at(case: Case, times: int) -> Row:
    return {"times the layers": times} | in_fresh_process(compile_case, deepened(case, times))


def growth(name: str, first: Row, last: Row) -> Row:
    columns = ["nodes", "executables", "XLA s", "compile s", "compiler MiB"]
    return {"workload": name} | {
        c: f"{cell_text(first[c])} → {cell_text(last[c])}" for c in columns
    }


def comparison(name: str, ours: Row, theirs: dict[str, Row]) -> Row:
    """Of the deep model. A baseline that was stopped gives no ratio."""
    plain, best = theirs.get("plain", {}), least(theirs, "compile s", JAX_VARIANTS)
    row = {"workload": name, "anfgrad s": ours["compile s"], "plain s": None, "time / plain": None}
    if "compile s" in plain:
        row |= {
            "plain s": plain["compile s"],
            "time / plain": ours["compile s"] / plain["compile s"],
        }
    elif plain:
        row["plain s"] = f"over {plain['stopped after s']}"
    if best:
        seconds = theirs[best]["compile s"]
        row |= {"best JAX": best, "best s": seconds, "time / best": ours["compile s"] / seconds}
    return row


def targets(name: str, first: Row, last: Row) -> Iterator[Row]:
    bound = round(last["nodes"] / first["nodes"], 1)
    for column, limit in (("executables", 1.25), ("compile s", bound), ("compiler MiB", bound)):
        ratio = last[column] / first[column] if first[column] else math.nan
        yield target(f"{name}: growth of {column}", ratio, at_most=limit)


def main(argv: list[str] | None = None) -> None:
    command = Command("benchmarks.depth", __doc__)
    command.add_workloads(REFERENCE_WORKLOADS)
    command.add_argument("--times", type=positive, default=10, help="the nodes (default: 10)")
    command.add_variants(list(JAX_VARIANTS), BASELINES)
    command.add_argument(
        "--seconds", type=positive, default=60, help="for a JAX variant (default: 60)"
    )
    options = command.parse_args(argv)
    cases, report = command.cases(options), Report(options)
    grown, compared, verdicts = [], [], []
    for case in cases:
        first, second = at(case, 1), at(case, 2)
        missing = (options.times - 1) * first["nodes"]
        times = 1 + math.ceil(missing / (second["nodes"] - first["nodes"]))
        last, deep = at(case, times), deepened(case, times)
        report.table(case.name, [first, second, last])
        names = [name for name in options.variants if JAX_VARIANTS[name].applies(deep)]
        theirs = {name: baseline(deep, name, options.seconds) for name in names}
        report.table(f"{case.name} under JAX, with {times} times the layers", table(theirs))
        grown.append(growth(case.name, first, last))
        compared.append(comparison(case.name, last, theirs))
        verdicts += targets(case.name, first, last)
    report.table("growth", grown)
    ratios = ["time / plain", "time / best"]
    report.table("the deep models", with_geometric_mean(compared, ratios, REFERENCE_WORKLOADS))
    report.table("targets", verdicts)


if __name__ == "__main__":
    main()
