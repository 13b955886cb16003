"""`compile`, and the function that it returns."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable
from typing import Any, overload

import jax

from anfgrad.backend_xla.executables import ExecutableCache
from anfgrad.compiler.options import Options
from anfgrad.dispatch.specialisation import Specialisation
from anfgrad.dispatch.traces import Trace, Traces
from anfgrad.ir import progress
from anfgrad.ir.errors import refuse
from anfgrad.ir.jax_compat import is_tracing
from anfgrad.padding import Padder
from anfgrad.report import Report
from anfgrad.runtime.hosting import AnywhereArguments
from anfgrad.runtime.mesh_arguments import MeshArguments
from anfgrad.runtime.state import uninterrupted
from anfgrad.tracer.functions import name_of
from anfgrad.tracer.locks import STATE_LOCK, Claim
from anfgrad.tracer.nnx.cache import SnapshotCache
from anfgrad.tracer.nnx.calls import Outcome, finish, holds_objects, with_owner
from anfgrad.tracer.parameter import Parameter
from anfgrad.tracer.signature import Arguments, ArgumentSet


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
        parallel: An `ag.Parallel`, to distribute the step over a mesh of devices.
        target: The name of a device to plan and compile for, such as "h100". `explain` needs no
            such device, and a call does. By default it is the device that the arguments are on.
        fuse: With False, attention is left as it is written.
        offload: With True, the planner may keep state, gradients and kept values in the host's
            memory. What it offloads comes back there, and stays there between calls.
    """
    parsed = Options.from_keywords(options)
    kind = PaddedFunction if parsed.pad else CompiledFunction
    return functools.partial(kind, options=parsed) if fn is None else kind(fn, parsed)


class CompiledFunction:
    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        if not callable(fn):
            cause = f"ag.compile takes a function, not a {type(fn).__name__}."
            refuse(cause, "Pass its options by name.")
        functools.update_wrapper(self, fn, updated=())
        self.fn, self.options = fn, options
        self._static = ArgumentSet(fn, options.static_argnums, options.static_argnames, "static")
        kind = AnywhereArguments if options.offload else Arguments
        self._split: Callable[..., Arguments] = functools.partial(kind, static=self._static)
        if options.parallel is not None:
            self._split = MeshArguments.splitter(fn, self._static, options.parallel)
        self._donated = ArgumentSet(fn, options.donate_argnums, options.donate_argnames, "donated")
        self._executables = ExecutableCache()
        self._traces = Traces(
            fn, moves_arguments=options.parallel is not None or options.in_shardings is not None
        )
        self._last: tuple[Hashable, Trace | None] = (None, None)  # The latest key, and its trace.
        self._snapshots = SnapshotCache()
        self._takes_objects = False  # Whether any call has brought Flax NNX objects.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        key, found = self._last
        if found is None or self._takes_objects or is_tracing() or jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return self._call_slowly(args, kwargs)
        arguments = self._split(args, kwargs)
        specialisation = found.specialisation
        if (
            arguments.parameters
            or not (_same(key, arguments.key) and found.is_prepared)
            or not found.suits(arguments)
        ):
            # A known signature holds no NNX object, so only a new one is searched for them.
            if not self._is_known(arguments.key):
                return self._call_slowly(args, kwargs)
            specialisation = self._prepared(arguments)
        else:
            # Keep the newest key: the next call's avals are then likely the very same objects.
            self._last = arguments.key, found
        result = specialisation.run(arguments)
        return finish(result, ()) if type(result) is Outcome else result

    def explain(self, *args: Any, **kwargs: Any) -> Report:
        """What the compiler does for these arguments or `ShapeDtypeStruct`s, without running it."""
        with progress.compiling(name_of(self.fn)):
            arguments, _ = self._arguments(args, kwargs)
            return self._find(arguments).specialisation.report(arguments)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else BoundFunction(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.fn, self.options)

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledFunction:
        return type(self)(copy.deepcopy(self.fn, memo), self.options)  # Devices cannot be copied.

    def _is_known(self, key: Hashable) -> bool:
        try:
            return _same(self._last[0], key) or key in self._traces
        except TypeError:  # An argument is unhashable. `Traces.find` raises an error naming it.
            return False

    def _call_slowly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The slow path: within a trace, with NNX objects, or at a new signature."""
        if is_tracing():
            self._check_can_be_inlined()
            arguments, objects = self._arguments(args, kwargs)
            return finish(self._call_in_trace(arguments), objects)
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return self.fn(*args, **kwargs)
        if not (self._takes_objects or holds_objects((args, with_owner(self.fn, kwargs)))):
            arguments = self._split(args, kwargs)
            return finish(self._prepared(arguments).run(arguments), ())
        return self._call_with_objects(args, kwargs)

    def _call_with_objects(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Other threads leave the call's NNX objects alone from their read to their write."""
        packed: Any = None

        def read() -> list[Any]:
            nonlocal packed
            packed, objects = self._pack(args, kwargs)
            return objects

        def run() -> Any:
            result = specialisation.run(arguments)
            with STATE_LOCK:  # Another thread reads the objects to learn that it must wait.
                return finish(result, objects)

        with Claim(read) as objects:
            arguments = self._split(*packed)
            specialisation = self._prepared(arguments)
            return uninterrupted(run)

    def _arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Arguments, list[Any]]:
        packed, objects = self._pack(args, kwargs)
        return self._split(*packed), objects

    def _pack(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
        """`(args, kwargs)` with a patch in place of each NNX object, and all those objects."""
        if self._static:
            static = [x for i, x in enumerate(args) if self._static.has_position(i, len(args))]
            if holds_objects((static, [kwargs.get(name) for name in self._static.names])):
                refuse(
                    "a static argument holds an NNX object, whose weights would be constants.",
                    "Leave it out of static_argnums and static_argnames.",
                )
        packed, objects = self._snapshots.pack((args, with_owner(self.fn, kwargs)))
        self._takes_objects |= bool(objects)
        return packed, objects

    def _prepared(self, arguments: Arguments) -> Specialisation:
        trace = self._find(arguments)
        if not trace.is_prepared:
            with progress.compiling(name_of(self.fn)):
                trace.specialisation.prepare(arguments)
            trace.is_prepared, trace.replaced = True, []
        return trace.specialisation

    def _find(self, arguments: Arguments) -> Trace:
        # Comparing with the last key is quicker than hashing, since its parts are mostly identical.
        key, found = self._last
        if found is None or not _same(key, arguments.key) or not found.suits(arguments):
            found = self._cached(arguments.key, arguments, ())
            self._last = arguments.key, found
        if aliases := found.specialisation.unreplaceable(arguments.parameters):
            return self._cached((arguments.key, aliases), arguments, aliases)
        return found

    def _cached(
        self, key: Hashable, arguments: Arguments, as_themselves: tuple[Parameter | None, ...]
    ) -> Trace:
        def specialise() -> Specialisation:
            return Specialisation(
                self.fn, self.options, arguments, self._donated, as_themselves, self._executables
            )

        return self._traces.find(key, arguments, specialise)

    def _call_in_trace(self, arguments: Arguments) -> Any:
        themselves = tuple(arguments.parameters)
        trace = self._cached((arguments.key, themselves), arguments, themselves)
        return trace.specialisation.call(arguments)

    def _check_can_be_inlined(self) -> None:
        asked = {
            "a memory budget": self.options.memory_budget,
            "`parallel=`": self.options.parallel,
            "`target=`": self.options.target,
            "`offload=True`": self.options.offload or None,
        }
        if option := next((name for name, value in asked.items() if value is not None), None):
            refuse(
                f"a function with {option} is called inside another transform, where it is not a "
                "step of its own.",
                "Put the option on the outermost ag.compile, and use ag.grad within it.",
            )


class PaddedFunction(CompiledFunction):
    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        super().__init__(fn, options)
        self._padder = Padder(fn, options.pad)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        padded, keywords, lengths = self._padder.pad(args, kwargs)
        return self._padder.cut(super().__call__(*padded, **keywords), lengths)

    def explain(self, *args: Any, **kwargs: Any) -> Report:
        padded, keywords, _ = self._padder.pad(args, kwargs)
        return super().explain(*padded, **keywords)


def _same(a: Hashable, b: Hashable) -> bool:
    try:
        return a == b
    except ValueError:  # A static argument is an array. `Traces.find` raises an error naming it.
        return False


class BoundFunction:
    """A compiled method, with its instance."""

    def __init__(self, function: CompiledFunction, instance: Any) -> None:
        self._function, self._instance = function, instance

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._instance, *args, **kwargs)

    def explain(self, *args: Any, **kwargs: Any) -> Report:
        return self._function.explain(self._instance, *args, **kwargs)
