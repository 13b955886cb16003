"""Where the time of one compilation goes, by the compiler's own report."""

from typing import Any

from benchmarks.command import Row


def compilation_row(step: Any, *args: Any) -> Row:
    """Compiles `step` without running it. Planning is one of the passes, and is counted there."""
    report = step.explain(*args)

    def seconds(group: str) -> float:
        stages = (stage for stage in report.stages if stage.name.partition(".")[0] == group)
        return sum((stage.seconds for stage in stages), 0.0)

    tracing = seconds("capture")
    return {
        "executables": report.executables,
        "XLA s": report.xla_seconds,
        "tracing s": tracing,
        "passes s": sum(stage.seconds for stage in report.stages) - tracing,
        "planning s": seconds("recompute"),
    }
