"""An attention whose length varies is still fused, and its padding has no weight."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import anfgrad as ag
from anfgrad.backend_xla.rewrites.attention.ceilings import ceilings
from anfgrad.ir.attention.tiling import tiling
from tests.support import varying
from tests.support.layers import accelerator, device

PAD = ag.Pad({"x": 1}, mask=None)
KEY = jax.random.key(0)


def plain(q, k, v, fill=None):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 2
    if fill:
        scores = jnp.where(
            jnp.tri(q.shape[1], k=-1 if fill > -np.inf else 0, dtype=bool), scores, fill
        )
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


SPELLINGS = {
    "plain": plain,
    "causal": partial(plain, fill=-np.inf),
    "a row that sees no key": partial(plain, fill=-1e30),
    "fixed queries": lambda q, k, v: plain(q[:, :32], k, v),
    "jax.nn": lambda q, k, v: jax.nn.dot_product_attention(
        q, k[:, :, :1], v[:, :, :1], is_causal=True
    ),
    "flax": partial(nn.dot_product_attention, dropout_rate=0.25, dropout_rng=KEY),
}


def fused(step, *args):
    return [found.op is not None for found in step.explain(*args)._program.optimised.attentions]


@pytest.mark.slow
@pytest.mark.parametrize("system", [ag, jax])
@pytest.mark.parametrize("name", SPELLINGS)
def test_it_is_fused_and_exact(name, system):
    def loss(w, x):
        q, k, v = jnp.split((x @ w).reshape(*x.shape[:2], 2, 12), 3, -1)
        return jnp.sin(SPELLINGS[name](q, k, v)).mean(1).sum()

    rng = np.random.default_rng(0)
    w = rng.normal(size=(4, 24)).astype(np.float32) / 2
    step = ag.compile(system.value_and_grad(loss, (0, 1)), pad=PAD)
    with device(chunk_bytes=2**12, smallest_chunk_bytes=2**10):
        for length in (300, 512):
            x = rng.normal(size=(2, length, 4)).astype(np.float32)
            varying.check(step, jax.jit(jax.value_and_grad(loss, (0, 1))), w, x)
        assert fused(step, w, x) == [True]


def test_padded_blocks_are_skipped():
    step = ag.compile(lambda x: plain(x, x, x), pad=ag.Pad({"x": 1}, [2048], mask=None))
    report = step.explain(jax.ShapeDtypeStruct((1, 512, 4, 8), np.float32))
    (found,) = report._program.optimised.attentions
    tiled = tiling(found.op, report._program.costs.target)
    operands = [jnp.full(type.shape, 512, type.dtype) for type in found.op.operands]
    is_run = ceilings(found.op, tiled.tile, operands) > np.finfo(np.float32).min
    # A sixteenth is real, and each padded row sees its first key.
    assert not tiled.bands and 1 / 16 <= is_run.mean() <= 1 / 4


def test_an_accelerator_s_plan_gives_the_same():
    def loss(x):
        return (plain(x, x, x, -np.inf) ** 2).sum()

    x = np.random.default_rng(0).normal(size=(1, 70, 2, 8)).astype(np.float32)
    step = ag.compile(ag.grad(loss), pad=PAD)
    with accelerator(chunk_bytes=2**12, smallest_chunk_bytes=2**10):
        varying.check(step, jax.jit(jax.grad(loss)), x)
        assert fused(step, x) == [True]
