"""What `step.explain(...)` gives."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

from anfgrad.compiler.closed import Closed
from anfgrad.compiler.program import Program
from anfgrad.compiler.stages import Stage
from anfgrad.ir.errors import MemoryBudgetError
from anfgrad.ir.printer import format_graph
from anfgrad.report import page, sections, text
from anfgrad.report.attention import attention
from anfgrad.report.chart import Panel, chart
from anfgrad.report.fitting import microbatches, offloaded
from anfgrad.report.residuals import Residuals
from anfgrad.report.roles import argument_roles
from anfgrad.report.timeline import KINDS, Moment, timeline
from anfgrad.report.varying import Varying, varying_axes

# The most lines of each stage's IR that a page holds. A notebook stores its outputs in its file.
_IR_LINES_IN_A_FILE, _IR_LINES_IN_A_NOTEBOOK = 3000, 150


class Report:
    """What the compiler did with one signature of a step. Print it, or write `html(path)`."""

    def __init__(
        self,
        closed: Closed,
        program: Program,
        stages: Sequence[Stage],
        names: Sequence[str],
        in_shardings: Any,
        unplanned: Callable[[], Program],
        varying: Varying | None = None,
    ) -> None:
        self.varying = varying
        self._closed, self._program, self._names = closed, program, names
        self._compile_unplanned = unplanned
        self._residuals = Residuals(program.costs)
        self.stages = list(stages)
        self.in_shardings = in_shardings
        self.distribution = program.distribution
        self.peak_bytes = program.schedule.peak_bytes
        self.xla_seconds = program.xla_seconds
        self.executables = len({x.executable for x in program.schedule.launches(every_trip=False)})
        self.host_waits = program.schedule.host_waits
        self.host_bytes = program.schedule.host_bytes
        self.transferred_bytes = sum(program.transfers.moved_bytes()) if program.transfers else 0
        self.target = program.costs.target.name

    @functools.cached_property
    def launches(self) -> list[jax.stages.Compiled]:
        """In the order run, with every trip of a loop written out."""
        return [launch.executable.compiled for launch in self._program.schedule.launches()]

    @property
    def exposed_seconds(self) -> float:
        """How long a step is estimated to wait for transfers to and from the host."""
        return self._program.transfers.exposed_seconds() if self._program.transfers else 0.0

    @property
    def flops(self) -> float:
        """Of the whole step, over all devices, by our own count."""
        return self._program.costs.of_graph(self._program.unsharded_graph)[1]

    @property
    def model_flops(self) -> float:
        """`flops`, less what is computed a second time."""
        return self.flops - self._residuals.recomputed_flops(self._program.unsharded_graph)

    @property
    def memory(self) -> dict[str, int]:
        """The bytes of each kind that are live at the peak. They add up to `peak_bytes`."""
        return {kind: self._peak.by_kind[kind] for kind in KINDS}

    def ir(self, stage: str | Stage = "validate") -> str:
        """The graph after a stage: one of `stages`, its name, or the name of its group."""
        if isinstance(stage, Stage):
            return format_graph(stage.graph)
        for found in reversed(self.stages):
            if stage in (found.name, found.name.partition(".")[0]):
                return format_graph(found.graph)
        names = ", ".join(dict.fromkeys(found.name for found in self.stages))
        raise ValueError(f"There is no stage {stage!r}. The stages are {names}.")

    def html(self, path: str | os.PathLike[str]) -> Path:
        """Write the report as one page that needs no network, and return its path."""
        file, content = Path(path).expanduser(), self._page(_IR_LINES_IN_A_FILE)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content, encoding="utf-8", errors="replace")
        return file

    def __repr__(self) -> str:
        return text.screen(self._headline, self._sections)

    def _repr_html_(self) -> str:
        return page.framed(self._page(_IR_LINES_IN_A_NOTEBOOK, in_frame=True))

    @functools.cached_property
    def _unplanned(self) -> Program | None:
        try:
            return None if self._program.budget is None else self._compile_unplanned()
        except MemoryBudgetError:  # The budget is more than the device has.
            return None

    @functools.cached_property
    def _roles(self) -> list[str]:
        return argument_roles(self._closed.graph)

    @functools.cached_property
    def _moments(self) -> list[Moment]:
        return timeline(self._program, self._roles, self._residuals)

    @functools.cached_property
    def _peak(self) -> Moment:
        return max(self._moments, key=lambda moment: moment.by_kind.total())

    @property
    def _headline(self) -> str:
        return sections.headline(self._closed.graph.name, self._program, self._unplanned)

    @functools.cached_property
    def _sections(self) -> list[list[sections.Section]]:
        """In groups, which the text sets apart. A section with nothing to say is left out."""
        program, members = self._program, defaultdict(list)
        for role, name in zip(self._roles, self._names, strict=True):
            members[role].append(name)
        trade, *plan = sections.plan(program, self._unplanned, self._residuals)
        groups = [
            [sections.memory(self._peak, program.schedule, members), sections.tensors(program)],
            [trade, *sections.unplanned_part(self._closed.graph), *plan],
            [microbatches(program), offloaded(program, self._roles, self._residuals)],
            [attention(program)],
            varying_axes(self.varying),
            sections.distribution(self.distribution),
            [sections.cells(program), sections.order(program)],
            [
                sections.updates(self._closed.written),
                sections.compile_time(self.stages, self.xla_seconds),
            ],
        ]
        shown = [[s for s in group if s.rows or s is trade] for group in groups]
        return [group for group in shown if group]

    def _page(self, ir_lines: int, *, in_frame: bool = False) -> str:
        budget = self._program.budget
        if before := self._unplanned:
            moments = timeline(before, self._roles, Residuals(before.costs))
            panels = [Panel("Before planning", moments), Panel("After planning", self._moments)]
        else:
            panels = [Panel("With no budget", self._moments)]
        return page.document(
            self._headline,
            chart(panels, budget if isinstance(budget, int) else None),
            [section for group in self._sections for section in group],
            self.stages,
            ir_lines,
            in_frame=in_frame,
        )
