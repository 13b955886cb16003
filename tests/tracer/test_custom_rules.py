"""Custom rules that only work if they are traced at their call, as un-jitted `jax.grad` does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from numpy.testing import assert_allclose

import anfgrad as ag

W, LABELS = np.array([0.5, -1.0, 2.0], np.float32), np.array([0, 1, 2])


def gate_by_vjp(mask):
    gate = jax.custom_vjp(lambda v: v)
    gate.defvjp(lambda v: (v, None), lambda _, ct: (ct * mask,))
    return gate


def gate_by_jvp(mask):
    gate = jax.custom_jvp(lambda v: v)
    gate.defjvp(lambda primals, tangents: (primals[0], tangents[0] * mask))
    return gate


def gated(gate_of):
    def loss(w, labels):
        return (gate_of((labels > 0).astype(w.dtype))(jnp.sin(w)) ** 2).sum()

    return loss


def second(grad):
    return lambda loss: grad(lambda *args: (grad(loss)(*args) ** 2).sum())


GRADIENTS = {
    "compiled": lambda loss: ag.compile(ag.grad(loss)),
    "eager": ag.grad,
    "in jax.jit": lambda loss: jax.jit(ag.grad(loss)),
    "budget": lambda loss: ag.compile(ag.grad(ag.recompute(loss)), memory_budget="min"),
    "cell": lambda loss: ag.compile(ag.grad(ag.cell(loss))),
    "of a compiled function": lambda loss: ag.compile(ag.grad(ag.compile(loss))),
    "jax.grad of a compiled function": lambda loss: jax.grad(ag.compile(loss)),
    "vmap": lambda loss: lambda w, y: jax.vmap(ag.grad(loss), (None, 0))(w, y[None])[0],
}


@pytest.mark.parametrize("gate_of", [gate_by_vjp, gate_by_jvp])
@pytest.mark.parametrize("gradient", GRADIENTS.values(), ids=GRADIENTS)
def test_a_rule_closes_over_a_value_made_in_the_loss(gradient, gate_of):
    found = gradient(gated(gate_of))
    for labels in (LABELS, LABELS[::-1]):
        assert_allclose(found(W, labels), np.sin(2 * W) * (labels > 0), 1e-5)


@pytest.mark.parametrize("outer", [ag.grad, jax.grad])
def test_such_a_rule_to_second_order(outer):
    loss, slope = gated(gate_by_vjp), ag.compile(ag.grad(gated(gate_by_vjp)))
    found = outer(lambda *args: (slope(*args) ** 2).sum())(W, LABELS)
    assert_allclose(found, second(jax.grad)(loss)(W, LABELS), 1e-5)


def test_a_rule_closes_over_state_and_over_what_is_differentiated():
    scale = ag.Parameter(3.0)
    step = ag.compile(ag.grad(lambda w: gate_by_vjp(scale.value * jnp.cos(w))(w).sum()))
    assert_allclose(step(W), 3 * np.cos(W), 1e-5)


def test_a_function_that_itself_closes_over_what_is_differentiated_is_refused():
    def loss(w):
        factor = jnp.cos(w)
        product = jax.custom_vjp(lambda v: v * factor)
        product.defvjp(lambda v: (v * factor, None), lambda _, ct: (ct * factor,))
        return product(w).sum()

    with pytest.raises(ag.CompileError, match=r"test_custom_rules.py:\d+: .*closed?s?.over"):
        ag.compile(ag.grad(loss))(W)


def test_a_rule_within_a_loop_is_refused_with_its_cause():
    loss = lambda w: lax.map(lambda w: gate_by_vjp(jnp.floor(w))(w), w).sum()
    with pytest.raises(ag.CompileError, match=r"test_custom_rules.py:\d+: .*a value of the loop"):
        ag.compile(ag.grad(loss))(W)
    assert jax.jit(ag.compile(loss))(W) == W.sum()  # With no gradient, the rule does not matter.


@pytest.mark.parametrize(
    "layers", [(jnp.sin, jnp.cos), (lambda w: 2 * w, lambda w: 3 * w), (lambda w: w, jnp.sin)]
)
def test_a_function_that_differs_when_it_is_traced_again_is_refused(layers):
    drawn = iter(layers)
    with pytest.raises(ag.CompileError, match="other work the second time"):
        ag.grad(lambda w: next(drawn)(gated(gate_by_vjp)(w, jnp.asarray(LABELS))))(W)


def test_a_rule_that_no_cotangent_reaches_costs_no_second_trace():
    scales = iter([2.0, 3.0])

    def loss(w):
        metric = gated(gate_by_vjp)(w, jnp.asarray(LABELS))
        return next(scales) * w.sum() + lax.stop_gradient(metric), metric

    assert_allclose(ag.grad(loss, has_aux=True)(W)[0], 2)


def test_a_tangent_is_batched_where_the_value_is_not():
    one = jax.custom_jvp(jnp.ones_like)
    one.defjvp(lambda primals, tangents: (one(*primals), tangents[0]))
    loss = lambda w: jax.vmap(lambda w: 2 * one(w))(w) @ jnp.arange(1.0, 4)
    assert_allclose(ag.compile(ag.grad(loss))(W), [2, 4, 6])


@pytest.mark.parametrize("diff_state", [False, True])
def test_an_nnx_rule(diff_state):
    class Model(nnx.Module):
        def __init__(self):
            self.w, self.calls = nnx.Param(jnp.asarray(W)), nnx.BatchStat(jnp.zeros(()))

    def plain(model, x):
        model.calls[...] += 1
        return jnp.sin(model.w[...] * x).sum()

    def backward(residuals, cotangents):
        (state, _), ct = cotangents
        state = nnx.filter_state(state, nnx.Param) if diff_state else state
        return jax.tree.map(lambda leaf: jnp.full_like(leaf, 7 * ct), state), ct * residuals

    chosen = (nnx.DiffState(0, nnx.Param),) if diff_state else ()
    custom = nnx.custom_vjp(plain, nondiff_argnums=chosen)
    custom.defvjp(lambda model, x: (custom(model, x), 2 * x), backward)

    def run(compile, grad):
        model = Model()
        gradients = compile(grad(lambda model, x: custom(model, x), (0, 1)))(model, W)
        return jax.tree.leaves((gradients, model.calls[...]))

    found = run(ag.compile, ag.grad)
    expected = run(nnx.jit, lambda fn, argnums: nnx.grad(fn, argnums=argnums))
    jax.tree.map(assert_allclose, found, expected)
