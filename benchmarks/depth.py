"""How compilation grows with depth: gpt_deep at several numbers of layers.

The number of executables and XLA's time should stay the same, and tracing and passes should grow
no faster than linearly, so that their time for each layer does not rise.
"""

import anfgrad as ag
from benchmarks.command import Case, Command, Report, Row, positive
from benchmarks.compilation import stage_times
from benchmarks.measure import in_fresh_process
from benchmarks.variants import arguments, train_step


def compile_at(layers: int) -> Row:
    workload = Case("gpt_deep", {"layers": layers}).build()
    step = ag.compile(train_step(workload.loss, ag.value_and_grad))
    report = step.explain(*arguments(workload))
    row = {"executables": report.executables, "XLA s": report.xla_seconds}
    row |= stage_times(report.stages)
    each = 1e3 * (row["tracing s"] + row["passes s"]) / layers
    return {"layers": layers} | row | {"tracing and passes, ms a layer": each}


def main(argv: list[str] | None = None) -> None:
    command = Command("benchmarks.depth", __doc__)
    command.add_argument(
        "--layers", type=positive, nargs="+", default=[12, 24, 48, 96], help="default: 12 24 48 96"
    )
    options = command.parse_args(argv)
    report = Report(options)
    report.table("gpt_deep", [in_fresh_process(compile_at, layers) for layers in options.layers])


if __name__ == "__main__":
    main()
