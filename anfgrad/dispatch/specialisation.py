"""A compiled function at one signature: its trace, its program, and how a call reaches that."""

import contextlib
import copy
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Sharding

from anfgrad.backend_xla.boundary import Boundary
from anfgrad.backend_xla.executables import ExecutableCache
from anfgrad.backend_xla.shardings import committed_sharding
from anfgrad.compiler.closed import close
from anfgrad.compiler.differentiable import by_every_input, differentiable
from anfgrad.compiler.options import Options
from anfgrad.compiler.stages import Stage
from anfgrad.ir.errors import leaked_tracer, refuse
from anfgrad.ir.graph import Graph
from anfgrad.ir.importer import constrain
from anfgrad.ir.jax_compat import is_tracing
from anfgrad.ir.lengths import UnmaskableError
from anfgrad.ir.memory_spaces import on_device
from anfgrad.ir.settings import settings
from anfgrad.ir.types import TOKEN, Type, show
from anfgrad.passes.parallel.sharding_plan import read_spec
from anfgrad.report import Report
from anfgrad.runtime.buckets import Masking
from anfgrad.runtime.execution import Execution
from anfgrad.runtime.hosting import can_move, with_hosting
from anfgrad.runtime.mesh_arguments import MeshArguments
from anfgrad.runtime.mesh_execution import MeshExecution
from anfgrad.runtime.placing import check_named_meshes, on_target
from anfgrad.runtime.resizing import divides
from anfgrad.tracer.functions import name_of
from anfgrad.tracer.guards import reads
from anfgrad.tracer.leaves import Template
from anfgrad.tracer.nnx.calls import Copies, Outcome, held_by_objects
from anfgrad.tracer.parameter import Parameter, Storage
from anfgrad.tracer.signature import Arguments, ArgumentSet
from anfgrad.tracer.traced_numbers import naming_traced_numbers

_MOST_PLACEMENTS = 4


class Specialisation:
    def __init__(
        self,
        fn: Callable[..., Any],
        options: Options,
        arguments: Arguments,
        donated: ArgumentSet,
        as_themselves: Sequence[Parameter | None],
        executables: ExecutableCache,
    ) -> None:
        self._options, self._executables = options, executables
        # A Parameter that is passed in is traced as a stand-in, so that another can take its place.
        stand_ins = {p: p if p in as_themselves else _stand_in(p) for p in arguments.parameters}
        self._passed = {p: i for i, p in enumerate(stand_ins.values())}
        template = arguments.template(stand_ins)
        self._is_donated = arguments.within(donated) if donated else [False] * len(arguments.arrays)

        def of_arrays(*arrays: Any) -> Any:
            copies = Copies(template.fill(arrays))
            with naming_traced_numbers(fn, arguments, arrays):
                result = copies.call(fn)
            # An NNX object goes on using what the step has not replaced, such as frozen weights.
            kept = set(map(id, copies.arrays()))
            self._is_donated = [d and id(x) not in kept for d, x in zip(self._is_donated, arrays)]
            return result

        start = time.perf_counter()
        parallel = options.parallel
        traced = functools.partial(
            close, of_arrays, arguments.types, name_of(fn), only_tracers=False
        )
        with jax.set_mesh(parallel.auto_mesh) if parallel else contextlib.nullcontext():
            closed = differentiable(traced, by_every_input).closed if is_tracing() else traced()
        self._closed = closed
        self._stages = [Stage("capture", time.perf_counter() - start, closed.captured)]
        self._masking: Masking | None = None
        known = reads.active.reads.record.parameters if reads.active.reads else set()
        self._closed_over = known.union(closed.touched).difference(self._passed)
        self._inspects_passed = not known.isdisjoint(self._passed)
        self.holds_tracers = any(isinstance(a.value, jax.core.Tracer) for a in closed.graph.arrays)
        self._returns_parameters = any(isinstance(x, Parameter) for x in closed.result.leaves)
        self._passed_at = [
            (i, self._passed[p]) for i, p in enumerate(closed.touched) if p in self._passed
        ]

        self._fn, self._asked_in = fn, arguments.broadcast_prefix(options.in_shardings)
        self._is_on_mesh = parallel is not None
        self._lock = threading.Lock()
        self._executions: list[Execution] = []
        # Where the signature settles every placement, for as long as no Parameter moves.
        self._settled: tuple[int, Execution | None] = (0, None)

    def masked(self, arguments: Arguments, masking: Masking) -> "Specialisation":
        """Of one that was traced with symbolic lengths: the same, for one bucket."""
        twin = copy.copy(self)
        twin._closed, stage = masking.apply(self._closed)
        twin._stages, twin._masking = [*self._stages, stage], masking
        twin._is_donated = masking.among_lengths(self._is_donated, False)
        twin._asked_in = masking.among_lengths(self._asked_in, None)
        for asked, type in zip(map(self._as_sharding, twin._asked_in), arguments.types):
            if asked and not divides(asked, type.shape):
                raise UnmaskableError(f"`in_shardings` does not divide the padded {show(type)}.")
        twin._lock, twin._executions = threading.Lock(), []
        return twin

    def unreplaceable(self, passed: Sequence[Parameter]) -> tuple[Parameter | None, ...]:
        """Those that the function could tell from their stand-ins, or nothing if there are none."""
        if self._inspects_passed:
            return tuple(passed)
        if self._closed_over.isdisjoint(passed):
            return ()
        return tuple(p if p in self._closed_over else None for p in passed)

    def call(self, arguments: Arguments) -> Any:
        """Within another trace, the function is one plain call."""
        arrays = _constrained(list(map(on_device, arguments.arrays)), self._asked_in)
        if self._options.out_shardings is None and self._options.in_shardings is None:
            return self._closed.call(arrays, None)
        structure: Any
        leaves, structure = jax.tree.flatten(self._closed.call(arrays, None))
        return structure.unflatten(_constrained(leaves, self._asked_out(arguments)))

    def run(self, arguments: Arguments) -> Any:
        (moves, execution), touched = self._settled, self._closed.touched
        lengths = self._masking and self._masking.lengths(arguments)
        if execution is None or moves != Storage.moves:
            moves, touched = Storage.moves, self._touched(arguments)
            execution = self._execution(arguments, touched)
            if not (self._is_on_mesh or self._passed_at or self._options.offload):
                self._settled = moves, execution
        outputs = execution.run(arguments, touched)
        if self._masking and lengths:
            outputs = self._masking.cut(outputs, lengths)
        result = self._closed.result
        if self._returns_parameters:
            holes = [i in result.holes for i in range(len(result.leaves))]
            result = Template(self._actual(result.leaves, arguments), result.structure, holes)
        return result.fill(outputs)

    def prepare(self, arguments: Arguments) -> None:
        """Compile, if that is still to do."""
        if self.holds_tracers or any(isinstance(x, jax.core.Tracer) for x in arguments.arrays):
            raise leaked_tracer()
        self.execution(arguments).prepare(arguments)

    def report(self, arguments: Arguments) -> Report:
        touched, execution = self._touched(arguments), self.execution(arguments)
        program = execution.program
        return Report(
            self._closed,
            program,
            [*self._stages, *program.stages],
            [*(parameter.name or "Parameter" for parameter in touched), *self._names(arguments)],
            arguments.like_positional(execution.in_shardings(arguments)),
            lambda: execution.compile(None),
            self._masking.summary(arguments) if self._masking else None,
        )

    def execution(self, arguments: Arguments) -> Execution:
        if self._masking:
            self._masking.lengths(arguments)
        return self._execution(arguments, self._touched(arguments))

    def like_result(self, leaves: Sequence[Any]) -> Any:
        """The function's result, with these for its arrays. Changes to NNX objects are left out."""
        result = self._closed.result.fill(leaves)
        return result.result if type(result) is Outcome else result

    @property
    def result_types(self) -> list[Type]:
        types = self._closed.graph.output_types[len(self._closed.written) :]
        return [type for type in types if type is not TOKEN]

    def real_result_types(self, arguments: Arguments) -> list[Type]:
        return self._masking.result_types(arguments) if self._masking else self.result_types

    def _names(self, arguments: Arguments) -> list[str]:
        return arguments.of_arrays(arguments.names(self._fn))

    def _touched(self, arguments: Arguments) -> list[Parameter]:
        touched = self._closed.touched
        if self._passed_at:
            touched = list(touched)
            for i, passed in self._passed_at:
                touched[i] = arguments.parameters[passed]
        return touched

    def _actual(self, items: list[Any], arguments: Arguments) -> list[Any]:
        return [
            arguments.parameters[self._passed[x]]
            if isinstance(x, Parameter) and x in self._passed
            else x
            for x in items
        ]

    def _execution(self, arguments: Arguments, touched: Sequence[Parameter]) -> Execution:
        with self._lock:
            for execution in self._executions:
                if execution.suits(arguments, touched):
                    return execution
            graph, boundary = self._hosted(arguments, touched)
            closed = dataclasses.replace(self._closed, graph=graph)
            parts = closed, boundary, self._options, self._executables
            if self._is_on_mesh:
                assert isinstance(arguments, MeshArguments)
                execution = MeshExecution(*parts, arguments, self._names(arguments))
            else:
                execution = Execution(*parts)
            self._executions = [execution, *self._executions][:_MOST_PLACEMENTS]
            return execution

    def _hosted(self, arguments: Arguments, touched: Sequence[Parameter]) -> tuple[Graph, Boundary]:
        graph, offloads = self._closed.graph, self._options.offload
        free = can_move(arguments, touched) if offloads else None
        graph, boundary = with_hosting(graph, self._boundary(arguments, touched), free)
        target, parallel = self._options.target, self._options.parallel
        boundary = boundary if target is None else on_target(boundary, target, parallel)
        if parallel is None:
            check_named_meshes(graph, boundary)
        return graph, boundary

    def _boundary(self, arguments: Arguments, touched: Sequence[Parameter]) -> Boundary:
        closed, written = self._closed, set(self._closed.written)
        asked_out = self._asked_out(arguments)
        found = zip(self._asked_in, map(committed_sharding, arguments.arrays), strict=True)
        return Boundary(
            donated=[*(parameter in written for parameter in closed.touched), *self._is_donated],
            in_shardings=[
                *(parameter.placement for parameter in touched),
                *(self._as_sharding(asked) or now for asked, now in found),
            ],
            result_types=[
                *(parameter.type for parameter in closed.written),
                *self.result_types,
            ],
            out_shardings=[
                *[None] * len(written),
                *(self._as_sharding(asked_out[i]) for i in closed.result.holes),
            ],
            passed_through=self._passed_through(),
            options=dict(self._options.compiler_options or {}),
            settings=settings(),
        )

    def _passed_through(self) -> list[bool]:
        """Only an array that the function returns untouched may come back as itself.

        State that is written owns its buffer, unless that is the one it had.
        """
        closed, result = self._closed, self._closed.result
        params, outputs = set(closed.graph.params), closed.graph.outputs
        own = dict(zip(closed.touched, closed.graph.params))
        in_objects = held_by_objects(result.structure)
        returned = zip(result.holes, outputs[len(closed.written) :])
        return [
            *(y is own[parameter] for parameter, y in zip(closed.written, outputs)),
            *(y in params and leaf not in in_objects for leaf, y in returned),
        ]

    def _as_sharding(self, given: Sharding | jax.P | None) -> Sharding | None:
        if not isinstance(given, jax.P):
            return given
        parallel = self._options.parallel
        mesh = parallel.auto_mesh if parallel else jax.sharding.get_mesh()
        if mesh.empty:
            step = "Call under jax.set_mesh, or give a NamedSharding."
            refuse(f"the sharding {given} has no mesh.", step)
        named = (name for axes in read_spec(given, 0) for name in axes)
        if unknown := next((name for name in named if name not in mesh.axis_names), None):
            axes = ", ".join(map(repr, mesh.axis_names))
            refuse(f"the mesh has no axis {unknown!r}, as {given} needs.", f"Its axes are {axes}.")
        return jax.NamedSharding(mesh, given)

    def _asked_out(self, arguments: Arguments) -> list[Any]:
        options, closed = self._options, self._closed
        if options.out_shardings is None and options.in_shardings is None:
            return [None] * len(closed.result.leaves)
        types = closed.graph.output_types[len(closed.written) :]
        shardings = arguments.shardings(options.in_shardings)
        return shardings.of_results(options.out_shardings, closed.result, types)


def _stand_in(parameter: Parameter) -> Parameter:
    stand_in = object.__new__(type(parameter))
    vars(stand_in).update(vars(parameter))
    del stand_in.storage
    return stand_in


def _constrained(arrays: Sequence[Any], shardings: Sequence[Any]) -> list[Any]:
    return [
        x if sharding is None else constrain(x, sharding)
        for x, sharding in zip(arrays, shardings, strict=True)
    ]
