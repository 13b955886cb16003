"""Runs a step that reads and writes Parameters, so that they all end up from one step."""

import contextlib
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from anfgrad.tracer.parameter import STATE_LOCK, Parameter


def run_with_parameters(
    launch: Callable[[Sequence[Any]], Sequence[Any]],
    touched: Sequence[Parameter],
    written: Sequence[Parameter],
    arrays: Sequence[Any],
) -> Sequence[Any]:
    """`launch` maps `(*touched, *arrays)` to `(*written, *results)`, and overwrites the written."""
    with STATE_LOCK, _interrupts_held() if written else contextlib.nullcontext():
        for parameter in written:
            storage = parameter.storage
            if storage.is_shared:
                storage.array, storage.is_shared = jnp.copy(parameter.value), False
        inputs = [*[parameter.storage.array for parameter in touched], *arrays]
        try:
            outputs = launch(inputs)
        except Exception as error:
            if lost := [p for p in written if p.storage.array.is_deleted()]:
                error.add_note(
                    f"The step failed while writing in place, so {len(lost)} Parameters have lost "
                    f"their values, {lost[0]!r} among them. Assign them again from a checkpoint."
                )
            raise
        for parameter, array in zip(written, outputs, strict=False):
            parameter.storage.array = array
        if not set(map(id, inputs)).isdisjoint(map(id, outputs)):
            _mark_aliases(touched, written, arrays, outputs)
    return outputs[len(written) :]


def _mark_aliases(
    touched: Sequence[Parameter],
    written: Sequence[Parameter],
    arrays: Sequence[Any],
    outputs: Sequence[Any],
) -> None:
    """An array that a step passes through unchanged may now have two holders."""
    held = [parameter.storage.array for parameter in touched]
    holders = Counter(map(id, (*held, *arrays, *outputs[len(written) :])))
    for parameter in touched:
        parameter.storage.is_shared |= holders[id(parameter.storage.array)] > 1


@contextlib.contextmanager
def _interrupts_held() -> Iterator[None]:
    """Ctrl-C waits until the block has ended. Only the main thread ever receives it."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[Any] = []
    previous = signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if received:
            signal.raise_signal(signal.SIGINT)
