"""Where the time of one compilation goes, by the compiler's own report."""

from collections.abc import Sequence

from anfgrad.compiler.stages import Stage
from benchmarks.command import Row


def stage_times(stages: Sequence[Stage]) -> Row:
    """Planning is one of the passes, and is counted there too."""

    def seconds(group: str) -> float:
        return sum((s.seconds for s in stages if s.name.partition(".")[0] == group), 0.0)

    return {
        "tracing s": seconds("capture"),
        "passes s": sum(stage.seconds for stage in stages) - seconds("capture"),
        "planning s": seconds("recompute"),
    }
