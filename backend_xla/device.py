"""What we ask of a device: its memory, and the options that XLA compiles for it with."""

import math
from typing import Any

import jax

from anfgrad.backend_xla import xla_compat
from anfgrad.backend_xla.absent import is_absent
from anfgrad.backend_xla.targets import target_of
from anfgrad.ir import jax_compat, ops
from anfgrad.ir.families import BARRIERS
from anfgrad.ir.graph import Graph
from anfgrad.ir.target import Target


def default_device() -> jax.Device:
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if not chosen or isinstance(chosen, str) else chosen


def free_bytes(device: jax.Device) -> float:
    """Infinite where the device does not report its memory, as a CPU does not."""
    limit, in_use = _limit_and_use(device)
    return limit - in_use


def capacity_bytes(device: jax.Device) -> float:
    """What a step may use of an empty device, with a tenth left for collectives' buffers."""
    return 0.9 * _limit_and_use(device)[0]


def _limit_and_use(device: jax.Device) -> tuple[float, float]:
    if is_absent(device):
        return target_of(device).memory_bytes, 0
    stats = device.memory_stats() or {}
    return stats.get("bytes_limit", math.inf), stats.get("bytes_in_use", 0)


def compiler_options(target: Target, users: dict[str, Any], graph: Graph) -> dict[str, Any]:
    if not target.needs_strict_fences:
        return users
    # With its barriers removed, CSE would undo every recomputation.
    names = [xla_compat.BARRIER_EXPANDER]
    names += [xla_compat.SMALL_LOOP_HOISTING] if _may_fence_in_a_loop(graph) else []
    return xla_compat.without_passes(users, names)


def _may_fence_in_a_loop(graph: Graph) -> bool:
    return not graph.features.isdisjoint(jax_compat.WITH_A_PROGRAM) or any(
        not node.op.features.isdisjoint(BARRIERS)
        for inner in graph.walk()
        for node in inner.nodes
        if isinstance(node.op, ops.Scan | ops.While)
    )
