"""Devices that XLA can compile for, though this machine has none of them."""

import functools
from numbers import Integral

import jax
from jax.experimental import topologies

from anfgrad.backend_xla import targets
from anfgrad.backend_xla.xla_compat.gpu_description import Chip, description
from anfgrad.ir.errors import refuse
from anfgrad.ir.target import Target

_CHIPS = {
    targets.H100.name: Chip("NVIDIA H100 80GB HBM3", (9, 0), 132, 128, 2048, 228, 50, 1.98),
    targets.H200.name: Chip("NVIDIA H200", (9, 0), 132, 128, 2048, 228, 50, 1.98),
    targets.A100_40GB.name: Chip("NVIDIA A100-SXM4-40GB", (8, 0), 108, 64, 2048, 164, 40, 1.41),
    targets.A100_80GB.name: Chip("NVIDIA A100-SXM4-80GB", (8, 0), 108, 64, 2048, 164, 40, 1.41),
    targets.L4.name: Chip("NVIDIA L4", (8, 9), 58, 128, 1536, 100, 48, 2.04),
    targets.RTX_4090.name: Chip("NVIDIA GeForce RTX 4090", (8, 9), 128, 128, 1536, 100, 72, 2.52),
}


def target_devices(name: str, count: int = 1) -> list[jax.Device]:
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


def is_absent(device: jax.Device) -> bool:
    return not device.client.local_devices()


def device_for(target: Target) -> jax.Device:
    """One of this machine's, if it has such a device. Otherwise one that can only compile."""
    present = jax.local_devices(backend="cpu" if target.platform == "cpu" else None)
    found = [device for device in present if targets.target_of(device).name == target.name]
    return (found or target_devices(target.name))[0]


@functools.cache  # Each topology has devices of its own, which would not compare equal.
def _devices(target: Target, count: int) -> tuple[jax.Device, ...]:
    topology = topologies.get_topology_desc(
        platform="cuda",
        target_config=description(target, _CHIPS[target.name]),
        topology=f"1x1x{count}",
    )
    # Only a compilation shows whether ptxas and libdevice are there.
    there = jax.sharding.make_single_device_sharding(topology.devices[0])
    jax.jit(jax.lax.sin).lower(jax.ShapeDtypeStruct((), "float32", sharding=there)).compile()
    return tuple(topology.devices)
