"""A compiled function at one signature: its trace, its program, and how a call reaches that."""

import copy
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from anfgrad.backend_xla.build import Boundary
from anfgrad.backend_xla.kernels import KernelCache
from anfgrad.closed import close
from anfgrad.driver import Program, compile_graph, interpret_graph
from anfgrad.ir.errors import CompileError
from anfgrad.ir.importer import constrain
from anfgrad.ir.source import here
from anfgrad.ir.types import TOKEN, is_array
from anfgrad.nan_hunt import hunt_nans
from anfgrad.nnx_calls import Copies, Outcome
from anfgrad.options import Options
from anfgrad.passes.pipeline import Stage
from anfgrad.report import Report
from anfgrad.stateful import StatePlan
from anfgrad.tracer.capture import name_of
from anfgrad.tracer.context import settings
from anfgrad.tracer.leaves import Template, spread
from anfgrad.tracer.parameter import Parameter
from anfgrad.tracer.signature import Arguments, ArgumentSet


class Specialisation:
    def __init__(
        self,
        fn: Callable[..., Any],
        options: Options,
        arguments: Arguments,
        donated: ArgumentSet,
        as_themselves: Sequence[Parameter | None],
        kernels: KernelCache,
    ) -> None:
        self._options, self._kernels = options, kernels
        # A Parameter that is passed in is traced as a stand-in, so that any other can take its place.
        stand_ins = {p: p if p in as_themselves else _stand_in(p) for p in arguments.parameters}
        self._passed = {p: i for i, p in enumerate(stand_ins.values())}
        template = arguments.template(stand_ins)
        self._is_donated = arguments.within(donated) if donated else [False] * len(arguments.arrays)

        def of_arrays(*arrays: Any) -> Any:
            copies = Copies(template.fill(arrays))
            result = copies.call(fn)
            # An NNX object goes on using what the step has not replaced, such as frozen weights.
            kept = set(map(id, copies.arrays()))
            self._is_donated = [d and id(x) not in kept for d, x in zip(self._is_donated, arrays)]
            return result

        start = time.perf_counter()
        self._closed = closed = close(of_arrays, arguments.types, name_of(fn), only_tracers=False)
        self._capture = Stage("capture", time.perf_counter() - start, closed.captured)
        self.closed_over = frozenset(closed.touched).difference(self._passed)
        self.holds_tracers = any(isinstance(a.value, jax.core.Tracer) for a in closed.graph.arrays)
        self._returns_parameters = any(isinstance(x, Parameter) for x in closed.result.leaves)
        self._passed_at = [
            (i, self._passed[p]) for i, p in enumerate(closed.touched) if p in self._passed
        ]

        self._asked_in = arguments.spread(options.in_shardings)
        self._found_in = list(map(_placement, arguments.arrays))
        self._to_place = [
            (i, asked)
            for i, (x, asked) in enumerate(zip(arguments.arrays, self._asked_in, strict=True))
            if asked is not None or not hasattr(x, "sharding")
        ]
        self._lock = threading.Lock()
        self._program: Program | None = None
        self._execute: Callable[[Sequence[Any]], Sequence[Any]] | None = None
        self._state = StatePlan.of(closed, None)
        self._overwritten: list[int] = []
        self._captured: list[Any] = []
        self._identify: Callable[[Any], Any] = _buffer

    def call(self, arguments: Arguments) -> Any:
        """Within another trace, the function is one plain call."""
        arrays = _constrained(arguments.arrays, self._asked_in)
        if self._options.out_shardings is None:
            return self._closed.call(arrays, None)
        leaves, structure = jax.tree.flatten(self._closed.call(arrays, None))
        return structure.unflatten(_constrained(leaves, self._asked_out(structure)))

    def run(self, arguments: Arguments) -> Any:
        if self._execute is None:
            self.prepare(arguments)
        arrays = arguments.arrays
        if self._to_place:
            arrays = list(arrays)
            for i, sharding in self._to_place:
                arrays[i] = _placed(arrays[i], sharding, self._is_donated[i])
        closed, result = self._closed, self._closed.result
        if not closed.touched:
            outputs = self._launch(arrays)
        else:
            touched = list(closed.touched)
            for i, passed in self._passed_at:
                touched[i] = arguments.parameters[passed]
            outputs = self._state.run(self._launch, touched, arrays)
        if self._returns_parameters:
            holes = [i in result.holes for i in range(len(result.leaves))]
            result = Template(self._actual(result.leaves, arguments), result.structure, holes)
        return result.fill(outputs)

    def report(self) -> Report:
        program = self._compiled()
        return Report(self._closed, program, [self._capture, *program.stages])

    def _actual(self, items: list[Any], arguments: Arguments) -> list[Any]:
        return [
            arguments.parameters[self._passed[x]]
            if isinstance(x, Parameter) and x in self._passed
            else x
            for x in items
        ]

    def _launch(self, arrays: Sequence[Any]) -> Sequence[Any]:
        assert self._execute is not None
        if self._overwritten:
            # Two array objects share a buffer only straight from set-up code, so after the first
            # call the objects alone are compared.
            identify, self._identify = self._identify, id
            buffers = [*map(identify, arrays), *map(identify, self._captured)]
            if len(set(buffers)) < len(buffers):
                arrays, counts = list(arrays), Counter(buffers)
                for i in self._overwritten:
                    if counts[buffers[i]] > 1:
                        arrays[i] = jnp.copy(arrays[i])
        return self._execute(arrays)

    def prepare(self, arguments: Arguments) -> None:
        """Compile, if that is still to do."""
        if self._execute is not None:
            return
        if self.holds_tracers or any(isinstance(x, jax.core.Tracer) for x in arguments.arrays):
            raise CompileError(
                "this call uses a tracer that has leaked from a function that was traced earlier.",
                "Return values from compiled functions, or keep them in an ag.Parameter; "
                "jax.checking_leaks() shows where it escaped.",
                here(),
            )
        if self._options.find_nans:
            self._execute = hunt_nans(self._closed.graph, self._boundary())
            return
        if self._options.interpret:
            self._execute = interpret_graph(self._closed.graph, self._boundary())
            return
        schedule = self._compiled().schedule
        self._state, self._captured = StatePlan.of(self._closed, schedule), schedule.captured
        self._overwritten = [i for i in schedule.donated if i >= len(self._closed.touched)]
        self._execute = schedule

    def _compiled(self) -> Program:
        with self._lock:
            if self._program is None:
                budget = self._options.memory_budget
                self._program = compile_graph(
                    self._closed.graph, self._boundary(), self._kernels, budget
                )
            return self._program

    def _boundary(self) -> Boundary:
        closed, written = self._closed, set(self._closed.written)
        asked_out = self._asked_out(closed.result.structure)
        held = [parameter.placement for parameter in closed.touched]
        return Boundary(
            donated=[*(parameter in written for parameter in closed.touched), *self._is_donated],
            in_shardings=[
                *held,
                *(a or b for a, b in zip(self._asked_in, self._found_in, strict=True)),
            ],
            result_types=[
                *(parameter.type for parameter in closed.written),
                *(t for t in closed.graph.output_types[len(written) :] if t is not TOKEN),
            ],
            out_shardings=[*[None] * len(written), *(asked_out[i] for i in closed.result.holes)],
            options=dict(self._options.compiler_options or {}),
            settings=settings(),
        )

    def _asked_out(self, structure: Any) -> list[Any]:
        asked, root = self._options.out_shardings, structure.node_data()
        if root is not None and root[0] is Outcome:
            asked = Outcome(asked, None)  # type: ignore[arg-type]
        return spread(asked, structure, "out_shardings")


def _stand_in(parameter: Parameter) -> Parameter:
    stand_in = copy.copy(parameter)
    del stand_in.storage
    return stand_in


def _placement(array: Any) -> Any:
    """Where an array is bound to be. One that JAX may move freely has no placement."""
    if isinstance(array, jax.ShapeDtypeStruct):
        return array.sharding
    is_committed = not isinstance(array, jax.core.Tracer) and getattr(array, "committed", False)
    return array.sharding if is_committed else None


def _placed(array: Any, sharding: Any, is_donated: bool) -> Any:
    if isinstance(array, jax.Array):
        return jax.device_put(array, sharding)
    # The CPU back end may borrow a NumPy array's memory, which a donation would then overwrite.
    return jax.device_put(jnp.array(array) if is_donated else array, sharding)


def _constrained(arrays: Sequence[Any], shardings: Sequence[Any]) -> list[Any]:
    return [
        x if sharding is None else constrain(x, sharding)
        for x, sharding in zip(arrays, shardings, strict=True)
    ]


def _buffer(array: Any) -> Any:
    if (
        not is_array(jax.typeof(array))
        or not array.size
        or jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    ):
        return id(array)
    return array.addressable_data(0).unsafe_buffer_pointer()
