"""Timing and memory measurement.

Each contender lives in a fresh process of its own, so that none inherits another's tracing and
compilation caches, or its heap. The parent tells one at a time to run, in turn, so that drift in
the machine's speed falls on all alike.
"""

import ctypes
import gc
import math
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from multiprocessing import get_context
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np

import anfgrad as ag

MIB = 2**20
SAMPLE_SECONDS = 0.2  # Short steps are repeated until one timing takes this long.
MEMORY_SAMPLES = 3
M_TRIM_THRESHOLD = -1  # From glibc's malloc.h.


class Trainer(Protocol):
    input_bytes: int
    output_bytes: int

    def run(self, steps: int) -> float:
        """Takes steps, waits for the device, and returns the last loss."""

    def peak_bytes(self) -> int | None:
        """The measured peak of a warm step, inputs included."""


@dataclass
class Measurement:
    first_step_seconds: float
    third_loss: float  # Equal among contenders if they compute the same updates.
    steps_per_sample: int
    input_and_output_bytes: int
    step_seconds: list[float] = field(default_factory=list)
    peak_bytes: int | None = None

    @property
    def median(self) -> float:
        return float(np.median(self.step_seconds))

    @property
    def working_bytes(self) -> int | None:
        return None if self.peak_bytes is None else self.peak_bytes - self.input_and_output_bytes

    def row(self) -> dict[str, float | None]:
        """The spread is the interquartile range of the timings, as a share of their median."""
        low, high = np.percentile(self.step_seconds, [25, 75])
        return {
            "first step s": self.first_step_seconds,
            "step ms": self.median * 1e3,
            "spread %": float(high - low) / self.median * 100,
            "peak MiB": mebibytes(self.peak_bytes),
            "working MiB": mebibytes(self.working_bytes),
            "third loss": self.third_loss,
        }


def mebibytes(size: int | None) -> float | None:
    return None if size is None else size / MIB


def resident_peak(trainer: Trainer) -> int | None:
    """The inputs plus the greatest growth of resident memory in a step, on Linux with glibc.

    This leaves the process's allocator slower, so time nothing afterwards.
    """
    if sys.platform != "linux":
        return None

    def status(name: str) -> int:
        return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    def growth() -> int:
        gc.collect()
        libc.malloc_trim(0)  # Or the step would reuse freed pages unseen.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        before = status("VmRSS")
        trainer.run(1)
        return status("VmHWM") - before

    # malloc_trim leaves the top of each thread's heap resident, which hides buffers of up to
    # 32 MiB. With this setting, free() gives that back, from the first of these steps on.
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, 0)
    return trainer.input_bytes + max(growth() for _ in range(MEMORY_SAMPLES))


def median_seconds(calls: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """For small contenders in one process. As in a training loop, only a run's end is awaited."""

    def seconds(call: Callable[[], Any], count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            result = call()
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / count

    for call in calls.values():
        seconds(call, 1)  # This compiles.
    counts = {name: math.ceil(SAMPLE_SECONDS / seconds(call, 1)) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(rounds):
        for name in list(calls)[:: (-1) ** turn]:
            samples[name].append(seconds(calls[name], counts[name]))
    return {name: float(np.median(times)) for name, times in samples.items()}


def fresh_process() -> ProcessPoolExecutor:
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The contenders share one GPU.
    return ProcessPoolExecutor(1, get_context("spawn"))


def in_fresh_process(function: Callable[..., Any], *args: Any, deadline: float = math.inf) -> Any:
    """At the `deadline`, by `time.monotonic`, the process is killed and `TimeoutError` raised."""
    if time.monotonic() >= deadline:
        raise TimeoutError
    with fresh_process() as process:
        worker, future = process.submit(os.getpid).result(), process.submit(function, *args)
        if deadline < math.inf and wait([future], deadline - time.monotonic()).not_done:
            os.kill(worker, signal.SIGKILL)
            raise TimeoutError
        return future.result()


_trainer: Trainer  # The one contender of a worker process.


def _seconds_per_step(steps: int) -> float:
    start = time.perf_counter()
    _trainer.run(steps)
    return (time.perf_counter() - start) / steps


def _start(make_trainer: Callable[[], Trainer]) -> Measurement | int:
    global _trainer
    _trainer = make_trainer()
    try:
        first_step = _seconds_per_step(1)
    except ag.MemoryBudgetError as error:
        return error.minimum_bytes
    loss = _trainer.run(2)
    steps = math.ceil(SAMPLE_SECONDS / _seconds_per_step(1))
    resident = _trainer.input_bytes + _trainer.output_bytes
    return Measurement(first_step, loss, steps, resident)


def _peak_bytes() -> int | None:
    return _trainer.peak_bytes()


def measure_alone(trainer: Trainer, rounds: int) -> Measurement:
    """In this process, for contenders that would not fit on the device together."""
    measured = _start(lambda: trainer)
    assert isinstance(measured, Measurement)
    measured.step_seconds = [_seconds_per_step(measured.steps_per_sample) for _ in range(rounds)]
    measured.peak_bytes = trainer.peak_bytes()
    return measured


def race(
    contenders: dict[str, Callable[[], Trainer]], rounds: int
) -> tuple[dict[str, Measurement], dict[str, int]]:
    """Each contender's measurement; and the minimum bytes of those whose budget was refused."""
    measured, refused = {}, {}
    with ExitStack() as stack:
        processes = {name: stack.enter_context(fresh_process()) for name in contenders}
        for name, make_trainer in contenders.items():
            print(f"starting {name}", file=sys.stderr)
            outcome = processes[name].submit(_start, make_trainer).result()
            (measured if isinstance(outcome, Measurement) else refused)[name] = outcome
        order = list(measured)
        for _ in range(rounds):
            for name in order:
                timing = processes[name].submit(_seconds_per_step, measured[name].steps_per_sample)
                measured[name].step_seconds.append(timing.result())
            order = order[1:] + order[:1]
        for name in order:
            measured[name].peak_bytes = processes[name].submit(_peak_bytes).result()
    return measured, refused
