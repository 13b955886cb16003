"""Users' own rules, `stop_gradient`, and kernels that bring their own derivatives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.experimental import pallas
from numpy.testing import assert_allclose

import anfgrad as ag
from tests.support.gradient_check import check_gradient, check_gradients, random_array

X = random_array(3)


def with_backward(rule):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, ct: (rule(ct),))
    return identity


# Each rule is wrong on purpose, so that ignoring it shows.
@jax.custom_jvp
def steep(x):
    return jnp.sin(x)


steep.defjvp(lambda primals, tangents: (steep(*primals), 3 * steep(*primals) * tangents[0]))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def pair(scale, x, index):
    return {"product": x * x[index], "sum": x.sum(), "index": index}


pair.defvjp(
    lambda scale, x, index: (pair(scale, x, index), x),
    lambda scale, x, ct: (scale * ct["product"] * x + ct["sum"], None),
)


def test_rules_are_honoured_everywhere_to_second_order():
    cases = {
        "jvp": steep,
        "vjp": lambda x: pair(5.0, x, 1),
        "one output": lambda x: pair(5.0, x, 1)["sum"],
        "cond": lambda x: lax.cond(x[0] < 9, steep, jnp.cos, x),
        "checkpoint": jax.checkpoint(lambda x: steep(steep(x))),
        "vmap": jax.vmap(steep),
        "equal values, other rules": lambda x: (
            with_backward(lambda ct: 2 * ct)(x) * with_backward(lambda ct: -ct)(x) + x
        ),
        "stop_gradient": lambda x: x * lax.stop_gradient(jnp.sin(x)) + x**3,
        "stopped carry": lambda x: lax.scan(lambda c, r: (lax.stop_gradient(c) * r, c), x, x),
        "relu at its kink": lambda x: jax.nn.relu(x - X),
    }
    check_gradients({name: (fn, X) for name, fn in cases.items()}, finite_differences=False)


def test_rule_within_scan_is_honoured_to_second_order():
    """JAX's own scan forgets the rule after the first order, so the oracle is unrolled."""
    looped = lambda x: lax.scan(lambda y, _: (steep(y * x), None), x, length=2)[0]
    expected = jax.jit(jax.grad(jax.grad(lambda x: steep(steep(x * x) * x))))(0.8)
    assert_allclose(ag.compile(ag.grad(ag.grad(looped)))(0.8), expected, rtol=1e-5)


def test_rule_within_while():
    double = with_backward(lambda ct: 2 * ct)
    loop = lambda x, n: lax.fori_loop(0, n, lambda _, y: double(y), x)
    assert ag.compile(ag.grad(loop))(1.0, 5) == 32


@pytest.mark.parametrize("outer", [lambda f: f, ag.compile, jax.jit], ids=["eager", "ours", "jit"])
def test_rule_closes_over_an_outer_tracer(outer):
    def slope(x, limit):
        clipped = with_backward(lambda ct: jnp.clip(ct, -limit, limit))
        return ag.grad(lambda x: 10 * clipped(x))(x)

    run = outer(slope)
    assert [run(1.0, jnp.float32(limit)) for limit in (2, 3)] == [2, 3]


def test_function_closes_over_an_outer_tracer():
    def slope(x, scale):
        scaled = jax.custom_jvp(lambda x: x * scale)
        scaled.defjvps(lambda t, out, x: 2 * scale * t)
        return ag.grad(scaled)(x)

    assert ag.compile(slope)(1.0, 4.0) == 8


def test_rule_is_not_read_again_when_an_operand_turns_out_to_be_constant():
    scale = [1.0]
    product = jax.custom_vjp(jnp.multiply)
    product.defvjp(
        lambda *xs: (xs[0] * xs[1], xs[::-1]), lambda xs, ct: tuple(scale[0] * ct * x for x in xs)
    )

    def step(x):
        slope = ag.grad(lambda x: product(x, jnp.where(True, 2.0, x)))(x)
        scale[0] = 100.0
        return slope

    assert ag.compile(step)(3.0) == 2


def test_rule_that_gives_no_tangent_is_still_replaced_by_its_forward_pass():
    product = jax.custom_jvp(jnp.multiply)
    product.defjvp(lambda xs, tangents: (xs[0] * xs[1], tangents[0] * xs[1]))
    loss = lambda x: product(2.0, x) * x
    assert ag.compile(ag.grad(ag.grad(loss)))(3.0) == jax.grad(jax.grad(loss))(3.0) == 2


def test_eager_gradient_sees_a_changed_rule():
    scale = np.ones(3, np.float32)
    f = lambda x: with_backward(lambda ct: ct * scale * factor)(x).sum()
    for factor in (2.0, 3.0):
        for entry in (1.0, 5.0):
            scale[:] = entry
            assert_allclose(ag.grad(f)(jnp.ones(3)), factor * entry)


def test_rule_is_read_when_the_gradient_is_taken():
    def slopes(x):
        found = []
        for scale in (2.0, 3.0):
            scaled = jax.custom_vjp(lambda x: (x, x))
            scaled.defvjp(lambda x: ((x, x), None), lambda _, cts: (scale * cts[0] + cts[1],))
            found.append(ag.grad(lambda x: scaled(x)[0])(x))
        return found

    assert ag.compile(slopes)(1.0) == [2, 3]


@pytest.mark.parametrize("within", ["plain", "scan", "recompute", "while"])
def test_backward_rule_prints_once_for_each_use(within):
    seen = []

    def spy(ct):
        jax.debug.callback(lambda ct: seen.append(float(ct)), ct, ordered=True)
        return ct

    step = lambda y: 2 * with_backward(spy)(y)
    f = {
        "plain": lambda x: step(step(x)),
        "scan": lambda x: lax.scan(lambda y, _: (step(y), None), x, length=2)[0],
        "recompute": lambda x: ag.recompute(step)(ag.recompute(step)(x)),
        "while": lambda x: lax.while_loop(lambda y: y < 3, step, x),
    }[within]
    slope = ag.compile(ag.grad(f))(1.0)
    jax.effects_barrier()
    assert (slope, seen) == (4, [2, 4])


def test_symbolic_zeros_reach_rules_that_ask_for_them():
    @jax.custom_jvp
    def product(x, y):
        return x * y

    @functools.partial(product.defjvp, symbolic_zeros=True)
    def _(primals, tangents):
        moving = [t for t in tangents if not isinstance(t, SymbolicZero)]
        return product(*primals), 10.0 ** len(moving) * sum(moving)

    @jax.custom_vjp
    def twice(x):
        return x, x

    def backward(_, cts):
        return (sum(7.0 if isinstance(ct, SymbolicZero) else ct for ct in cts),)

    twice.defvjp(lambda x: ((x.value, x.value), None), backward, symbolic_zeros=True)
    for f in (
        lambda x: product(x, 2.0),
        lambda x: product(x, x),
        lambda x: twice(x)[0],
        lambda x: sum(twice(x)),
    ):
        assert ag.grad(f)(1.0) == ag.compile(ag.grad(f))(1.0) == jax.grad(f)(1.0)


def test_backward_rule_may_take_a_gradient():
    f = jax.custom_vjp(jnp.sin)
    f.defvjp(lambda x: (jnp.sin(x), x), lambda x, ct: (ct * ag.grad(lambda x: x**3)(x),))
    assert ag.compile(ag.value_and_grad(ag.grad(f)))(2.0) == (12, 12)


def test_pallas_kernel_keeps_its_own_derivative():
    def kernel(function, x):
        def body(x_ref, out_ref):
            out_ref[...] = function(x_ref[...])

        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pallas.pallas_call(body, like, interpret=True)(x)

    sine = jax.custom_vjp(lambda x: kernel(jnp.sin, x))
    sine.defvjp(lambda x: (sine(x), x), lambda x, ct: (ct * kernel(jnp.cos, x),))
    x = jnp.arange(8.0)
    value, slope = ag.compile(ag.value_and_grad(lambda x: ag.recompute(sine)(2 * x).sum()))(x)
    assert_allclose(value, np.sin(2 * x).sum(), rtol=1e-5)
    assert_allclose(slope, 2 * np.cos(2 * x), rtol=1e-5)


def test_lapack_kernels_keep_their_own_derivatives():
    def solve(a, b):
        definite = a @ a.T + jnp.eye(3)
        return jnp.linalg.cholesky(definite), jnp.linalg.solve(definite, b)

    check_gradient(solve, random_array(3, 3), X)


def test_callback_with_a_rule_is_not_run_again():
    calls = []

    def on_host(x):
        calls.append(x)
        return np.exp(x)

    exp = jax.custom_jvp(lambda x: jax.pure_callback(on_host, x, x))
    exp.defjvp(lambda primals, tangents: (y := exp(*primals), y * tangents[0]))
    slope = ag.compile(ag.grad(ag.recompute(lambda x: jnp.sin(exp(x)))))(jnp.float32(0.5))
    assert_allclose(slope, np.cos(np.exp(0.5)) * np.exp(0.5), rtol=1e-4)
    assert len(calls) == 1
