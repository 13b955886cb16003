"""The one loop across the folders: optimise, partition, compile and measure."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from anfgrad.backend_xla.build import Boundary, build_schedule
from anfgrad.backend_xla.device import machine_of
from anfgrad.backend_xla.kernels import KernelCache
from anfgrad.backend_xla.schedule import Schedule
from anfgrad.ir.carrier import with_tokens, without_tokens
from anfgrad.ir.evaluator import Interpreter, with_weak_type
from anfgrad.ir.graph import Graph
from anfgrad.ir.types import TOKEN
from anfgrad.passes.pipeline import Context, Stage, optimise


@dataclass(frozen=True)
class Program:
    schedule: Schedule
    stages: list[Stage]
    xla_seconds: float


def compile_graph(graph: Graph, boundary: Boundary, cache: KernelCache, budget: Any) -> Program:
    context = Context(machine_of(boundary.device()))
    optimised = optimise(graph, context)
    start = time.perf_counter()
    schedule = build_schedule(optimised, boundary, context.costs, cache, run_ahead=True)
    return Program(schedule, context.stages, time.perf_counter() - start)


def compile_eager(graph: Graph, shardings: Sequence[Any]) -> Schedule:
    """For one of our transforms that is called outside `compile`."""
    types = [type for type in graph.output_types if type is not TOKEN]
    boundary = Boundary([False] * len(shardings), shardings, types, [None] * len(types), {}, None)
    return compile_graph(graph, boundary, KernelCache(), None).schedule


def interpret_graph(graph: Graph, boundary: Boundary) -> Callable[[Sequence[Any]], Sequence[Any]]:
    optimised = optimise(graph, Context(machine_of(boundary.device())))

    def run(arrays: Sequence[Any]) -> list[Any]:
        results = Interpreter().run(optimised, with_tokens(arrays, optimised.param_types))
        return list(
            map(with_weak_type, map(jnp.asarray, without_tokens(results)), boundary.result_types)
        )

    return run
