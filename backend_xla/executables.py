"""Compiles graphs with XLA: each distinct one once, and several at a time."""

import contextlib
import os
import weakref
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.sharding import Sharding

from anfgrad.backend_xla.callbacks import OnManyDevices, WithNoHost
from anfgrad.ir import progress
from anfgrad.ir.analysis.memory import image_copy_bytes
from anfgrad.ir.analysis.titles import profile_name
from anfgrad.ir.evaluator import Evaluator, with_weak_type
from anfgrad.ir.graph import Graph
from anfgrad.ir.settings import keeping_width
from anfgrad.ir.target import Target
from anfgrad.ir.types import Type


@dataclass(frozen=True)
class ExecutableSpec:
    """All that an executable depends on. Its first `donated` outputs overwrite its first inputs."""

    graph: Graph
    output_types: tuple[Type, ...]
    donated: int
    in_shardings: tuple[Sharding | None, ...]
    out_shardings: tuple[Sharding | None, ...]
    options: tuple[tuple[str, Any], ...]
    settings: Hashable
    target: Target
    is_sharded: bool
    is_absent: bool  # Whether its devices can only compile.
    step: str = field(compare=False)  # Its name, for profiles.


class Executable:
    def __init__(self, spec: ExecutableSpec, compiled: jax.stages.Compiled) -> None:
        self.compiled, self.is_sharded, self._spec = compiled, spec.is_sharded, spec
        memory = compiled.memory_analysis()
        assert memory is not None
        self.temporary_bytes: int = memory.temp_size_in_bytes
        if spec.target.copies_images and not spec.is_sharded:
            nodes = (node for inner in spec.graph.walk() for node in inner.nodes)
            self.temporary_bytes += max(map(image_copy_bytes, nodes), default=0)
        self.host_bytes: int = memory.host_temp_size_in_bytes
        self.reused_bytes: int = memory.alias_size_in_bytes
        self.code_bytes: int = memory.generated_code_size_in_bytes

    def lowered(self) -> jax.stages.Lowered:
        return _lower(self._spec)


class ExecutableCache:
    """The executables that a function's programs hold, for its next program to reuse."""

    def __init__(self) -> None:
        self._known: weakref.WeakValueDictionary[ExecutableSpec, Executable] = (
            weakref.WeakValueDictionary()
        )

    def compile(self, specs: Sequence[ExecutableSpec]) -> list[Executable]:
        found = {spec: self._known.get(spec) for spec in specs}
        missing = [spec for spec, executable in found.items() if executable is None]
        missing.sort(key=lambda spec: -spec.graph.node_count)
        progress.note(f"XLA, {len(missing)} of {len(found)} executables to compile")
        # XLA releases the GIL, so it compiles one graph while the next is lowered.
        with _caching_quick_ones(), ThreadPoolExecutor(os.cpu_count()) as pool:
            jobs = [
                pool.submit(_lower(spec).compile, dict(spec.options) or None) for spec in missing
            ]
        for spec, job in zip(missing, jobs, strict=True):
            found[spec] = self._known[spec] = Executable(spec, job.result())
        return [executable for spec in specs if (executable := found[spec])]


@contextlib.contextmanager
def _caching_quick_ones() -> Iterator[None]:
    """JAX's persistent cache would leave out what compiles within a second, as most of ours do."""
    option = "jax_persistent_cache_min_compile_time_secs"
    values = jax.config.values
    if is_default := values["jax_compilation_cache_dir"] and values[option] == 1:
        jax.config.update(option, 0)
    try:
        yield
    finally:
        if is_default:
            jax.config.update(option, 1.0)


def _lower(spec: ExecutableSpec) -> jax.stages.Lowered:
    evaluator = OnManyDevices() if spec.is_sharded else Evaluator()
    if spec.is_absent:
        evaluator = WithNoHost(spec.is_sharded)

    def run(*args: jax.Array) -> list[jax.Array]:
        return list(map(with_weak_type, evaluator.run(spec.graph, args), spec.output_types))

    run.__name__ = profile_name(spec.step, spec.graph)
    # Not `keep_unused`: with it, JAX 0.11 never frees the executable. Every input is read anyway.
    jitted = jax.jit(
        run,
        donate_argnums=range(spec.donated),
        in_shardings=spec.in_shardings,
        out_shardings=list(spec.out_shardings),
    )
    with keeping_width(*spec.graph.param_types):
        return jitted.lower(*spec.graph.param_types)
