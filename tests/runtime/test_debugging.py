"""`jax_debug_nans` and `jax_debug_infs` raise what they do under `jax.jit`."""

import jax
import jax.numpy as jnp
import pytest

import anfgrad as ag
from tests.support.budgets import layers, rows, stack
from tests.support.layers import cheap_launches


def test_a_nan_is_traced_to_its_line_and_state_is_kept():
    total = ag.Parameter(jnp.zeros(3))
    step = ag.compile(lambda x: total.assign_add(jnp.log(x)))
    with jax.debug_nans(True):
        step(jnp.full(3, jnp.e))
        with pytest.raises(FloatingPointError, match=r"test_debugging.py:\d+: .*`log` made a NaN"):
            step(-jnp.ones(3))
    assert total.value.tolist() == pytest.approx([1, 1, 1])


@pytest.mark.parametrize("fn", [ag.compile(jnp.log), ag.grad(jnp.sqrt)])
def test_an_infinity_is_raised_only_when_it_is_asked_for(fn):
    with jax.debug_nans(True):
        assert jnp.isinf(fn(0.0))
    with jax.debug_infs(True), pytest.raises(FloatingPointError, match=r"invalid value \(inf\)"):
        fn(0.0)


def test_a_nan_between_launches_that_reaches_no_result_is_not_raised():
    step = ag.compile(lambda *args: jnp.nan_to_num(ag.value_and_grad(stack, 1)(*args)[1]))
    args = layers(8), rows() * jnp.nan
    with cheap_launches(), jax.debug_nans(True):
        assert not step(*args).any()
        assert len(step.explain(*args).launches) > 8
