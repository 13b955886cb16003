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
import resource
import signal
import sys
import time
import traceback
from collections.abc import Callable, Container
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np

import anfgrad as ag

Row = dict[str, Any]

MIB = 2**20
SAMPLE_SECONDS = 0.2  # Short steps are repeated until one timing takes this long.
MEMORY_SAMPLES = 3
M_TRIM_THRESHOLD, M_TOP_PAD = -1, -2  # From glibc's malloc.h.


class Trainer(Protocol):
    """Takes steps that update their weights and state in place, so outputs need no room."""

    input_bytes: int

    def run(self, steps: int) -> float:
        """Takes steps, waits for the device, and returns the last loss."""

    def peak_bytes(self) -> int | None:
        """The measured peak of a warm step, inputs included."""


@dataclass
class Measurement:
    first_step_seconds: float
    third_loss: float  # Equal among contenders if they compute the same updates.
    steps_per_sample: int
    input_bytes: int
    step_seconds: list[float] = field(default_factory=list)
    peak_bytes: int | None = None

    @property
    def median(self) -> float:
        return float(np.median(self.step_seconds))

    @property
    def working_bytes(self) -> int | None:
        return None if self.peak_bytes is None else self.peak_bytes - self.input_bytes

    def row(self) -> Row:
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


def _status_bytes(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def high_water_bytes() -> int:
    """The most resident memory that this process has had."""
    if sys.platform == "linux":  # There, getrusage starts from the parent's figure.
        return _status_bytes("VmHWM")
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def resident_growth(call: Callable[[], Any]) -> int | None:
    """The greatest growth of resident memory in a call that is compiled, on Linux with glibc.

    This leaves the process's allocator slower, so time nothing afterwards.
    """
    if sys.platform != "linux":
        return None

    def growth() -> int:
        gc.collect()
        libc.malloc_trim(0)  # Or the step would reuse freed pages unseen.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        before = _status_bytes("VmRSS")
        jax.block_until_ready(call())
        return high_water_bytes() - before

    # malloc_trim leaves the top of each thread's heap resident, which hides buffers of up to
    # 32 MiB. With these settings, free() gives that back, from the first of these steps on.
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, 0)
    libc.mallopt(M_TOP_PAD, 0)
    return max(growth() for _ in range(MEMORY_SAMPLES))


def resident_peak(trainer: Trainer) -> int | None:
    growth = resident_growth(partial(trainer.run, 1))
    return None if growth is None else trainer.input_bytes + growth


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


def failure(error: Exception) -> str:
    """One line, which fits in a table."""
    return " ".join(f"{type(error).__name__}: {error}".replace("|", " ").split())[:300]


def _seconds_per_step(trainer: Trainer, steps: int) -> float:
    start = time.perf_counter()
    trainer.run(steps)
    return (time.perf_counter() - start) / steps


def _warm_up(trainer: Trainer, sample_seconds: float) -> Measurement:
    first_step = _seconds_per_step(trainer, 1)
    trainer.run(1)
    start = time.perf_counter()
    loss = trainer.run(1)
    steps = math.ceil(sample_seconds / (time.perf_counter() - start))
    return Measurement(first_step, loss, steps, trainer.input_bytes)


def measure_alone(trainer: Trainer, rounds: int) -> Measurement:
    """In this process, for contenders that would not fit on the device together."""
    measured = _warm_up(trainer, SAMPLE_SECONDS)
    steps = measured.steps_per_sample
    measured.step_seconds = [_seconds_per_step(trainer, steps) for _ in range(rounds)]
    measured.peak_bytes = trainer.peak_bytes()
    return measured


_trainers: dict[str, Trainer] = {}  # In a worker process, which keeps them between requests.


def _start(name: str, make: Callable[[], Trainer], sample_seconds: float) -> Measurement | Row:
    _trainers[name] = trainer = make()
    try:
        return _warm_up(trainer, sample_seconds)
    except ag.MemoryBudgetError as error:
        return {"refused: least MiB": mebibytes(error.minimum_bytes - trainer.input_bytes)}


def _time(name: str, steps: int) -> float:
    return _seconds_per_step(_trainers[name], steps)


def _peak_bytes(name: str) -> int | None:
    return _trainers.pop(name).peak_bytes()


def race(contenders: dict[str, Callable[[], Trainer]], rounds: int) -> dict[str, Row]:
    """Each contender's figures, or the least working memory that it would accept, or its error."""
    outcomes: dict[str, Measurement | Row] = {}
    with ExitStack() as stack:
        processes = {name: stack.enter_context(fresh_process()) for name in contenders}
        for name, make in contenders.items():
            print(f"starting {name}", file=sys.stderr)
            try:
                outcomes[name] = processes[name].submit(_start, name, make, SAMPLE_SECONDS).result()
            except Exception as error:  # Such as no C++ compiler, which must not cost the rest.
                traceback.print_exc()
                outcomes[name] = {"failed": failure(error)}
        running = [(name, x) for name, x in outcomes.items() if isinstance(x, Measurement)]
        for _ in range(rounds):
            for name, measured in running:
                timing = processes[name].submit(_time, name, measured.steps_per_sample)
                measured.step_seconds.append(timing.result())
            running = running[1:] + running[:1]
        for name, measured in running:
            measured.peak_bytes = processes[name].submit(_peak_bytes, name).result()
    return {name: x.row() if isinstance(x, Measurement) else x for name, x in outcomes.items()}


def table(results: dict[str, Row]) -> list[Row]:
    return [{"variant": name} | row for name, row in results.items()]


def least(results: dict[str, Row], column: str, among: Container[str]) -> str | None:
    """The contender with the least figure in a column, if any of them has one."""
    names = [name for name in results if name in among and results[name].get(column) is not None]
    return min(names, key=lambda name: results[name][column], default=None)
