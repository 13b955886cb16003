"""A trace, compiled for one placement of its inputs, and how a call's arrays reach the program."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Sharding, make_single_device_sharding

from anfgrad.backend_xla.absent import is_absent
from anfgrad.backend_xla.boundary import Boundary
from anfgrad.backend_xla.executables import ExecutableCache
from anfgrad.backend_xla.schedule import Schedule
from anfgrad.backend_xla.targets import target_of
from anfgrad.compiler.budget import Budget
from anfgrad.compiler.closed import Closed
from anfgrad.compiler.options import Options
from anfgrad.compiler.pipeline import Config, optimise, prepare
from anfgrad.compiler.program import Program
from anfgrad.compiler.search import compile_graph
from anfgrad.ir.carrier import with_tokens, without_tokens
from anfgrad.ir.errors import refuse
from anfgrad.ir.evaluator import Interpreter, with_weak_type
from anfgrad.ir.graph import Graph
from anfgrad.ir.memory_spaces import (
    DEVICE,
    HOST,
    copied,
    in_space,
    is_host_array,
    is_on_host,
    on_device,
)
from anfgrad.ir.types import is_array, is_ref
from anfgrad.report.advice import with_budget_advice
from anfgrad.report.nan_hunt import hunt_nans
from anfgrad.runtime.debugging import is_debugging, run_checked
from anfgrad.runtime.hosting import check_host_memory
from anfgrad.runtime.placing import placed
from anfgrad.runtime.state import StatePlan
from anfgrad.tracer.parameter import Parameter
from anfgrad.tracer.signature import Arguments

Run = Callable[[Sequence[Any]], Sequence[Any]]


class Execution:
    def __init__(
        self, closed: Closed, boundary: Boundary, options: Options, executables: ExecutableCache
    ) -> None:
        self.closed, self.boundary, self.options, self.executables = (
            closed,
            boundary,
            options,
            executables,
        )
        self._lock = threading.Lock()
        self._program: Program | None = None
        self._execute: Run | None = None
        self._state = StatePlan.of(closed, None)
        self._held = boundary.in_shardings[: len(closed.touched)]
        # The inputs whose buffers outlive the call: those that are donated, or returned.
        returned = set(closed.graph.outputs)
        self._kept = [d or x in returned for d, x in zip(boundary.donated, closed.graph.params)]
        self._to_place: list[tuple[int, Sharding | None, bool]] = []
        self._to_host: list[tuple[int, Sharding]] = []
        self._overwritten: list[int] = []
        self._captured: list[Any] = []
        self._identify: Callable[[Any], int] = _buffer

    def suits(self, arguments: Arguments, touched: Sequence[Parameter]) -> bool:
        return self._suits_devices(arguments, touched) and self._suits_memories(arguments, touched)

    def _suits_devices(self, arguments: Arguments, touched: Sequence[Parameter]) -> bool:
        """The signature settles where the arguments are, but some steps move Parameters."""
        places = [p.placement and in_space(p.placement, DEVICE) for p in touched]
        if self.options.offload or self.boundary.host.has_any:  # It has committed the others.
            return all(now in (None, held) for now, held in zip(places, self._held, strict=True))
        return places == self._held

    def _suits_memories(self, arguments: Arguments, touched: Sequence[Parameter]) -> bool:
        """What is on the host stays there, and a call moves there what the plan offloads."""
        host, is_asked = self.boundary.host, self.options.in_shardings is not None
        now = {i for i, parameter in enumerate(touched) if is_on_host(parameter.placement)}
        now |= {i for i, x in enumerate(arguments.arrays, len(touched)) if is_host_array(x)}
        if now == host.inputs:
            return True
        planned = self._program.schedule.in_shardings if self._program else ()
        allowed = host.inputs.union(i for i, sharding in enumerate(planned) if is_on_host(sharding))
        needed = {i for i in host.inputs if i < len(touched) or not is_asked}
        return needed <= now <= allowed or (is_asked and not host.may_offload and now >= needed)

    def compile(self, budget: Budget) -> Program:
        with with_budget_advice(self.closed.graph):
            return self._search(budget)

    def _search(self, budget: Budget) -> Program:
        return compile_graph(
            self.closed.graph, self.boundary, self.executables, budget, fuse=self.options.fuse
        )

    @property
    def program(self) -> Program:
        with self._lock:
            if self._program is None:
                self._program = self.compile(self.options.memory_budget)
            return self._program

    def on_its_mesh(self) -> contextlib.AbstractContextManager[Any]:
        mesh = self.boundary.mesh
        return contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh)

    def edge_shardings(self) -> tuple[list[Sharding], list[Sharding]]:
        """Of the arguments and of the results, with none left open."""
        schedule, default = (
            self.program.schedule,
            make_single_device_sharding(self.boundary.device()),
        )
        places = zip(schedule.params, schedule.in_shardings, strict=True)
        inputs = [asked or schedule.shardings[x] or default for x, asked in places]
        results = [
            (schedule.shardings[y] or default, y in schedule.left_on_host)
            for y in schedule.graph.outputs
        ]
        outputs = [in_space(s, HOST) if is_sent else s for s, is_sent in results]
        return inputs[len(self._held) :], outputs[len(self.closed.written) :]

    def in_shardings(self, arguments: Arguments) -> Sequence[Sharding | None]:
        return self.program.schedule.in_shardings[len(self._held) :]

    def prepare(self, arguments: Arguments) -> None:
        """Compile, if that is still to do."""
        if self._execute is not None:
            return
        if is_absent(device := self.boundary.device()):
            refuse(
                f"the step is compiled for {target_of(device).name}, and no such device is here "
                "to run it.",
                "Use `step.explain(...)` to see its plan. To run it here, leave out `target` and "
                "the devices of ag.target_devices.",
            )
        count, moved_to = len(self._held), self.boundary.moved_to
        if moved_to and (
            any(held not in (None, moved_to) for held in self._held)
            or any(map(is_ref, arguments.types))
        ):
            refuse(
                f"the step is compiled for {target_of(device).name}, but it uses a Parameter or a "
                "ref that is on another device.",
                "Put that state there with jax.device_put: only other arguments are moved.",
            )
        shardings = [moved_to or sharding for sharding in self.boundary.in_shardings[count:]]
        if not self.options.is_interpreted:
            schedule, mesh = self.program.schedule, self.boundary.mesh
            check_host_memory(schedule, len(mesh.local_devices) if mesh else 1)
            planned = schedule.in_shardings
            shardings = [s if is_on_host(s) else old for s, old in zip(planned[count:], shardings)]
            self._to_host = [(i, s) for i, s in enumerate(planned[:count]) if s and is_on_host(s)]
        wanted = zip(shardings, self._kept[count:], strict=True)
        is_asked = moved_to is not None or self.options.in_shardings is not None
        self._to_place = [
            (i, *how)
            for i, (x, how) in enumerate(zip(arguments.arrays, wanted, strict=True))
            if not hasattr(x, "sharding") or (how[0] and is_asked)
        ]
        if self.options.is_interpreted:
            interpret = hunt_nans if self.options.find_nans else _interpret
            self._execute = _with_own_results(
                interpret(self.closed.graph, self.boundary), self.boundary
            )
            return
        schedule = self.program.schedule
        self._captured = schedule.load()
        self._state = StatePlan.of(self.closed, schedule)
        self._overwritten = [i for i in schedule.donated if i >= count]
        self._execute = schedule

    def run(self, arguments: Arguments, touched: Sequence[Parameter]) -> Sequence[Any]:
        if self._execute is None:
            self.prepare(arguments)
        for i, on_host in self._to_host:
            if touched[i].placement != on_host:
                touched[i].move(on_host)
        arrays = arguments.arrays
        if self._to_place:
            arrays = list(arrays)
            for i, sharding, is_kept in self._to_place:
                arrays[i] = placed(arrays[i], sharding, is_kept)
        return self.launch(arrays, touched)

    def launch(self, arrays: Sequence[Any], touched: Sequence[Parameter]) -> Sequence[Any]:
        return self._state.run(self._launch, touched, arrays) if touched else self._launch(arrays)

    def _launch(self, arrays: Sequence[Any]) -> Sequence[Any]:
        assert self._execute is not None
        if is_debugging() and isinstance(self._execute, Schedule):
            return run_checked(self._execute, arrays, self._hunt)
        if self._overwritten:
            # Two array objects share a buffer only straight from set-up code, so after the first
            # call the objects alone are compared.
            identify, self._identify = self._identify, id
            buffers = [*map(identify, arrays), *map(identify, self._captured)]
            if len(set(buffers)) < len(buffers):
                arrays, counts = list(arrays), Counter(buffers)
                for i in self._overwritten:
                    if counts[buffers[i]] > 1:
                        arrays[i] = copied(arrays[i])
        return self._execute(arrays)

    def _hunt(self, arrays: Sequence[Any]) -> None:
        hunt_nans(self.closed.graph, self.boundary)(list(map(on_device, arrays)))


def _with_own_results(run: Run, boundary: Boundary) -> Run:
    """Run one at a time, many primitives give back their operand's own buffer."""
    return lambda arrays: [
        x if is_passed else copied(x)
        for x, is_passed in zip(
            run(list(map(on_device, arrays))), boundary.passed_through, strict=True
        )
    ]


def _interpret(graph: Graph, boundary: Boundary) -> Run:
    config = Config.of(target_of(boundary.device()))
    optimised = optimise(prepare(graph, config), config).graph

    def run(arrays: Sequence[Any]) -> list[Any]:
        results = Interpreter().run(optimised, with_tokens(arrays, optimised.param_types))
        arrays = [jnp.asarray(result) for result in without_tokens(results)]
        return list(map(with_weak_type, arrays, boundary.result_types))

    return run


def _buffer(array: Any) -> int:
    if (
        not is_array(jax.typeof(array))
        or not array.size
        or jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    ):
        return id(array)
    return array.addressable_data(0).unsafe_buffer_pointer()
