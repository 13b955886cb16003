"""What `step.explain(...)` gives."""

from collections import Counter
from collections.abc import Sequence

from anfgrad.closed import Closed
from anfgrad.driver import Program
from anfgrad.ir.printer import format_graph
from anfgrad.passes.pipeline import Stage


class Report:
    def __init__(self, closed: Closed, program: Program, stages: Sequence[Stage]) -> None:
        self._closed, self._program = closed, program
        self.stages = list(stages)
        self.peak_bytes = program.schedule.peak_bytes
        self.xla_seconds = program.xla_seconds
        self.executables = len({launch.kernel for launch in program.schedule.launches})

    def ir(self, stage: str | Stage = "validate") -> str:
        """The graph after a stage: one of `stages`, its name, or the name of its group."""
        if isinstance(stage, Stage):
            return format_graph(stage.graph)
        for found in reversed(self.stages):
            if stage in (found.name, found.name.partition(".")[0]):
                return format_graph(found.graph)
        names = ", ".join(dict.fromkeys(found.name for found in self.stages))
        raise ValueError(f"There is no stage {stage!r}. The stages are {names}.")

    def __str__(self) -> str:
        seconds: Counter[str] = Counter()
        for stage in self.stages:
            seconds[stage.name] += stage.seconds
        return "\n".join([f"peak {self.peak_bytes}", *(f"{k} {v:.3f}" for k, v in seconds.items())])
