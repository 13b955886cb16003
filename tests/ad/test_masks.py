"""What is not selected puts no NaN in a gradient, and what is selected hides none."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import anfgrad as ag

P = np.array([4.0, -1.0, 1.0, 0.0], np.float32)
ROOT_SLOPE = np.array([0.25, 0, 0.5, 0])
ROOT_CURVATURE = np.array([-1 / 32, 0, -0.25, 0])


def masked_root(p):
    return jnp.sum(jnp.where(p > 0, p * jnp.sqrt(p), 0.0))


def polynomial(t, powers):
    return jnp.dot(jnp.array([7.0, -2.0, 5.0]), t**powers)


def grow_until(r):
    return lax.while_loop(lambda t: t < 10.0, lambda t: t * r, r)


@pytest.mark.parametrize(
    ("fn", "args", "value", "slope"),
    [
        (masked_root, (P[:3],), 9.0, [3.0, 0.0, 1.5]),
        (polynomial, (0.0, np.arange(3.0)), 7.0, -2.0),
        (grow_until, (2.0,), 16.0, 32.0),
    ],
)
def test_cases_that_jax_gets_wrong_or_refuses(fn, args, value, slope):
    found = ag.compile(ag.value_and_grad(fn))(*args)
    assert_allclose(found[0], value)
    assert_allclose(found[1], slope)


def guarded(root):
    return lambda p: jnp.where(p > 0, root(p), 0.0)


custom_root = jax.custom_vjp(jnp.sqrt)
custom_root.defvjp(lambda x: (jnp.sqrt(x),) * 2, lambda y, ct: (ct / (2 * y),))
jvp_root = jax.custom_jvp(jnp.sqrt)
jvp_root.defjvps(lambda t, y, x: 0.5 * t / y)

ROOTS = {
    "plain": guarded(jnp.sqrt),
    "other side": lambda p: jnp.where(p <= 0, 0.0, jnp.sqrt(p)),
    "chain": guarded(lambda p: jnp.exp(0.5 * jnp.log(p))),
    "read twice": guarded(lambda p: (lambda r: r * r / r)(jnp.sqrt(p))),
    "derived rule": guarded(lambda p: jnp.sqrt(p) + 0 * lax.lgamma(p)),
    "nested where": guarded(lambda p: jnp.where(p < 9, jnp.sqrt(p), jnp.log(p - 9))),
    "select": lambda p: jnp.select([p <= 0, p < 9], [0.0, jnp.sqrt(p)], jnp.log(p - 9)),
    "select_n": lambda p: lax.select_n(2 * (p > 0), 0 * p, jnp.log(-p), jnp.sqrt(p)),
    "broadcast": lambda p: jnp.where(p > 0, jnp.sqrt(p), jnp.zeros((2, 4))).mean(0),
    "broadcast operand": lambda p: jnp.where(p > 0, jnp.sqrt(p) * jnp.ones((2, 4)), 0).mean(0),
    "views": guarded(lambda p: jnp.sqrt(p[::-1].reshape(2, 2).T).T.ravel()[::-1]),
    "concatenate": guarded(lambda p: jnp.concatenate([jnp.sqrt(p[:1]), jnp.sqrt(p)[1:]])),
    "stack": guarded(lambda p: jnp.stack([jnp.sqrt(x) for x in p])),
    "split": lambda p: jnp.concatenate(
        [jnp.where(x > 0, r, 0) for x, r in zip(jnp.split(p, 2), jnp.split(jnp.sqrt(p), 2))]
    ),
    "cast": guarded(lambda p: jnp.sqrt(p).astype(jnp.bfloat16).astype(jnp.float32)),
    "root in a cell": guarded(ag.cell(jnp.sqrt)),
    "where in a cell": lambda p: ag.cell(jnp.where)(p > 0, jnp.sqrt(p), 0.0),
    "recompute": guarded(ag.recompute(jnp.sqrt)),
    "replay": guarded(ag.recompute(jnp.sqrt, outputs=True)),
    "no_recompute": guarded(ag.no_recompute(jnp.sqrt)),
    "checkpoint": guarded(jax.checkpoint(jnp.sqrt)),
    "custom_vjp": guarded(custom_root),
    "custom_jvp": guarded(jvp_root),
    "within scan": lambda p: lax.map(guarded(jnp.sqrt), p),
    "around scan": guarded(lambda p: lax.map(jnp.sqrt, p)),
    "before scan": lambda p: lax.map(lambda x: jnp.where(x[0] > 0, x[1], 0), (p, jnp.sqrt(p))),
    "barrier": guarded(lambda p: lax.optimization_barrier(jnp.sqrt(p))),
    "cheap cond": lambda p: lax.map(lambda x: lax.cond(x > 0, jnp.sqrt, jnp.zeros_like, x), p),
    "cond under vmap": jax.vmap(lambda x: lax.cond(x > 0, jnp.sqrt, jnp.zeros_like, x)),
}


@pytest.mark.parametrize("name", ROOTS)
def test_unselected_side_is_silent_to_second_order(name):
    def total_slope(p):
        slope = ag.grad(lambda p: ROOTS[name](p).sum())(p)
        return slope.sum(), slope

    curvature, slope = ag.compile(ag.grad(total_slope, has_aux=True))(P)
    assert_allclose(slope, ROOT_SLOPE, rtol=1e-5)
    assert_allclose(curvature, ROOT_CURVATURE, rtol=1e-5)


def test_shared_scalar_gets_only_the_selected_elements():
    f = lambda scale: jnp.where(P > 0, scale * jnp.log(P), 0).sum()
    assert_allclose(ag.grad(f)(2.0), np.log(4), rtol=1e-6)


@pytest.mark.parametrize(
    "fn",
    [
        lambda p: jnp.where(p < 9, jnp.sqrt(p), 0),
        lambda p: (lambda r: jnp.where(p > 0, r, 0) + r)(jnp.sqrt(p)),
        lambda p: (lambda r: jnp.where(p > 0, r, 0) + jnp.where(p < 0, r, 0))(jnp.sqrt(p)),
        lambda p: jnp.where(jnp.array([[False], [True]]), jnp.sqrt(p), 0),
        lambda p: 0 * jnp.where(p < 9, ag.cell(jnp.sqrt)(p), 0),
    ],
    ids=["selected", "also read plainly", "selected elsewhere", "in one row", "zero cotangent"],
)
def test_selected_nan_shows(fn):
    slope = ag.grad(lambda p: fn(p).sum())(P[:3])
    assert list(np.isnan(slope)) == [False, True, False]


@pytest.mark.parametrize(
    "rule",
    [lambda ct: ct - ct.mean(), lambda ct: ct + 1, lambda ct: ct[::-1]],
    ids=["centred", "penalty", "moved"],
)
def test_mask_leaves_alone_a_rule_that_fills_unselected_elements(rule):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, ct: (rule(ct),))
    f = lambda p: jnp.where(p > 0, identity(jnp.sin(p)), 0).sum()
    assert_allclose(ag.grad(f)(P), jax.grad(f)(P), rtol=1e-6)
