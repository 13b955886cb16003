"""Compiles kernel graphs with XLA: each distinct one once, and several at a time."""

import os
import weakref
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax

from anfgrad.backend_xla.callbacks import OnManyDevices, WithNoHost
from anfgrad.backend_xla.rewrites import respell_for_cpu
from anfgrad.backend_xla.rewrites.cpu_convolutions import scratch_bytes
from anfgrad.backend_xla.rewrites.fences import fence_in_sequence
from anfgrad.ir import progress
from anfgrad.ir.evaluator import Evaluator, with_weak_type
from anfgrad.ir.graph import Graph
from anfgrad.ir.target import Target
from anfgrad.ir.types import Type


@dataclass(frozen=True)
class KernelSpec:
    """All that an executable depends on. Its first `donated` outputs overwrite its first inputs."""

    graph: Graph
    output_types: tuple[Type, ...]
    donated: int
    in_shardings: tuple[Any, ...]
    out_shardings: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]
    settings: Hashable
    target: Target
    is_absent: bool  # Whether its devices can only compile.

    @property
    def is_spread(self) -> bool:
        devices = [getattr(s, "num_devices", 1) for s in (*self.in_shardings, *self.out_shardings)]
        return max([jax.sharding.get_abstract_mesh().size, *devices]) > 1


class Kernel:
    def __init__(self, spec: KernelSpec, executable: jax.stages.Compiled) -> None:
        self.graph, self.is_spread = spec.graph, spec.is_spread
        self.executable = executable
        memory = executable.memory_analysis()
        assert memory is not None
        self.temporary_bytes: int = memory.temp_size_in_bytes
        if spec.target.needs_cpu_forms and not spec.is_spread:
            self.temporary_bytes += scratch_bytes(spec.graph)
        self.reused_bytes: int = memory.alias_size_in_bytes


class KernelCache:
    """The executables that a function's programs hold, for its next program to reuse."""

    def __init__(self) -> None:
        self._kernels: weakref.WeakValueDictionary[KernelSpec, Kernel] = (
            weakref.WeakValueDictionary()
        )

    def compile(self, specs: Sequence[KernelSpec]) -> list[Kernel]:
        kernels = {spec: self._kernels.get(spec) for spec in specs}
        missing = [spec for spec, kernel in kernels.items() if kernel is None]
        missing.sort(key=lambda spec: -spec.graph.node_count)
        progress.note(f"XLA, {len(missing)} of {len(kernels)} executables to compile")
        # XLA releases the GIL, so it compiles one kernel while the next is lowered.
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            jobs = [
                pool.submit(lower(spec).compile, dict(spec.options) or None) for spec in missing
            ]
        for spec, job in zip(missing, jobs, strict=True):
            kernels[spec] = self._kernels[spec] = Kernel(spec, job.result())
        return [kernel for spec in specs if (kernel := kernels[spec])]


def lower(spec: KernelSpec) -> jax.stages.Lowered:
    graph = fence_in_sequence(spec.graph) if spec.target.needs_strict_fences else spec.graph
    evaluator = OnManyDevices() if spec.is_spread else Evaluator()
    if spec.is_absent:
        evaluator = WithNoHost(spec.is_spread)
    if spec.target.needs_cpu_forms:
        graph = respell_for_cpu(graph, is_spread=spec.is_spread)

    def run(*args: Any) -> list[Any]:
        return list(map(with_weak_type, evaluator.run(graph, args), spec.output_types))

    run.__name__ = spec.graph.name
    # Not `keep_unused`: with it, JAX 0.11 never frees the executable. Every input is read anyway.
    jitted = jax.jit(
        run,
        donate_argnums=range(spec.donated),
        in_shardings=spec.in_shardings,
        out_shardings=list(spec.out_shardings),
    )
    return jitted.lower(*spec.graph.param_types)
