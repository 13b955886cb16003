"""`find_nans` names the first operation whose NaN reaches a result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import anfgrad as ag
from tests.support.control_flow import marked_line

X = jnp.array([-1.0, 0.0, 2.0])


def first_of_two(x):
    y = jnp.log(x)  # here
    return (y + jnp.sqrt(x)).sum()


def after_an_unselected_one(x):
    dropped = jnp.sqrt(x)
    kept = jnp.log(1 - x)  # here
    return jnp.where(x >= 0, dropped + kept, 0).sum()


def beside_one_that_is_sliced_off(x):
    dropped = jnp.sqrt(x)
    kept = jnp.log(x)  # here
    return jnp.tanh(jnp.stack([dropped, kept]) @ jnp.ones((3, 2)))[1].sum()


def in_a_scan(x):
    def trip(total, row):
        return total + row, jnp.log(row)  # here

    return lax.scan(trip, 0.0, x)[1].sum()


def in_python_control_flow(x):
    while x.sum() > -3:
        x = x - 1
        if x[2] < 0.5:
            x = jnp.log(x - 1)  # here
    return x.sum()


def root_of_zero(x):
    y = jnp.sqrt(x * x)  # here
    return y.sum()


def root_in_a_scan(x):
    return lax.scan(lambda c, row: (c + jnp.sqrt(row * row), None), 0.0, x)[0]  # here


def root_in_a_while(x):
    while x[2] > 1:
        x = jnp.sqrt(x * x) / 2  # here
    return x.sum()


def norm_of_zero(x):
    return jnp.linalg.norm(x - x)  # here


def in_a_custom_rule_of_a_library(x):
    jax.scipy.special.logit(x)
    return jax.scipy.special.logit(x).sum()  # here


def message_of(fn, *args):
    with pytest.raises(FloatingPointError) as caught:
        ag.compile(fn, find_nans=True)(*args)
    return str(caught.value)


@pytest.mark.parametrize(
    "f",
    [
        first_of_two,
        after_an_unselected_one,
        in_a_scan,
        in_python_control_flow,
        in_a_custom_rule_of_a_library,
    ],
)
def test_forward(f):
    message = message_of(ag.value_and_grad(f), X)
    assert message.startswith(f"{marked_line(f)}: in the forward pass, `log` made a NaN")


@pytest.mark.parametrize("mark", [lambda f: f, ag.cell, ag.recompute])
@pytest.mark.parametrize("f", [root_of_zero, root_in_a_scan, root_in_a_while, norm_of_zero])
def test_backward(f, mark):
    assert np.isfinite(f(X))
    message = message_of(ag.value_and_grad(mark(f)), X)
    assert message.startswith(f"{marked_line(f)}: in the backward pass")


def test_message_gives_the_element_and_its_operands():
    assert message_of(first_of_two, X).endswith("at index [0] of [3], from -1.0.")
    assert "backward pass of `mul`, `mul` made a NaN" in message_of(ag.grad(root_of_zero), X)


def test_nan_that_a_slice_drops_matters_only_to_the_gradient():
    f = beside_one_that_is_sliced_off
    assert message_of(f, X).startswith(f"{marked_line(f)}: in the forward pass, `log`")
    assert "in the forward pass, `sqrt`" in message_of(ag.grad(f), X)


def test_backward_pass_of_jax_grad():
    message = message_of(jax.grad(root_of_zero), X)
    assert message.startswith(f"{marked_line(root_of_zero)}: in the backward pass")


def test_nan_that_was_passed_in():
    bad = X.at[1].set(jnp.nan)
    assert "`sin` reads a NaN that no operation made" in message_of(jnp.sin, bad)
    assert "returned as it is" in message_of(lambda x: x, bad)


def test_no_error_unless_a_result_has_one():
    def f(x, key):
        noise = jax.random.normal(key, x.shape, jnp.bfloat16)
        return (jnp.where(x > 0, jnp.log(x), 0) * noise + jax.nn.relu(x)).sum()

    key = jax.random.key(0)
    found = ag.compile(ag.value_and_grad(f), find_nans=True)(X, key)
    for pair in zip(found, ag.compile(ag.value_and_grad(f))(X, key)):
        assert_allclose(*pair, rtol=1e-2)


def test_parameters_keep_their_values_and_prints_run_once(capsys):
    weight = ag.Parameter(X)

    def step():
        ag.print("stepping")
        weight.assign(jnp.log(weight.value))

    assert "`log` made a NaN" in message_of(step)
    jax.effects_barrier()
    assert (weight.value.tolist(), capsys.readouterr().out) == (X.tolist(), "stepping\n")
