"""The rules at ties, kinks and singular points, in 16 bits, and on empty arrays."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import anfgrad as ag
from tests.support.gradient_check import check_gradients
from tests.support.gradient_check import random_array as array

TIED = np.array([[1.0, 3.0, 3.0, 0.0], [3.0, 3.0, 0.0, 0.0]])
AROUND_ZERO = np.array([-1.0, -0.0, 0.0, 2.0])


def max_pool(x):
    return lax.reduce_window(x, -np.inf, lax.max, (2, 2), (1, 1), "SAME")


def sum_pool(x):
    return lax.reduce_window(x, 0.0, lax.add, (2, 2), (1, 1), "SAME")


def conv(image, kernel, **options):
    return lax.conv_general_dilated(image, kernel, (1,), [(1, 1)], **options)


def test_ties_and_kinks_follow_jax():
    low, x, high = (axis.ravel() for axis in np.meshgrid(*[np.arange(3.0)] * 3))
    cases = {
        "max": (lax.max, TIED[0], TIED[1]),
        "min": (lax.min, TIED[0], TIED[1]),
        "max with NaN": (lambda x, y: jnp.nan_to_num(lax.max(x, y)), np.nan, 1.0),
        "clamp, in every order": (lax.clamp, low, x, high),
        "abs": (lax.abs, AROUND_ZERO),
        "complex abs": (lax.abs, AROUND_ZERO.astype(complex)),
        "reduce_max": (partial(jnp.max, axis=1), TIED),
        "reduce_max with NaN": (lambda x: jnp.nan_to_num(x.max()), np.array([1.0, np.nan])),
        "reduce_min": (jnp.min, TIED),
        "max pool": (max_pool, TIED),
        "min pool": (lambda x: lax.reduce_window(x, np.inf, lax.min, (2, 2), (1, 1), "SAME"), TIED),
        "pow of zero": (lax.pow, np.zeros(3), np.array([1.0, 2.0, 3.0])),
        "rem on a multiple": (lax.rem, np.array([-4.0, 0.0, 4.0]), np.array([2.0, 2.0, -2.0])),
        "gather out of bounds": (lambda x: x[np.array([1, 9, -9])], AROUND_ZERO),
    }
    check_gradients(cases, finite_differences=False)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_a_polynomial_has_its_coefficients_as_derivatives_at_zero(dtype):
    def polynomial(t):
        return jnp.dot(jnp.array([7.0, -2.0, 5.0]), t ** np.arange(3, dtype=dtype))

    assert ag.grad(polynomial)(0.0) == -2.0
    assert ag.grad(ag.grad(polynomial))(0.0) == 10.0


@pytest.mark.parametrize("mode", ["clip", "fill"])
@pytest.mark.parametrize(("axis", "dtype"), [(0, np.int32), (1, np.uint8), (2, np.int8)])
def test_one_label_of_each_row_has_jax_s_gradient_in_or_out_of_bounds(axis, dtype, mode):
    x = np.moveaxis(array(2, 3, 300, dtype=np.float32), -1, axis)
    labels = np.expand_dims(np.array([[0, 5, -1], [127, 400, -400]]).astype(dtype), axis)
    weights = np.expand_dims(np.array([[1, 2, 3], [np.inf, 5, 6]], np.float32), axis)
    loss = lambda x: (jnp.take_along_axis(x, labels, axis, mode, fill_value=0) * weights).sum()
    step = ag.compile(ag.grad(loss))
    np.testing.assert_array_equal(step(x), jax.grad(loss)(x))
    assert "scatter" not in step.explain(x).ir()


def test_more_ties_than_float16_can_count_still_share():
    gradient = ag.grad(lambda x: 1024 * jnp.max(x))(jnp.zeros(2**17, jnp.float16))
    np.testing.assert_array_equal(gradient, 2.0**-7)


def test_a_divisor_has_a_finite_gradient_when_the_quotient_overflows():
    x, y = np.float16(1000), np.float16(0.01)
    assert ag.grad(lambda y: jnp.exp(-x / y))(y) == 0


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_gradients_keep_their_dtype(dtype):
    half = partial(array, dtype=dtype)
    x, positive, matrix = half(4), half(4, low=0.5, high=2.0), half(4, 3)
    to_float32 = {"preferred_element_type": jnp.float32}
    cases = {
        "arithmetic": (lambda x, y: x / y + y**x + x**3, x, positive),
        "transcendental": (lambda x, y: lax.tanh(x) + lax.erf(x) + lax.rsqrt(y), x, positive),
        "max": (lambda x: jnp.maximum(x, 0) + jnp.max(x), x),
        "widening cast": (lambda x: x.astype(jnp.float32), x),
        "widening mul": (partial(lax.mul, out_dtype=jnp.float32), x, positive),
        "widening dot": (partial(lax.dot, **to_float32), x, matrix),
        "mixed dot": (lax.dot, array(4, dtype=np.float32), matrix),
        "widening conv": (partial(conv, **to_float32), half(1, 2, 4), half(2, 2, 2)),
        "pools": (lambda x: max_pool(x) + sum_pool(x), matrix),
        "gather": (lambda x: x[np.array([1, 1, 3])], matrix),
    }
    check_gradients(cases, order=1, finite_differences=False)


def test_empty_arrays():
    empty, no_indices = array(0, 3), np.zeros(0, int)
    cases = {
        "broadcast": (lax.mul, empty, array(1, 3)),
        "reductions": (lambda x: (x.sum(0), x.prod(0), x.max(1), x.cumsum(0)), empty),
        "dot": (lambda x, y: (x.T @ x, x @ y), empty, array(3, 2)),
        "conv of no images": (conv, array(0, 2, 4), array(1, 2, 2)),
        "conv of padding alone": (conv, array(1, 2, 0), array(1, 2, 2)),
        "pool": (sum_pool, empty),
        "concatenate": (lambda *xs: lax.concatenate(xs, 0), empty, array(2, 3)),
        "pad": (lambda x, v: lax.pad(x, v, [(1, 1, 2), (0, 0, 0)]), empty, array()),
        "tile": (lambda x: lax.tile(x, (0,)), array(3)),
        "slice": (lambda x: lax.slice(x, (1,), (1,), (2,)), array(3)),
        "gather": (lambda x: x[no_indices], array(3)),
        "scatter-add": (lambda x, u: x.at[no_indices].add(u), array(2, 3), empty),
    }
    check_gradients(cases, against_jax=False)


def test_the_check_notices_a_wrong_derivative():
    @jax.custom_jvp
    def wrong_sin(x):
        return jnp.sin(x)

    wrong_sin.defjvps(lambda tangent, out, x: tangent * lax.stop_gradient(jnp.cos(x)))
    with pytest.raises(AssertionError, match="derivative 2 differs from finite differences"):
        check_gradients({"wrong_sin": (wrong_sin, array(2))})
