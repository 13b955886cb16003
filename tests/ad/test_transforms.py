"""The conventions of `grad`, `value_and_grad` and `vjp`, and their nesting."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import anfgrad as ag

X = np.array([0.3, -0.7, 1.2], np.float32)
RUNNERS = pytest.mark.parametrize("run", [lambda f: f, ag.compile], ids=["eager", "compiled"])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.exp(jnp.sin(x)) / (1 + x * x),
        lambda x: lax.scan(lambda y, k: (jnp.sin(y * x + k), y), x, X)[1].prod(),
        lambda x: lax.cond(x > 0, jax.checkpoint(lambda x: jax.nn.softplus(x) ** 2), jnp.cos, x),
    ],
    ids=["plain", "scan", "cond"],
)
def test_third_order(fn):
    expected = jax.jit(jax.grad(jax.grad(jax.grad(fn))))(0.6)
    assert_allclose(ag.compile(ag.grad(ag.grad(ag.grad(fn))))(0.6), expected, rtol=1e-4)


@RUNNERS
def test_inner_gradient_does_not_confuse_its_variable_with_the_outer(run):
    assert run(ag.grad(lambda x: x * ag.grad(lambda y: x + y)(x)))(3.0) == 1
    assert run(ag.grad(lambda x: ag.grad(lambda y: x * y * y)(x)))(3.0) == 12


@RUNNERS
def test_argnums_and_aux(run):
    f = lambda x, y, z, *, scale: (scale * x * y**2, {"z": z, "note": "text"})
    (value, aux), slopes = run(ag.value_and_grad(f, (1, 0, -1), True))(2.0, 3.0, 4.0, scale=2)
    assert (value, aux, slopes) == (36, {"z": 4, "note": "text"}, (24, 18, 0))


@RUNNERS
def test_integer_and_static_leaves_get_none(run):
    tree = {"w": jnp.ones(2), "count": jnp.int32(3), "act": jnp.square}
    found = run(ag.grad(lambda t: t["act"](t["w"]).sum() * t["count"]))(tree)
    assert (found["w"].tolist(), found["count"], found["act"]) == ([6, 6], None, None)


@RUNNERS
def test_constant_and_identity(run):
    assert run(ag.value_and_grad(lambda x: 2.0))(1.0) == (2, 0)
    assert run(ag.value_and_grad(lambda x: x))(5.0) == (5, 1)


def test_eager_gradient_sees_a_changed_closure():
    data = X.copy()
    slope = ag.grad(lambda w: (w * data).sum() * scale)
    for scale in (1.0, 2.0):
        data += 1
        assert_allclose(slope(1.0), data.sum() * scale, rtol=1e-6)


@RUNNERS
def test_vjp_pulls_back_any_number_of_times(run):
    def pulled(system, x, y):
        f = lambda x, y: ({"a": jnp.sin(x) * y, "b": y, "c": jnp.ones(2)}, x.sum())
        out, pullback, aux = system.vjp(f, x, y, has_aux=True)
        once = pullback(out)
        within_scan = lax.map(lambda s: pullback(jax.tree.map(lambda o: s * o, out)), x)
        batched = jax.vmap(lambda row: pullback({**out, "a": row}))(jnp.eye(3))
        return out, aux, once, within_scan, batched

    found = run(lambda x, y: pulled(ag, x, y))(X, jnp.float32(2))
    expected = jax.jit(lambda x, y: pulled(jax, x, y))(X, jnp.float32(2))
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5), found, expected)


def test_vjp_is_differentiable_in_its_primal_and_its_cotangent():
    f = lambda x, ct: ag.vjp(lambda x: x**3, x)[1](ct)[0]
    assert ag.compile(ag.grad(f, (0, 1)))(2.0, 5.0) == (60, 12)


def test_pullback_outlives_the_compiled_function_that_made_it():
    _, pullback = ag.compile(lambda x: ag.vjp(lambda x: x**3, x))(2.0)
    assert pullback(2.0) == (24,)


def test_complex_follows_jax():
    z = jnp.array([1 + 2j, -0.5j])
    f = lambda z: jnp.abs(z * z + 1).sum() + jnp.exp(z).imag.sum()
    assert_allclose(ag.grad(f)(z), jax.jit(jax.grad(f))(z), rtol=1e-5)


@pytest.mark.parametrize("value", [1.0, np.float32(1)])
@pytest.mark.parametrize("wrap", [ag.compile, lambda fn: fn, jax.jit])
def test_a_gradient_is_as_weakly_typed_as_jax_s(wrap, value):
    def scaled(grad):
        loss = lambda t: (jnp.sin(t) * jnp.ones(2)).sum()
        return lambda t: jnp.ones(2, jnp.bfloat16) * grad(loss)(t)

    assert wrap(scaled(ag.grad))(value).dtype == scaled(jax.grad)(value).dtype
