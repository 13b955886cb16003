"""One AdamW training step of a workload: under anfgrad, and under JAX, plain and tuned by hand.

Every step donates its weights and optimizer state.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import anfgrad as ag
from benchmarks.command import Case
from benchmarks.measure import resident_peak
from benchmarks.workloads import BATCH_AXIS, Workload, plain, shapes_of, split_axis

LEARNING_RATE, WEIGHT_DECAY = 1e-3, 1e-4
OPTIMIZER = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
# Without this, JAX 0.10 on a CPU removes barriers, and so merges any recomputation away.
KEEP_BARRIERS = {"xla_disable_hlo_passes": "cse_barrier_expander"}
SAVE_MATMULS = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
DONATED = (0, 1)
LONG_SEQUENCE = 1024  # Nobody cuts a shorter one into chunks.

Step = Callable[..., tuple[Any, Any, jax.Array]]


def fenced(block: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: jax.lax.optimization_barrier(block(*args))


def in_scan(block: Callable[..., Any]) -> Callable[..., Any]:
    """Within a scan, a checkpoint needs no barrier to keep its recomputation from being merged."""
    return jax.checkpoint(block, prevent_cse=False)


class Variant(NamedTuple):
    """What is done by hand to a step under `jax.jit`."""

    wrap: Callable[..., Any] = plain  # Around every block of the model.
    scan: bool = False
    microbatches: int = 1
    chunks: int | None = None

    def applies(self, case: Case) -> bool:
        """Whether this computes the same step, and differs from a simpler variant."""
        options = case.options()
        if self.scan and _like_layers(options) < 2:
            return False
        if self.chunks and "chunks" not in options:
            return False
        if self.chunks and (options.get("length", 0) < LONG_SEQUENCE or options.get("attention")):
            return False
        if self.microbatches > 1:
            return case.name in BATCH_AXIS and options["batch"] % self.microbatches == 0
        return True

    def rewritten(self, case: Case) -> Case:
        chunks = self.chunks and math.gcd(self.chunks, case.options()["length"])
        return case.changed(scan=self.scan, chunks=chunks)


def _like_layers(options: dict[str, Any]) -> int:
    if "sizes" in options:  # The first and the last layer have shapes of their own.
        return len(options["sizes"]) - 3
    return options["layers"] if "layers" in options else options["blocks"]


# Unrolled blocks that are not recomputed are fenced, since XLA's CPU back end fuses them badly.
JAX_VARIANTS = {
    "plain": Variant(),
    "fenced": Variant(fenced),
    "checkpoint": Variant(jax.checkpoint),
    "checkpoint_dots": Variant(partial(jax.checkpoint, policy=SAVE_MATMULS)),
    "scan": Variant(scan=True),
    "scan_checkpoint": Variant(in_scan, scan=True),
    "micro_4": Variant(fenced, microbatches=4),
    "micro_8": Variant(fenced, microbatches=8),
    "micro_8_checkpoint": Variant(jax.checkpoint, microbatches=8),
    "chunked": Variant(fenced, chunks=16),
    "chunked_32": Variant(chunks=32),
    "chunked_checkpoint": Variant(jax.checkpoint, chunks=16),
    "chunked_scan_checkpoint": Variant(in_scan, scan=True, chunks=32),
}


def accumulated(loss: Callable[..., jax.Array], count: int, axis: int) -> Callable[..., Any]:
    """As `jax.value_and_grad`, by the mean over microbatches, which are taken in a scan."""

    def value_and_grad(params: Any, batch: Any) -> tuple[jax.Array, Any]:
        def add(total: Any, microbatch: Any) -> tuple[Any, jax.Array]:
            value, grads = jax.value_and_grad(loss)(params, microbatch)
            return jax.tree.map(jnp.add, total, grads), value

        microbatches = jax.tree.map(lambda x: split_axis(x, count, axis), batch)
        total, values = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, params), microbatches)
        return values.mean(), jax.tree.map(lambda x: x / count, total)

    return value_and_grad


def train_step(
    loss: Callable[..., jax.Array],
    value_and_grad: Callable[..., Any],
    optimizer: optax.GradientTransformation = OPTIMIZER,
) -> Step:
    """The uncompiled step `(params, state, batch) -> (params, state, loss)`."""

    def step(params: Any, state: Any, batch: Any) -> tuple[Any, Any, jax.Array]:
        value, grads = value_and_grad(loss)(params, batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def jax_step(
    loss: Callable[..., jax.Array],
    variant: Variant,
    optimizer: optax.GradientTransformation = OPTIMIZER,
    *,
    batch_axis: int = 0,
    platform: str | None = None,
    **jit_options: Any,
) -> Any:
    """The jitted step, from the loss of a case that the variant has `rewritten`."""
    value_and_grad = jax.value_and_grad
    if variant.microbatches > 1:
        value_and_grad = partial(accumulated, count=variant.microbatches, axis=batch_axis)
    step = train_step(partial(loss, wrap=variant.wrap), value_and_grad, optimizer)
    if variant.wrap is not plain and (platform or jax.default_backend()) == "cpu":
        jit_options["compiler_options"] = KEEP_BARRIERS
    return jax.jit(step, donate_argnums=DONATED, **jit_options)


def anfgrad_step(
    loss: Callable[..., jax.Array],
    optimizer: optax.GradientTransformation = OPTIMIZER,
    **options: Any,
) -> Any:
    step = train_step(loss, ag.value_and_grad, optimizer)
    return ag.compile(step, donate_argnums=DONATED, **options)


def arguments(workload: Workload) -> tuple[Any, Any, Any]:
    return workload.params, OPTIMIZER.init(workload.params), workload.batch


def argument_shapes(
    workload: Workload, optimizer: optax.GradientTransformation = OPTIMIZER
) -> tuple[Any, Any, Any]:
    """For a workload from `shapes_of`."""
    return workload.params, jax.eval_shape(optimizer.init, workload.params), workload.batch


def tree_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


class JaxTrainer:
    """Feeds a compiled step its own results, as a training loop does."""

    def __init__(self, step: Step, args: tuple[Any, Any, Any]) -> None:
        self.step, self.args = step, jax.block_until_ready(args)
        self.input_bytes = tree_bytes(args)

    def run(self, steps: int) -> float:
        for _ in range(steps):
            params, state, loss = self.step(*self.args)
            self.args = params, state, self.args[2]
        jax.block_until_ready(self.args)
        return float(loss)

    def peak_bytes(self) -> int | None:
        (device,) = jax.tree.leaves(self.args)[0].devices()
        if device.platform == "cpu":
            return resident_peak(self)
        # JAX cannot reset this mark, so it also covers scratch memory used for autotuning.
        return device.memory_stats()["peak_bytes_in_use"]


def jax_trainer(case: Case, name: str) -> JaxTrainer:
    variant = JAX_VARIANTS[name]
    if variant.wrap is in_scan and "blocks" in case.options():
        variant = variant._replace(wrap=jax.checkpoint)  # Some of its blocks are outside any scan.
    workload = variant.rewritten(case).build()
    step = jax_step(workload.loss, variant, batch_axis=BATCH_AXIS.get(case.name, 0))
    return JaxTrainer(step, arguments(workload))


def anfgrad_trainer(case: Case, working_bytes: int | None = None) -> JaxTrainer:
    """With `working_bytes`, the budget is that much beyond the arguments."""
    workload = case.build()
    args = arguments(workload)
    budget = None if working_bytes is None else tree_bytes(args) + working_bytes
    return JaxTrainer(anfgrad_step(workload.loss, memory_budget=budget), args)


def matmul_trainer(case: Case) -> JaxTrainer:
    """Large products alone, with as many FLOPs as the step has as it is written."""
    workload, width, count = shapes_of(case.build), 1024, 32
    flops = anfgrad_step(workload.loss, fuse=False).explain(*argument_shapes(workload)).model_flops

    @partial(jax.jit, donate_argnums=DONATED)
    def step(x: jax.Array, w: jax.Array, _: None) -> tuple[Any, Any, jax.Array]:
        x = jax.lax.fori_loop(0, count, lambda _, x: x @ w @ w, x)
        return x, w, x[0, 0]

    rows = max(round(flops / (4 * width**2 * count)), 1)
    return JaxTrainer(step, (jnp.ones((rows, width)), jnp.eye(width), None))
