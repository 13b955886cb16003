"""A program that is too large or too deep is refused, with its line, before it is compiled."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from numpy.testing import assert_allclose

import anfgrad as ag
from anfgrad.ir import limits
from tests.support.control_flow import marked_line


def in_scan(f):
    return lambda x: lax.scan(lambda x, _: (f(0.99 * x), None), x, length=1)[0]  # here


def in_cond(f):
    return lambda x: lax.cond(x > 0, f, jnp.cos, 0.99 * x)  # here


def in_cell(f):
    return lambda x: ag.cell(f)(0.99 * x)  # here


def twice(f):
    return jax.jit(lambda x: f(f(x)))  # here


def nested(wrap, depth):
    return lax.sin if depth == 0 else wrap(nested(wrap, depth - 1))


@pytest.mark.parametrize("wrap", [in_scan, in_cell])
def test_the_deepest_nesting_compiles(wrap):
    depth = limits.MOST_NESTING - 1  # The gradient is a level too.
    slope = ag.compile(ag.grad(nested(wrap, depth)))(1.0)
    assert_allclose(slope, 0.99**depth * jnp.cos(0.99**depth), rtol=1e-5)


@pytest.mark.parametrize("wrap", [in_scan, in_cond, in_cell])
@pytest.mark.parametrize("depth", [limits.MOST_NESTING + 1, 300])
def test_deeper_nesting_is_refused(wrap, depth):
    with pytest.raises(ag.CompileError, match="nest") as caught:
        ag.compile(nested(wrap, depth))(1.0)
    assert caught.value.where == marked_line(wrap)


def test_a_billion_operations_are_refused_before_they_are_inlined():
    with pytest.raises(ag.CompileError, match="limit of 1,000,000 operations") as caught:
        ag.compile(nested(twice, 30))(1.0)
    assert caught.value.where == marked_line(twice)


def test_an_unrolled_loop_is_refused_and_the_advice_works(monkeypatch):
    monkeypatch.setattr(limits, "MOST_OPERATIONS", 100)

    def count(x, trips):
        for _ in range(trips):
            x = lax.add(x, 1.0)  # here
        return x

    with pytest.raises(ag.CompileError, match="pass its count as an array") as caught:
        ag.compile(ag.grad(count), static_argnums=1)(0.0, 200)
    assert caught.value.where == marked_line(count)
    assert ag.compile(ag.value_and_grad(count))(0.0, 200) == (200, 1)
