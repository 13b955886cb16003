"""The devices that we know by name, and which of them a JAX device is.

Accelerators' figures are their data sheets' peaks, without sparsity. Products of float32 are at the
rate of XLA's default precision: TF32 on a GPU, and one bfloat16 pass on a TPU. None has been
checked against a timing. The CPU's figures were fitted to the benchmarks.
"""

import dataclasses
import math
import re

import jax

from anfgrad.ir.errors import refuse
from anfgrad.ir.target import MatmulRates, Target

_MIB = 2**20

CPU = Target(
    "cpu",
    "cpu",
    memory_bytes=math.inf,
    matmul_rates=MatmulRates(1e11, 1e11, 5e10),
    vector_rate=2e10,
    bandwidth=1.5e10,
    link_rate=1e10,
    host_link_rate=5e9,  # A copy within the one memory.
    launch_seconds=6e-5,
    kernel_seconds=1e-6,
    fewest_threaded_elements=2**17,  # JAX 0.10 gives each of those to one thread, in turn.
    passes_to_keep=6.0,  # A large buffer is paged in afresh at every step.
    passes_if_fused=0.25,  # Fused loops are often unvectorised, so each node costs about alike.
    passes_if_stored=0.0,
    longest_fused_row=0,
    chunk_bytes=16 * _MIB,
    tile_bytes=2 * _MIB,
    skips_at_run_time=True,
    bucket_bytes=4 * _MIB,
    most_fused_sources=3,
    fewest_rolled_nodes=128,
    launches_overlap_work=False,
    queued_launches_hold_memory=True,
    devices_share_threads=True,
    uses_host_heap=True,
    needs_strict_fences=True,
    misreads_negative_padding=True,
    scratch_factor=1.4,
    adds_products_in_place=False,
    widens_products=True,
    copies_images=True,
    needs_cpu_forms=True,
)


def _accelerator(
    name: str,
    platform: str,
    mebibytes: int,
    teraflops: tuple[float, float, float, float],
    gigabytes_a_second: tuple[float, float, float],
) -> Target:
    *matmul, vector = (1e12 * rate for rate in teraflops)
    bandwidth, link, host = (1e9 * rate for rate in gigabytes_a_second)
    rates = MatmulRates(*matmul), vector, bandwidth, link, host
    kernel = "cudnn" if platform == "gpu" else None
    return Target(name, platform, mebibytes * _MIB, *rates, attention_kernel=kernel)


# Memory is what a program can allocate. TFLOP/s are of 16, 32 and 64-bit products, and of other
# work. GB/s are to memory, and one way to a peer and to the host.
H100 = _accelerator("h100", "gpu", 81_008, (989, 495, 67, 67), (3352, 450, 64))
H200 = _accelerator("h200", "gpu", 143_156, (989, 495, 67, 67), (4800, 450, 64))
A100_40GB = _accelerator("a100-40gb", "gpu", 40_339, (312, 156, 19.5, 19.5), (1555, 300, 32))
A100_80GB = _accelerator("a100-80gb", "gpu", 81_051, (312, 156, 19.5, 19.5), (2039, 300, 32))
L4 = _accelerator("l4", "gpu", 22_478, (121, 60, 0.5, 30), (300, 32, 32))
RTX_4090 = _accelerator("rtx4090", "gpu", 24_080, (165, 83, 1.3, 83), (1008, 32, 32))
TPU_V5E = _accelerator("tpu-v5e", "tpu", 16_128, (197, 197, 2, 6), (819, 100, 16))

# By a pattern for `device_kind`.
_BY_KIND = {
    r"^cpu$": CPU,
    r"\bH100\b": H100,
    r"\bH200\b": H200,
    r"\bA100\b.*40GB": A100_40GB,
    r"\bA100\b.*80GB": A100_80GB,
    r"\bL4\b": L4,
    r"\bRTX 4090$": RTX_4090,
    r"^TPU v5(e| lite)": TPU_V5E,
}
TARGETS = {target.name: target for target in _BY_KIND.values()}
# An unknown card takes a known one's rates, and its memory is whatever it reports.
_DEFAULTS = {"cpu": CPU, "tpu": TPU_V5E}


def target_of(device: jax.Device) -> Target:
    kind = device.device_kind
    for pattern, target in _BY_KIND.items():
        if re.search(pattern, kind):
            return target
    like = _DEFAULTS.get(device.platform, A100_80GB)
    return dataclasses.replace(like, name=kind, memory_bytes=math.inf)


def target_named(name: object) -> Target:
    """Case and separators do not count, so "RTX 4090" and "a100_80GB" are names too."""

    def letters(text: str) -> str:
        return re.sub(r"[\s_-]", "", text.lower())

    for known, target in TARGETS.items():
        if isinstance(name, str) and letters(name) == letters(known):
            return target
    refuse(f"there is no target {name!r}.", f"Choose from {', '.join(TARGETS)}.")
