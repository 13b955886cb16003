"""How compilation grows with depth: each workload as it is, and with ten times its graph.

The number of executables and XLA's time should stay about the same. Tracing, the passes and the
compiler's own resident memory should grow no faster than the graph. No step is run.
"""

import math
import resource
import sys
from typing import Any

import jax

import anfgrad as ag
from benchmarks.command import Case, Command, Report, Row, positive, target
from benchmarks.compilation import stage_times
from benchmarks.measure import in_fresh_process, mebibytes
from benchmarks.variants import OPTIMIZER, train_step
from benchmarks.workloads import REFERENCE_WORKLOADS, shapes_of


def deepened(case: Case, times: int) -> Case:
    options: dict[str, Any] = case.options()
    if "sizes" in options:
        first, *hidden, last = options["sizes"]
        change = {"sizes": (first, *hidden * times, last)}
    else:
        change = {name: options[name] * times for name in ("layers", "blocks") if name in options}
    return Case(case.name, case.settings | change, case.bfloat16)


def high_water_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def compile_case(case: Case) -> Row:
    loss, params, batch = shapes_of(case.build)
    state = jax.eval_shape(OPTIMIZER.init, params)
    before = high_water_bytes()
    report = ag.compile(train_step(loss, ag.value_and_grad)).explain(params, state, batch)
    times = stage_times(report.stages) | {"XLA s": report.xla_seconds}
    del times["planning s"]
    return {
        "nodes": report.stages[0].graph.node_count,
        "executables": report.executables,
        **times,
        "compile s": sum(times.values()),
        "compiler MiB": mebibytes(high_water_bytes() - before),
        "peak MiB": mebibytes(report.peak_bytes),
    }


def at(case: Case, times: int) -> Row:
    return {"times the layers": times} | in_fresh_process(compile_case, deepened(case, times))


def main(argv: list[str] | None = None) -> None:
    command = Command("benchmarks.depth", __doc__)
    command.add_workloads(REFERENCE_WORKLOADS)
    command.add_argument("--times", type=positive, default=10, help="the nodes (default: 10)")
    options = command.parse_args(argv)
    cases, report, targets = command.cases(options), Report(options), []
    for case in cases:
        first, second = at(case, 1), at(case, 2)
        missing = (options.times - 1) * first["nodes"]
        last = at(case, 1 + math.ceil(missing / (second["nodes"] - first["nodes"])))
        report.table(case.name, [first, second, last])
        bound = round(last["nodes"] / first["nodes"], 1)
        targets += [
            target(f"{case.name}: growth of {name}", last[name] / first[name], at_most=bound)
            for name in ("compile s", "compiler MiB")
            if first[name]
        ]
    report.table("targets", targets)


if __name__ == "__main__":
    main()
