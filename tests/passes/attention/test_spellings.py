"""Each spelling of attention is fused and gives JAX's numbers. Each near miss is left alone."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import anfgrad as ag
from tests.support import attention
from tests.support.attention import NEAR_MISSES, SPELLINGS, agree, arguments, in_tiles, outcomes
from tests.support.layers import assert_close, normal

QUICK = {"padded", "learned_bias", "dropout", "grouped_by_broadcasting", "plus_one", "masked_sum"}


def cases(names):
    return [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in names]


@pytest.mark.parametrize("name", cases(SPELLINGS))
def test_a_spelling_is_fused(name):
    with in_tiles():
        (outcome,) = agree(SPELLINGS[name], arguments(11))  # Its last tiles overlap.
    assert outcome.startswith("fused blockwise")


@pytest.mark.parametrize("name", cases(["window", "prefix", "first_row_sees_nothing", "dropout"]))
def test_an_accelerator_s_fixed_schedule_gives_the_same(name):
    with in_tiles(at_run_time=False):
        (outcome,) = agree(SPELLINGS[name], arguments(11))
    assert (" 0% of blocks" in outcome) == (name == "first_row_sees_nothing")


@pytest.mark.parametrize("name", cases(NEAR_MISSES))
def test_a_near_miss_is_left_alone(name):
    with in_tiles():
        found = agree(NEAR_MISSES[name], arguments(8))
    assert all(outcome.startswith("not fused: ") for outcome in found)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", ["with_casts", "causal_by_addition", "soft_cap"])
def test_narrow_types_round_as_they_would(name, dtype):
    with in_tiles():
        (outcome,) = agree(SPELLINGS[name], arguments(8, dtype), 8 * float(jnp.finfo(dtype).eps))
    assert outcome.startswith("fused")


@pytest.mark.slow
def test_float64_stays_float64():
    with in_tiles(), jax.enable_x64(True):
        (outcome,) = agree(attention.dropout, arguments(8, np.float64), 1e-12)
    assert outcome.startswith("fused")


def linen_layer(x, mask, key):
    layer = nn.MultiHeadDotProductAttention(2, dropout_rate=0.2, deterministic=False)
    weights = layer.init(key, x)
    return weights, lambda w: layer.apply(w, x, mask=mask, rngs={"dropout": key})


def nnx_layer(x, mask, key):
    layer = nnx.MultiHeadAttention(2, x.shape[-1], decode=False, rngs=nnx.Rngs(0))
    structure, weights = nnx.split(layer)
    return weights, lambda w: nnx.merge(structure, w)(x, mask=mask)


def equinox_layer(x, mask, key):
    layer = eqx.nn.MultiheadAttention(2, x.shape[-1], dropout_p=0.2, key=key)
    weights, rest = eqx.partition(layer, eqx.is_array)
    one = lambda w, x, key: eqx.combine(w, rest)(x, x, x, mask, key=key)
    return weights, lambda w: jax.vmap(one, (None, 0, 0))(w, x, jax.random.split(key, len(x)))


@pytest.mark.slow
@pytest.mark.parametrize("build", [linen_layer, nnx_layer, equinox_layer])
def test_the_libraries_layers_are_fused(build):
    weights, run = build(3 * normal(0, 3, 10, 8), np.tri(10, dtype=bool), jax.random.key(0))
    loss = lambda w: jnp.sin(run(w)).sum()
    flat = lambda tree: jnp.concatenate([x.ravel() for x in jax.tree.leaves(tree)])
    with in_tiles():
        step = ag.compile(ag.value_and_grad(loss))
        assert_close(flat(step(weights)), flat(jax.jit(jax.value_and_grad(loss))(weights)))
        (outcome,) = outcomes(step.explain(weights))
    assert outcome.startswith("fused") and " 0%" not in outcome


@pytest.mark.slow
def test_a_nan_that_the_user_s_code_makes_stays():
    q, k, v, _, data = arguments(8)

    def both(q, k, v):
        empty_rows = attention.masked(q, k, v, attention.both_real(data), -np.inf)
        return empty_rows, attention.unshifted(q.at[0, 5].mul(1e3), k, v, data)

    with in_tiles():
        step = ag.compile(both)
        for found, expected in zip(step(q, k, v), jax.jit(both)(q, k, v), strict=True):
            assert 0 < np.isnan(expected).mean() < 1
            np.testing.assert_allclose(found, expected, atol=1e-5)
        assert all(x.startswith("fused") for x in outcomes(step.explain(q, k, v)))


@pytest.mark.slow
def test_an_unselected_nan_stays_out_of_a_bias_s_gradient():
    q, k, v, learned, _ = arguments(8)

    def loss(slope, logarithm):
        bias = jnp.where(attention.distance(q) > 0, slope * logarithm(attention.distance(q)), 0)
        return jnp.sin(attention.mix(jax.nn.softmax(attention.scores(q, k) + bias), v)).sum()

    with in_tiles():
        found = ag.compile(lambda x: ag.grad(loss)(x, jnp.log))(learned["gate"][0])
    assert_close(found, jax.grad(loss)(learned["gate"][0], lambda x: jnp.log(jnp.maximum(x, 1))))
