"""What we ask of a device: its memory, and the options that XLA compiles for it with."""

import math
import os
import re
from typing import Any

import jax

from anfgrad.backend_xla.absent import is_absent
from anfgrad.backend_xla.targets import target_of
from anfgrad.ir import ops
from anfgrad.ir.families import BARRIERS
from anfgrad.ir.graph import Graph
from anfgrad.ir.target import Target

# Primitives with a program of their own, which may hold loops and fences that we do not see.
_WITH_A_PROGRAM = frozenset({"remat2", "shard_map", "custom_linear_solve", "call_hi_primitive"})


def default_device() -> Any:
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if not chosen or isinstance(chosen, str) else chosen


def free_bytes(device: Any) -> float:
    """Infinite where the device does not report its memory, as a CPU does not."""
    limit, in_use = _limit_and_use(device)
    return limit - in_use


def capacity_bytes(device: Any) -> float:
    """What a step may use of an empty device, with a tenth left for collectives' buffers."""
    return 0.9 * _limit_and_use(device)[0]


def _limit_and_use(device: Any) -> tuple[float, float]:
    if is_absent(device):
        return target_of(device).memory_bytes, 0
    stats = device.memory_stats() or {}
    return stats.get("bytes_limit", math.inf), stats.get("bytes_in_use", 0)


def compiler_options(target: Target, users: dict[str, Any], graph: Graph) -> dict[str, Any]:
    if not target.needs_strict_fences:
        return users
    # JAX 0.10 would remove our fences before its last CSE, and so undo every recomputation. This
    # option replaces a list in XLA_FLAGS, so the two are merged.
    option = "xla_disable_hlo_passes"
    in_flags = re.findall(rf"--{option}=(\S+)", os.environ.get("XLA_FLAGS", ""))
    names = ["cse_barrier_expander", *in_flags, users.get(option)]
    if _may_fence_in_a_loop(graph):
        # It makes a small loop one fused function, and aborts the process if a fence is in it.
        names.append("small-while-loop-hoisting")
    return {**users, option: ",".join(filter(None, names))}


def _may_fence_in_a_loop(graph: Graph) -> bool:
    return not graph.features.isdisjoint(_WITH_A_PROGRAM) or any(
        not node.op.features.isdisjoint(BARRIERS)
        for inner in graph.walk()
        for node in inner.nodes
        if isinstance(node.op, ops.Scan | ops.While)
    )
