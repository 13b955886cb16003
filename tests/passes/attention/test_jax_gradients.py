"""A backward pass from `jax.grad` is replaced only where it is the plain derivative."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from tests.support import attention
from tests.support.attention import SPELLINGS, agree, arguments, in_tiles
from tests.support.layers import accelerator


def with_gradient(change):
    rule = jax.custom_vjp(lambda x: x)
    rule.defvjp(lambda x: (x, None), lambda _, ct: (change(ct),))
    return rule


@pytest.mark.parametrize(
    "name",
    [
        "dropout",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("padded", "keys_first", "cross", "shared_queries", "library_causal")
        ),
    ],
)
def test_the_plain_derivative_is_fused(name):
    with in_tiles():
        (outcome,) = agree(SPELLINGS[name], arguments(11), system=jax)
    assert outcome.startswith("fused")


@pytest.mark.slow
def test_a_checkpoint_s_second_run_is_fused_too():
    def fn(*args):
        return jax.checkpoint(lambda *args: jnp.sin(attention.padded(*args)))(*args)

    with in_tiles():
        found = agree(fn, arguments(8), system=jax)
    assert found and all(outcome.startswith("fused") for outcome in found)


@pytest.mark.slow
def test_the_kernel_takes_it():
    def fn(q, k, v, extra):
        scores = jnp.where(attention.both_real(extra), attention.scores(q, k).astype("f4"), -1e30)
        return attention.mix(jax.nn.softmax(scores).astype(v.dtype), v)

    with accelerator():
        (outcome,) = agree(fn, arguments(8, jnp.bfloat16), 0.08, system=jax)
    assert outcome.startswith("fused by")


RULES = {
    "scaled": with_gradient(lambda ct: 2 * ct),
    "clipped": with_gradient(lambda ct: jnp.clip(ct, -0.01, 0.01)),
    "raised": with_gradient(lambda ct: ct + 0.1),
    "masked": with_gradient(jnp.triu),
    "transposed": with_gradient(lambda ct: ct.mT),
    "in 8 bits": with_gradient(lambda ct: ct.astype(jnp.float8_e5m2).astype(ct.dtype)),
    "straight through": lambda x: x + lax.stop_gradient(0.5 * x),
}


@pytest.mark.slow
@pytest.mark.parametrize("of_scores", [True, False])
@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_a_rule_of_the_user_s_is_kept(rule, of_scores):
    def fn(q, k, v, _):
        scores = attention.scores(q, k)
        weights = jax.nn.softmax(rule(scores)) if of_scores else rule(jax.nn.softmax(scores))
        return attention.mix(weights, v)

    with in_tiles():
        (outcome,) = agree(fn, arguments(8), system=jax)
    assert outcome.startswith("not fused")
