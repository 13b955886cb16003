"""Runs one of our nodes at once, as when `grad` is called outside `compile`."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Sharding

from anfgrad.ad.custom import identify_rules
from anfgrad.ad.expand import is_innermost_j
from anfgrad.backend_xla.boundary import Boundary
from anfgrad.backend_xla.executables import ExecutableCache
from anfgrad.backend_xla.schedule import Schedule
from anfgrad.backend_xla.shardings import committed_sharding
from anfgrad.compiler.outer_transforms import CACHED_NODES, Types
from anfgrad.compiler.search import compile_graph
from anfgrad.ir import ops
from anfgrad.ir.carrier import carrier_p
from anfgrad.ir.graph import Op, single_node
from anfgrad.ir.settings import settings
from anfgrad.ir.types import TOKEN
from anfgrad.report.advice import with_budget_advice
from anfgrad.runtime.debugging import is_debugging, run_checked


@carrier_p.def_impl
def _run(*arrays: Any, op: Op, inputs: Types, outputs: Types, anchor: object) -> Sequence[Any]:
    match op:
        case ops.Load():
            return [op.parameter.value]
        case ops.Assign():
            op.parameter.assign(*arrays)
            return []
        case ops.Print():
            jax.effects_barrier()
            op.write(*arrays)
            return []
        case ops.J() if is_innermost_j(op):
            op = identify_rules(op)  # So that the function's next trace finds this schedule.
    shardings = tuple(map(committed_sharding, arrays))
    with jax.disable_jit(False):
        schedule = _schedule(op, inputs, outputs, shardings, settings())
        arrays = tuple(x if isinstance(x, jax.Array) else jnp.asarray(x) for x in arrays)
        return run_checked(schedule, arrays, lambda _: None) if is_debugging() else schedule(arrays)


@functools.lru_cache(maxsize=CACHED_NODES)
def _schedule(
    op: Op,
    inputs: Types,
    outputs: Types,
    shardings: Sequence[Sharding | None],
    jax_settings: Hashable,
) -> Schedule:
    types = [type for type in outputs if type is not TOKEN]
    donated, unplaced = [False] * len(shardings), [None] * len(types)
    boundary = Boundary(donated, shardings, types, unplaced, [False] * len(types), {}, jax_settings)
    graph = single_node(op, inputs, outputs, None)
    with with_budget_advice(graph):
        schedule = compile_graph(graph, boundary, ExecutableCache(), None).schedule
    schedule.load()
    return schedule
