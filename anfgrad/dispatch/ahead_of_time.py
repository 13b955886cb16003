"""`step.lower(*args)` and what it compiles to, as JAX's stages but for a whole schedule."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax

from anfgrad.backend_xla.executables import Executable
from anfgrad.dispatch import reasons
from anfgrad.dispatch.specialisation import Specialisation
from anfgrad.dispatch.traces import Trace
from anfgrad.ir.errors import refuse
from anfgrad.ir.jax_compat import is_tracing
from anfgrad.report.analyses import MemoryAnalysis, cost_analysis, memory_analysis
from anfgrad.runtime.execution import Execution
from anfgrad.tracer.signature import Arguments


class OneTrace:
    """Stands for a function's traces in a step that must never compile again."""

    def __init__(
        self, fn: Callable[..., Any], trace: Trace, arguments: Arguments, general: Specialisation
    ) -> None:
        """`general` is the specialisation in which no Parameter that is passed is also captured."""
        self.fn, self._trace, self._signature = fn, trace, arguments.unplaced_key()
        self._general, self._aliases = general, general.unreplaceable(arguments.parameters)

    def __contains__(self, key: Hashable) -> bool:
        return False

    def find(self, key: Hashable, arguments: Arguments, *_: Any) -> Trace:
        trace, step = self._trace, "Lower it again, or call the function that ag.compile gave."
        if is_tracing():
            refuse("a step that was compiled ahead of time is called under a transform.", step)
        if trace.guard and (broken := trace.guard.broken()):
            changes = reasons.of_locations(broken)
        elif arguments.unplaced_key() != self._signature:
            signature = reasons.Signature(arguments)
            changes = reasons.of_arguments(self.fn, arguments, signature, [trace.signature])
        elif self._general.unreplaceable(arguments.parameters) != self._aliases:
            changes = [reasons.Change("the function can tell its Parameters from those it had", "")]
        else:
            return trace
        refuse(f"this call is not the one that was lowered: {reasons.summary(changes)}.", step)

    def counting(self, trace: Trace, arguments: Arguments) -> AbstractContextManager[None]:
        """Its one trace was counted when it was compiled."""
        return nullcontext()


class Lowered:
    """A step is traced by now. Its plan depends on XLA's analysis, so `as_text` compiles too."""

    def __init__(
        self,
        execution: Execution,
        out_info: Any,
        compile: Callable[[Mapping[str, Any] | None], "Compiled"],
    ) -> None:
        self._execution, self.out_info, self._compile = execution, out_info, compile

    def as_text(self, dialect: str | None = None, *, debug_info: bool = False) -> str:
        """The StableHLO of each executable, in the order first run."""
        with self._execution.on_its_mesh():
            modules = [each.lowered() for each in _executables(self._execution)]
        return "\n".join(module.as_text(dialect, debug_info=debug_info) for module in modules)

    def compile(self, compiler_options: Mapping[str, Any] | None = None) -> "Compiled":
        return self._compile(compiler_options)


class Compiled:
    def __init__(
        self,
        call: Callable[..., Any],
        execution: Execution,
        out_info: Any,
        input_shardings: tuple[Any, Any],
        output_shardings: Any,
    ) -> None:
        self._call, self._execution, self.out_info = call, execution, out_info
        self.input_shardings, self.output_shardings = input_shardings, output_shardings

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """As in JAX, the arguments that are listed as static are left out."""
        return self._call(*args, **kwargs)

    def as_text(self) -> str:
        """The optimised HLO of each executable, in the order first run."""
        return "\n".join(each.compiled.as_text() or "" for each in _executables(self._execution))

    def memory_analysis(self) -> MemoryAnalysis:
        return memory_analysis(self._execution.program.schedule)

    def cost_analysis(self) -> dict[str, float]:
        return cost_analysis(self._execution.program.schedule)


def _executables(execution: Execution) -> Iterator[Executable]:
    launches = execution.program.schedule.launches(every_trip=False)
    return iter(dict.fromkeys(launch.executable for launch in launches))


def shapes_of(types: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in types]
