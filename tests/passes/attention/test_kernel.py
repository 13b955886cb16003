"""What is handed to cuDNN. Without a GPU, `implementation="xla"` stands in for it."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import anfgrad as ag
from tests.support import attention
from tests.support.attention import BY_KERNEL, SPELLINGS, arguments, outcomes, trained
from tests.support.layers import accelerator, assert_close

WITH_MASKS = ["window", "prefix", "first_row_sees_nothing", "padded", "documents", "keys_first"]
WITH_MASKS += ["padded_by_addition"]
WITH_MASKS += ["heads_merged_with_examples", "grouped_by_repeat", "grouped_by_broadcasting"]
REFUSED = {
    "dropout": "no such dropout",
    "soft_cap": "only scales and masks",
    "learned_bias": "no bias or weak mask",
    "weakly_masked": "no bias or weak mask",
    "filled_with_zeros": "no bias or weak mask",
    "cross": "heads of one size",
    "shared_queries": "only heads share",
}


def outcome_of(name, args, target):
    """The oracle computes in float32, from the same narrow arguments."""
    wide = jax.tree.map(lambda x: x.astype(np.float32) if x.dtype == jnp.bfloat16 else x, args)
    expected = jax.jit(trained(SPELLINGS[name], jax))(*wide)
    with target:
        step = ag.compile(trained(SPELLINGS[name], ag))
        found = jax.tree.map(lambda x: x.astype(np.float32), step(*args))
        assert_close(found, expected, 0.08)
        (outcome,) = outcomes(step.explain(*args))
    return outcome


def gpu():
    return contextlib.nullcontext() if jax.default_backend() == "gpu" else accelerator()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=() if x == "padded" else pytest.mark.slow)
        for x in BY_KERNEL + WITH_MASKS
    ],
)
def test_the_kernel_gives_what_the_user_wrote(name):
    assert outcome_of(name, arguments(16, jnp.bfloat16), gpu()).startswith("fused by")


@pytest.mark.slow
@pytest.mark.parametrize("name", REFUSED)
def test_the_report_says_what_the_kernel_lacks(name):
    with gpu():
        step = ag.compile(trained(SPELLINGS[name], ag))
        (outcome,) = outcomes(step.explain(*arguments(16, jnp.bfloat16)))
    assert REFUSED[name] in outcome and "fused by" not in outcome


@pytest.mark.slow
@pytest.mark.parametrize("fill", [-1e30, -np.inf])
def test_a_row_with_no_visible_key_means_what_it_did(fill):
    q, k, v, _, data = arguments(16, jnp.bfloat16)
    fn = lambda q, k, v: attention.masked(q, k, v, attention.both_real(data), fill)
    with gpu():
        found, expected = (x(fn)(q, k, v).astype(np.float32) for x in (ag.compile, jax.jit))
    np.testing.assert_allclose(found, expected, atol=0.05)


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() == "gpu", reason="cuDNN would compile")
def test_a_kernel_that_does_not_compile_is_left_out():
    """Without the library JAX refuses to trace it, and with the library, to lower it for a CPU."""
    target = accelerator(attention_kernel="cudnn", chunk_bytes=4096, smallest_chunk_bytes=64)
    assert outcome_of("with_casts", arguments(16, jnp.bfloat16), target).startswith("fused block")
