"""`compile`, and the kind of function that it returns for each kind that it is given."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

import jax

from anfgrad.compiler.options import Options
from anfgrad.dispatch.ahead_of_time import Lowered, OneTrace
from anfgrad.dispatch.function import CompiledFunction
from anfgrad.dispatch.padded import PaddedFunction
from anfgrad.dispatch.sharing import traces_of_a_kind
from anfgrad.dispatch.traces import Traces
from anfgrad.ir.errors import CompileError
from anfgrad.report import Report
from anfgrad.tracer.nnx.calls import OWNER

T = TypeVar("T")


@overload
def compile(fn: Callable[..., Any], **options: Any) -> CompiledFunction: ...
@overload
def compile(**options: Any) -> Callable[[Callable[..., Any]], CompiledFunction]: ...
def compile(fn: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Compile `fn` once for each signature that it is called with, in place of `jax.jit`.

    Options:
        memory_budget: The step's peak bytes on each device: a number, a string such as "1.5GiB",
            or "min".
        static_argnums, static_argnames, donate_argnums, donate_argnames, in_shardings,
            out_shardings, compiler_options: As for `jax.jit`.
        interpret: Run the optimised graph one primitive at a time.
        find_nans: Interpret the step, and name the operation that made a NaN in its results.
        pad: An `ag.Pad` or a list of them, for axes whose length varies between calls.
        convert: With False, Python's control flow is traced as under `jax.jit`. No source is read.
        max_compilations: One more than this raises `CompileError`, with what changed.
        inline, keep_unused: Accepted as for `jax.jit`, with no effect.
        parallel: An `ag.Parallel`, to distribute the step over a mesh of devices.
        target: The name of a device to plan and compile for, such as "h100". `explain` needs no
            such device, and a call does. By default it is the device that the arguments are on.
        fuse: With False, attention is left as it is written.
        offload: With True, the planner may keep state, gradients and kept values in the host's
            memory. What it offloads comes back there, and stays there between calls.
    """
    parsed = Options.from_keywords(options)
    return functools.partial(_wrapped, options=parsed) if fn is None else _wrapped(fn, parsed)


def _wrapped(fn: Callable[..., Any], options: Options) -> CompiledFunction:
    if options.pad:
        return PaddedFunction(fn, options)
    traces = None if options.max_compilations else traces_of_a_kind(fn, options)
    return CompiledModule(fn, options, traces) if traces else CompiledFunction(fn, options)


class CompiledModule(CompiledFunction):
    """An Equinox module is passed as an argument, so that its updates share one trace."""

    def __init__(
        self, fn: Callable[..., Any], options: Options, traces: Traces | None = None
    ) -> None:
        super().__init__(fn, options, traces or traces_of_a_kind(fn, options))
        self._own_split = split = self._split
        self._split = lambda args, kwargs: split(args, {**kwargs, OWNER: fn})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._or_as_constants(super().__call__, args, kwargs)

    def explain(self, *args: Any, **kwargs: Any) -> Report:
        return self._or_as_constants(super().explain, args, kwargs)

    def lower(self, *args: Any, **kwargs: Any) -> Lowered:
        return self._or_as_constants(super().lower, args, kwargs)

    def _or_as_constants(self, method: Callable[..., T], args: Any, kwargs: Any) -> T:
        """Its code may need the values of its arrays, as for a shape."""
        try:
            return method(*args, **kwargs)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError, CompileError):
            if (
                self._last[1]
                or isinstance(self._traces, OneTrace)
                or self._split is self._own_split
            ):
                raise
        self._traces, self._split = Traces(self.fn, self.options), self._own_split
        return method(*args, **kwargs)
