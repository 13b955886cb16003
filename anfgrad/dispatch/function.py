"""The function that `compile` returns, and the paths that a call takes through it."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, cast

import jax

from anfgrad.compiler.options import Options
from anfgrad.compiler.own_step import for_shapes_only
from anfgrad.dispatch.ahead_of_time import Compiled, Lowered, OneTrace, shapes_of
from anfgrad.dispatch.sharing import shared_traces
from anfgrad.dispatch.specialisation import Specialisation
from anfgrad.dispatch.traces import Trace, Traces
from anfgrad.ir import progress
from anfgrad.ir.errors import refuse
from anfgrad.ir.jax_compat import is_tracing
from anfgrad.ir.memory_spaces import is_host_array, on_device
from anfgrad.report import Report
from anfgrad.runtime.hosting import AnywhereArguments
from anfgrad.runtime.mesh_arguments import MeshArguments
from anfgrad.runtime.state import uninterrupted
from anfgrad.tracer.functions import name_of
from anfgrad.tracer.locks import STATE_LOCK, Claim
from anfgrad.tracer.nnx.cache import SnapshotCache
from anfgrad.tracer.nnx.calls import Outcome, finish, holds_objects, with_owner
from anfgrad.tracer.nnx.heap import is_object
from anfgrad.tracer.parameter import Parameter
from anfgrad.tracer.signature import Arguments, ArgumentSet


class CompiledFunction:
    def __init__(
        self, fn: Callable[..., Any], options: Options, traces: Traces | None = None
    ) -> None:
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
        self._traces = traces or shared_traces(fn, options)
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

    def lower(self, *args: Any, **kwargs: Any) -> Lowered:
        """Trace it for these arguments or `ShapeDtypeStruct`s, as `jax.jit(...).lower` does."""
        arguments, _ = self._arguments(args, kwargs)
        trace = self._find(arguments)
        specialisation = trace.specialisation
        execution = specialisation.execution(arguments)
        out_info = specialisation.like_result(
            shapes_of(specialisation.real_result_types(arguments))
        )

        def compile(compiler_options: Mapping[str, Any] | None) -> Compiled:
            if compiler_options:
                merged = {**(self.options.compiler_options or {}), **compiler_options}
                options = dataclasses.replace(self.options, compiler_options=merged)
                other = type(self)(self.fn, options)
                return CompiledFunction.lower(other, *args, **kwargs).compile()
            with self._traces.counting(trace, arguments), progress.compiling(name_of(self.fn)):
                inputs, outputs = execution.edge_shardings()
            frozen, general = (
                copy.copy(self),
                self._cached(arguments.key, arguments, ()).specialisation,
            )
            frozen._traces = cast(Traces, OneTrace(self.fn, trace, arguments, general))
            call = functools.partial(with_static, frozen, *self._static.chosen(args, kwargs))
            results = specialisation.like_result(outputs)
            return Compiled(call, execution, out_info, arguments.without_static(inputs), results)

        return Lowered(execution, out_info, compile)

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        """The shapes of its results. Nothing is compiled or run."""
        return self.lower(*args, **kwargs).out_info

    def clear_cache(self) -> None:
        """Forget every trace, here and in the wrappers that share them."""
        self._traces.clear()
        self._last = None, None

    def __copy__(self) -> CompiledFunction:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _last=(None, None), _snapshots=SnapshotCache())
        return twin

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
            if option := self.options.needing_its_own_step:
                return for_shapes_only(option, functools.partial(self._unplanned, args, kwargs))
            arguments, objects = self._arguments(args, kwargs)
            return finish(self._call_in_trace(arguments), objects)
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            if any(map(is_host_array, jax.tree.leaves((args, kwargs)))):
                args, kwargs = jax.tree.map(on_device, (args, kwargs), is_leaf=is_object)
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
            with self._traces.counting(trace, arguments), progress.compiling(name_of(self.fn)):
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
        return self._traces.find(key, arguments, lambda: self._specialise(arguments, as_themselves))

    def _specialise(
        self, arguments: Arguments, as_themselves: tuple[Parameter | None, ...]
    ) -> Specialisation:
        traces = self._traces
        return Specialisation(
            traces.fn, self.options, arguments, self._donated, as_themselves, traces.executables
        )

    def _call_in_trace(self, arguments: Arguments) -> Any:
        themselves = tuple(arguments.parameters)
        trace = self._cached((arguments.key, themselves), arguments, themselves)
        return trace.specialisation.call(arguments)

    def _unplanned(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        parallel, plain = (
            self.options.parallel,
            CompiledFunction(self.fn, self.options.for_shapes()),
        )
        if parallel is None:
            return plain(*args, **kwargs)
        with jax.sharding.use_abstract_mesh(parallel.auto_mesh.abstract_mesh):
            return plain(*args, **kwargs)


def with_static(
    function: CompiledFunction,
    by_position: dict[int, Any],
    by_name: dict[str, Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    given = list(args)
    for position, value in by_position.items():
        given.insert(position, value)
    return function(*given, **{**by_name, **kwargs})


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

    def lower(self, *args: Any, **kwargs: Any) -> Lowered:
        """What it compiles to takes the instance too, as under `jax.jit`."""
        return self._function.lower(self._instance, *args, **kwargs)

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        return self._function.eval_shape(self._instance, *args, **kwargs)

    def clear_cache(self) -> None:
        self._function.clear_cache()
