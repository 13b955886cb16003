"""What the rules cost: which values they keep from the forward pass, and what work they add."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from anfgrad.ad.rules import RULES

X = np.ones((3, 4), np.float32)


def trace_pullback(fn, args, operand):
    """One pullback of the last primitive that `fn` applies, as a jaxpr of (ct, out, *operands)."""
    equation = jax.make_jaxpr(fn)(*args).eqns[-1]
    pullback = RULES[equation.primitive].pullback_for(operand)
    types = [value.aval for value in (*equation.outvars, *equation.outvars, *equation.invars)]
    return jax.make_jaxpr(lambda *values: pullback(*values, **equation.params))(*types).jaxpr


@pytest.mark.parametrize(
    ("fn", "args", "operand", "expected"),
    [
        *[(fn, [X], 0, {"out"}) for fn in (lax.exp, lax.tanh, lax.logistic, lax.sqrt, lax.rsqrt)],
        (lax.select, [X > 0, X, X], 1, {0}),
        (lax.mul, [X, X], 0, {1}),
        (lax.dot, [X, X.T], 1, {0}),
        (lambda x: x[jnp.array([0, 2])], [X], 0, {1}),
        (lambda x: lax.dynamic_update_slice(x, x[:1], (1, 0)), [X], 0, {2, 3}),
        (lambda x: lax.pad(x, 0.0, [(1, 1, 1)] * 2), [X], 1, set()),
        (lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 2), (1, 1), "SAME"), [X], 0, set()),
        (lambda x: x[1:], [X], 0, set()),
        (jnp.sum, [X], 0, set()),
    ],
)
def test_residuals(fn, args, operand, expected):
    jaxpr = trace_pullback(fn, args, operand)
    used = {id(value) for equation in jaxpr.eqns for value in equation.invars}
    used.update(map(id, jaxpr.outvars))
    _, out, *operands = jaxpr.invars
    candidates = [("out", out), *enumerate(operands)]
    assert {name for name, value in candidates if id(value) in used} == expected


@pytest.mark.parametrize("operand", [0, 1])
@pytest.mark.parametrize(
    ("x_shape", "y_shape", "numbers"),
    [
        ((2, 3, 4), (4, 5), (((2,), (0,)), ((), ()))),
        ((2, 3, 4), (5, 4), (((2,), (1,)), ((), ()))),
        ((2, 4, 3), (2, 4, 5), (((1,), (1,)), ((0,), (0,)))),
    ],
)
def test_a_matmul_pulls_back_through_one_matmul_alone(x_shape, y_shape, numbers, operand):
    args = [np.ones(x_shape, np.float32), np.ones(y_shape, np.float32)]
    jaxpr = trace_pullback(lambda x, y: lax.dot_general(x, y, numbers), args, operand)
    assert [equation.primitive for equation in jaxpr.eqns] == [lax.dot_general_p]
