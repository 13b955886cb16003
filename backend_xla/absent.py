"""Devices that XLA can compile for, though this machine has none of them."""

import functools
from numbers import Integral
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from anfgrad.backend_xla import targets
from anfgrad.ir.errors import refuse
from anfgrad.ir.target import Target


class _Chip(NamedTuple):
    """What XLA's code generation needs to know of a GPU, beyond its `Target`."""

    kind: str
    capability: tuple[int, int]
    cores: int
    units_per_core: int
    threads_per_core: int
    shared_kib_per_core: int
    l2_mib: int
    gigahertz: float


_CHIPS = {
    targets.H100.name: _Chip("NVIDIA H100 80GB HBM3", (9, 0), 132, 128, 2048, 228, 50, 1.98),
    targets.H200.name: _Chip("NVIDIA H200", (9, 0), 132, 128, 2048, 228, 50, 1.98),
    targets.A100_40GB.name: _Chip("NVIDIA A100-SXM4-40GB", (8, 0), 108, 64, 2048, 164, 40, 1.41),
    targets.A100_80GB.name: _Chip("NVIDIA A100-SXM4-80GB", (8, 0), 108, 64, 2048, 164, 40, 1.41),
    targets.L4.name: _Chip("NVIDIA L4", (8, 9), 58, 128, 1536, 100, 48, 2.04),
    targets.RTX_4090.name: _Chip("NVIDIA GeForce RTX 4090", (8, 9), 128, 128, 1536, 100, 72, 2.52),
}


def target_devices(name: str, count: int = 1) -> list[Any]:
    """Compile-only JAX devices of a named GPU, for a `Mesh` or a sharding.

    A `jax.ShapeDtypeStruct` that is placed on them selects their target. They hold no arrays.
    """
    target = targets.target_named(name)
    if isinstance(count, bool) or not isinstance(count, Integral) or count < 1:
        refuse(f"`count` is {count!r}.", "Give the number of devices, which is at least 1.")
    if target.name not in _CHIPS:
        refuse(
            f"XLA can compile for {target.name} only on a machine that has one.",
            f"Run this there, with jax.devices(), or choose from {', '.join(_CHIPS)}.",
        )
    try:
        return list(_devices(target, int(count)))
    except (NotImplementedError, jax.errors.JaxRuntimeError) as error:
        reason = str(error).partition("\n")[0]
        refuse(
            f"compiling for {target.name} needs JAX's CUDA plugin and NVIDIA's compiler, and one "
            f"of them is missing ({reason}).",
            f"On Linux, run `pip install jax-cuda13-plugin=={jax.__version__} nvidia-cuda-nvcc`, "
            'or `pip install "jax[cuda13]"`, which has both. Neither needs a GPU.',
        )


def is_absent(device: Any) -> bool:
    return not device.client.local_devices()


def device_for(target: Target) -> Any:
    """One of this machine's, if it has such a device. Otherwise one that can only compile."""
    present = jax.local_devices(backend="cpu" if target.platform == "cpu" else None)
    found = [device for device in present if targets.target_of(device).name == target.name]
    return (found or target_devices(target.name))[0]


@functools.cache  # Each topology has devices of its own, which would not compare equal.
def _devices(target: Target, count: int) -> tuple[Any, ...]:
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=_description(target), topology=f"1x1x{count}"
    )
    # Only a compilation shows whether ptxas and libdevice are there.
    there = jax.sharding.SingleDeviceSharding(topology.devices[0])
    jax.jit(jax.lax.sin).lower(jax.ShapeDtypeStruct((), "float32", sharding=there)).compile()
    return tuple(topology.devices)


def _description(target: Target) -> str:
    """A `GpuTargetConfigProto`, as text."""
    chip = _CHIPS[target.name]
    major, minor = chip.capability
    extension = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
    capability = f"major: {major} minor: {minor} feature_extension: {extension}"
    fields = {
        "core_count": chip.cores,
        "fpus_per_core": chip.units_per_core,
        "clock_rate_ghz": chip.gigahertz,
        "device_memory_size": int(target.memory_bytes),
        "memory_bandwidth": int(target.bandwidth),
        "l2_cache_size": chip.l2_mib * 2**20,
        "shared_memory_per_core": chip.shared_kib_per_core * 1024,
        "shared_memory_per_block_optin": (chip.shared_kib_per_core - 1) * 1024,
        "shared_memory_per_block": 48 * 1024,
        "threads_per_core_limit": chip.threads_per_core,
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "cuda_compute_capability": f"{{{capability}}}",
    }
    device = " ".join(f"{name}: {value}" for name, value in fields.items())
    return (
        f'gpu_device_info {{{device}}} platform_name: "CUDA" '
        f'dnn_version_info {{major: 9 minor: 10}} device_description_str: "{chip.kind}"'
    )
