"""One AdamW training step of a workload: under anfgrad, and under JAX, plain and tuned by hand."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import optax

import anfgrad as ag
from benchmarks.command import Case
from benchmarks.measure import resident_peak
from benchmarks.workloads import Workload, plain

LEARNING_RATE, WEIGHT_DECAY = 1e-3, 1e-4
OPTIMIZER = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
# Without this, JAX 0.10 on a CPU removes barriers, and so merges any recomputation away.
KEEP_BARRIERS = {"xla_disable_hlo_passes": "cse_barrier_expander"}

Step = Callable[..., tuple[Any, Any, jax.Array]]


def fenced(block: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: jax.lax.optimization_barrier(block(*args))


# What each variant of JAX wraps around every block of the model.
JAX_VARIANTS = {"plain": plain, "fenced": fenced, "checkpoint": jax.checkpoint}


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


def arguments(workload: Workload) -> tuple[Any, Any, Any]:
    return workload.params, OPTIMIZER.init(workload.params), workload.batch


def tree_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


class JaxTrainer:
    """Feeds a compiled step its own results, as a training loop does."""

    def __init__(self, step: Step, args: tuple[Any, Any, Any]) -> None:
        self.step, self.args = step, jax.block_until_ready(args)
        self.input_bytes, self.output_bytes = tree_bytes(args), tree_bytes(args[:2])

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


def jax_trainer(case: Case, variant: str) -> JaxTrainer:
    workload = case.build()
    step = train_step(partial(workload.loss, wrap=JAX_VARIANTS[variant]), jax.value_and_grad)
    keep = variant != "plain" and jax.default_backend() == "cpu"
    options = KEEP_BARRIERS if keep else None
    return JaxTrainer(jax.jit(step, compiler_options=options), arguments(workload))


def anfgrad_trainer(case: Case, working_bytes: int | None = None) -> JaxTrainer:
    """With `working_bytes`, the budget is that much beyond the arguments and the outputs."""
    workload = case.build()
    args = arguments(workload)
    budget = None if working_bytes is None else tree_bytes((args, args[:2])) + working_bytes
    step = train_step(workload.loss, ag.value_and_grad)
    return JaxTrainer(ag.compile(step, memory_budget=budget), args)
