"""Whole training steps against `jax.jit`, on an accelerator if one is the default device.

On a CPU they are planned as for an H100, so that those paths give numbers too.
"""

import contextlib

import jax
import jax.numpy as jnp
import optax
import pytest

import anfgrad as ag
from benchmarks.command import Case
from benchmarks.variants import train_step
from tests.support.layers import accelerator, assert_close

SIZES = {"layers": 3, "width": 16, "heads": 2, "kv_heads": 1, "hidden": 32, "vocab": 64}
SIZES |= {"length": 16, "batch": 4, "blocks": 2, "widths": (4,)}
OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(1.0, momentum=0.9))
# Each is run on an accelerator. These are the ones that a CPU has time for.
ON_A_CPU = {("llama_1b", None), ("gpt", 0.8), ("lstm", 0.8)}


@pytest.mark.slow
@pytest.mark.parametrize("share", [None, 0.8])
@pytest.mark.parametrize("name", ["gpt", "llama_1b", "resnet", "lstm"])
def test_two_donated_steps_change_the_weights_as_jax_does(name, share):
    is_cpu = jax.default_backend() == "cpu"
    if is_cpu and (name, share) not in ON_A_CPU:
        pytest.skip("needs an accelerator")
    sizes = SIZES | {"length": 64, "batch": 16} if share else SIZES
    loss, params, batch = Case(name, sizes).build()
    args = params, OPTIMIZER.init(params), batch

    def changes(step):
        *state, _ = jax.tree.map(jnp.copy, args)
        for _ in range(2):
            *state, _ = step(*state, batch)
        return jnp.concatenate(
            jax.tree.leaves(jax.tree.map(lambda a, b: (a - b).ravel(), state[0], params))
        )

    def ours(budget):
        step = train_step(loss, ag.value_and_grad, OPTIMIZER)
        return ag.compile(step, donate_argnums=(0, 1), memory_budget=budget)

    as_h100 = accelerator(launch_seconds=2e-5) if is_cpu else contextlib.nullcontext()
    with as_h100, jax.default_matmul_precision("highest"):
        step = ours(None)
        if share:
            step = ours(budget := int(share * step.explain(*args).peak_bytes))
            assert step.explain(*args).peak_bytes <= budget
        expected = changes(jax.jit(train_step(loss, jax.value_and_grad, OPTIMIZER)))
        assert_close(changes(step), expected, 0.05 if name == "llama_1b" else 1e-3)
