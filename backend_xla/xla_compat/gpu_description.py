"""Describes a GPU to XLA's compiler, in place of a driver."""

from typing import NamedTuple

from anfgrad.ir.target import Target


class Chip(NamedTuple):
    """What XLA's code generation needs to know of a GPU, beyond its `Target`."""

    kind: str
    capability: tuple[int, int]
    cores: int
    units_per_core: int
    threads_per_core: int
    shared_kib_per_core: int
    l2_mib: int
    gigahertz: float


def description(target: Target, chip: Chip) -> str:
    """A `GpuTargetConfigProto`, as text."""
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
