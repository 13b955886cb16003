"""All that the compiler knows of a device. `backend_xla/targets.py` has the figures."""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from jax.typing import DTypeLike


class MatmulRates(NamedTuple):
    """FLOPs a second, by the width of the operands."""

    half: float  # 16 bits or fewer.
    single: float
    double: float


@dataclass(frozen=True)
class Target:
    """The defaults are an accelerator's. Times only rank plans, so their ratios are what counts."""

    name: str
    platform: str  # As JAX names it: "cpu", "gpu" or "tpu".
    memory_bytes: float
    matmul_rates: MatmulRates
    vector_rate: float  # FLOPs a second outside matmuls and convolutions.
    bandwidth: float  # Bytes a second to and from the device's memory.
    link_rate: float  # Bytes a second to another device.
    host_link_rate: float  # Bytes a second to the host.
    launch_seconds: float = 2e-4  # The host's time to launch one executable.
    kernel_seconds: float = 2e-6  # The least that a kernel takes, however small it is.
    looped_kernel_seconds: float = 5e-6  # The same within a loop, where the next waits for it.
    # In a stack of products, matrices with fewer elements run at half the rate.
    fewest_threaded_elements: int = 0

    # Costs in passes over a value's bytes. To keep it for the backward pass, which reads it again.
    passes_to_keep: float = 1.0
    # For an elementwise value, wherever it is: an accelerator holds it in registers.
    passes_if_fused: float = 0.0
    # And if it ends a kernel, which then reads about as much as it writes.
    passes_if_stored: float = 2.0
    # A reduction over a last axis of up to this length fuses with the work before and after it,
    # as in a softmax or a norm, provided that nothing outside that kernel reads its result.
    longest_fused_row: int = 2**14
    # Larger values are faster in slices, whatever the budget, since a slice stays in cache.
    chunk_bytes: float = math.inf
    # The most that one tile of an attention's scores takes.
    tile_bytes: float = 2**28
    # How `jax.nn.dot_product_attention` names the device's fused kernel, if it has one.
    attention_kernel: str | None = None
    # Whether a loop may take its count from data. An accelerator would wait for the host each trip.
    skips_at_run_time: bool = False
    # For a mask's data to exclude tiles, they then have this many keys, or a quarter of all.
    longest_masked_tile: int = 256
    # Of a message that sums gradients across devices: enough to hide a collective's latency.
    bucket_bytes: float = 25 * 2**20
    # How many full-size arrays a value with several readers may be computed from, unfenced. An
    # accelerator's fusion pass weighs such copies itself, so this only keeps the code small.
    most_fused_sources: int = 16

    # A loop is slower than its steps unrolled, so it must spare XLA this many nodes. Each trip on
    # an accelerator takes further kernels, which the host starts one by one.
    fewest_rolled_nodes: int = 10_000
    # Repeats are shared only if that spares XLA this many nodes: fewer compile at once anyway.
    fewest_shared_nodes: int = 24
    # And the step is split into launches only if it spares this many, since each costs host time.
    fewest_split_nodes: int = 100
    # The planner makes no slices of fewer bytes: the trips would cost far more than they save.
    smallest_chunk_bytes: int = 2**14
    # A smaller value stays on the device: its transfer would cost more calls than it frees bytes.
    smallest_offloaded_bytes: int = 2**12
    # Copying the producers of an array with fewer elements costs less than a fence does.
    fewest_fenced_elements: int = 1024

    # Whether the host makes a launch while the device works on the one before.
    launches_overlap_work: bool = True
    # An accelerator can reuse a buffer as soon as the launch that reads it last is queued.
    queued_launches_hold_memory: bool = False
    # Whether devices draw on one pool of threads, which launches that run ahead can exhaust.
    devices_share_threads: bool = False
    # Whether buffers come from the C heap, which keeps freed memory resident.
    uses_host_heap: bool = False
    # Whether XLA would drop fences before its last CSE, and schedule with no regard to memory.
    needs_strict_fences: bool = False
    # Whether a convolution reads outside its image where the padding at the start is negative.
    misreads_negative_padding: bool = False
    # XLA's scratch space over our model's, until a step has been measured. The model runs each node
    # in turn, where a scheduler that is blind to memory starts all that it can.
    scratch_factor: float = 1.0
    # Whether a product can be added to a sum with no buffer of its own, as in cuBLAS.
    adds_products_in_place: bool = True
    # Whether products of 16 bits run in float32, on wide copies of their operands.
    widens_products: bool = False
    # Whether a convolution makes a padded copy of its image, which XLA's analysis leaves out.
    copies_images: bool = False
    # Whether products and convolutions run well only in the forms of `backend_xla/rewrites/`.
    needs_cpu_forms: bool = False
    # Smaller products and kernel gradients are quick in any form, and keep the one that they have.
    fewest_product_flops: int = 2**20
    fewest_kernel_gradient_flops: int = 2**24
    # From this size, summing over the left operand's rows is slower than transposing it first.
    fewest_copied_product_flops: int = 2**22
    # A kernel gradient works on slices of this size, whose shifted copies stay in cache.
    kernel_gradient_slice_bytes: int = 2**20

    devices: int = 1
    # On a mesh, the lengths of the axes that are split over devices, which no loop should slice.
    sharded_lengths: frozenset[int] = frozenset()

    @property
    def keep_price(self) -> float:
        """The seconds that it costs to keep one byte for the backward pass."""
        return self.passes_to_keep / self.bandwidth

    def on_mesh(self, devices: int, sharded_lengths: Iterable[int]) -> Self:
        """For passes that see whole arrays, of which each device has a part."""
        return dataclasses.replace(
            self,
            chunk_bytes=self.chunk_bytes * devices,
            tile_bytes=self.tile_bytes * devices,
            skips_at_run_time=False,  # The devices would have to agree on each trip.
            devices=devices,
            sharded_lengths=frozenset(sharded_lengths),
        )

    def matmul_rate(self, dtype: DTypeLike) -> float:
        width = np.dtype(dtype).itemsize
        return self.matmul_rates[(width > 2) + (width > 4)]
