"""Runs a step that reads and writes Parameters, so that they all end up from one step."""

import functools
import operator
import signal
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from jax import Array

from anfgrad.backend_xla.schedule import Schedule
from anfgrad.compiler.closed import Closed
from anfgrad.ir.memory_spaces import copied
from anfgrad.tracer.locks import Claim, run_exclusively
from anfgrad.tracer.parameter import Parameter
from anfgrad.tracer.python_compat import set_signal_handler

T = TypeVar("T")
_storage, _array, _is_shared = map(operator.attrgetter, ("storage", "array", "is_shared"))


class StatePlan(NamedTuple):
    """What a program does to the buffers of the Parameters that it touches, by their positions."""

    written: list[int]
    overwritten: list[int]  # In place.
    shared: list[int]  # These may have a second holder afterwards.
    is_interpreted: bool = False

    @classmethod
    def of(cls, closed: Closed, schedule: Schedule | None) -> "StatePlan":
        position = {parameter: i for i, parameter in enumerate(closed.touched)}
        written = [position[parameter] for parameter in closed.written]
        if schedule is None:  # The interpreter may pass any array through.
            return cls(written, [], list(position.values()), is_interpreted=True)
        returned = Counter(schedule.graph.outputs)
        computed = {output for step in schedule.steps for output in step.part.outputs}
        final = dict(zip(written, schedule.graph.outputs, strict=False))
        shared = [
            i
            for i, param in enumerate(schedule.params[: len(position)])
            if (
                returned[final[i]] > 1 or final[i] not in computed
                if i in final
                else param in returned
            )
        ]
        return cls(written, [i for i in schedule.donated if i in final], shared)

    def run(
        self,
        launch: Callable[[Sequence[Array]], Sequence[Array]],
        touched: Sequence[Parameter],
        arrays: Sequence[Array],
    ) -> Sequence[Array]:
        """`launch` maps `(*touched, *arrays)` to `(*written, *results)`; this gives the results."""
        call = uninterrupted if self.written else operator.call
        if not self.is_interpreted:
            results = run_exclusively(touched, call, self._run, launch, touched, arrays, None)
            if results is not None:
                return cast(Sequence[Array], results)
        # The interpreter and a copy may compile, so they must not hold the lock on all state.
        with Claim(lambda: touched):
            shared = (i for i in self.overwritten if touched[i].storage.is_shared)
            copies = {i: copied(touched[i].value) for i in shared}
            run = functools.partial(call, self._run, launch, touched, arrays, copies)
            results = run() if self.is_interpreted else run_exclusively(touched, run)
        return cast(Sequence[Array], results)

    def _run(
        self,
        launch: Callable[[Sequence[Array]], Sequence[Array]],
        touched: Sequence[Parameter],
        arrays: Sequence[Array],
        copies: dict[int, Array] | None,
    ) -> Sequence[Array] | None:
        """With no `copies`, gives None without running if a shared buffer needs one."""
        storages = list(map(_storage, touched))
        inputs = list(map(_array, storages))
        any_shared = any(map(_is_shared, storages))
        if any_shared:
            for i in (i for i in self.overwritten if storages[i].is_shared):
                if copies is None:
                    return None
                # Its own array stays in place meanwhile, so a failure loses nothing of it.
                inputs[i] = copies[i] if i in copies else copied(touched[i].value)
        try:
            outputs = launch([*inputs, *arrays])
        except Exception as error:
            if lost := [p for p in touched if p.storage.array.is_deleted()]:
                error.add_note(
                    f"{len(lost)} of the step's Parameters have lost their values, {lost[0]!r} "
                    "among them: a step failed while writing them in place, or their `.value` was "
                    "donated. Assign all of them again from a checkpoint."
                )
            raise
        for i, array in zip(self.written, outputs, strict=False):
            storages[i].array = array
        if any_shared:
            for i in self.written:
                storages[i].is_shared = False
        for i in self.shared:
            storages[i].is_shared = True
        return outputs[len(self.written) :]


def uninterrupted(fn: Callable[..., T], *args: Any) -> T:
    """Ctrl-C waits until `fn` has returned."""
    received: list[Any] = []
    try:
        previous = set_signal_handler(signal.SIGINT, lambda *arguments: received.append(arguments))
    except ValueError:  # Only the main thread handles signals, and this is another.
        previous = None
    try:
        return fn(*args)
    finally:
        if previous is not None:
            set_signal_handler(signal.SIGINT, previous)
        if received:
            signal.raise_signal(signal.SIGINT)
