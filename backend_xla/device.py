"""What we assume, and what we ask, of each kind of device."""

import math
import os
import re
from typing import Any

import jax

from anfgrad.ir import ops
from anfgrad.ir.cost import Machine
from anfgrad.ir.families import BARRIERS
from anfgrad.ir.graph import Graph

# Only the ratios matter. The CPU's were fitted to the benchmarks; the others follow data sheets.
_MACHINES = {
    "cpu": Machine(
        "cpu",
        1e11,
        2e10,
        1.5e10,
        keep_price=4e-10,
        dispatch=6e-5,
        bucket_bytes=2**22,
        chunk_bytes=2**24,
    ),
    "gpu": Machine("gpu", 3e14, 2e13, 2e12, keep_price=1e-12, dispatch=2e-4, link_rate=2e11),
    "tpu": Machine("tpu", 2e14, 5e12, 1e12, keep_price=2e-12, dispatch=2e-4, link_rate=1e11),
}
# Primitives with a program of their own, which may hold loops and fences that we do not see.
_WITH_A_PROGRAM = frozenset({"remat2", "shard_map", "custom_linear_solve", "call_hi_primitive"})


def default_device() -> Any:
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if not chosen or isinstance(chosen, str) else chosen


def machine_of(device: Any) -> Machine:
    return _MACHINES.get(device.platform, _MACHINES["gpu"])


def free_bytes(device: Any) -> int | None:
    """None where the device does not report its memory, as a CPU does not."""
    stats = device.memory_stats() or {}
    return stats["bytes_limit"] - stats["bytes_in_use"] if "bytes_limit" in stats else None


def capacity_bytes(device: Any) -> float:
    """What a step may use of an empty device, with a tenth left for collectives' buffers."""
    return 0.9 * (device.memory_stats() or {}).get("bytes_limit", math.inf)  # type: ignore[no-any-return]


def compiler_options(platform: str, users: dict[str, Any], graph: Graph) -> dict[str, Any]:
    if platform != "cpu":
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
