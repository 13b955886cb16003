"""Our transforms inside and outside JAX's, and under the libraries that people train with."""

import copy
import operator
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax import lax

import anfgrad as ag

X = np.array([0.5, 0.0, -1.5], np.float32)
ROWS = np.stack([X, 2 * X + 1])


class Jax:
    """JAX under our names."""

    grad, compile, recompute = map(staticmethod, (jax.grad, jax.jit, jax.checkpoint))
    cell = staticmethod(lambda fn: fn)


def assert_trees_close(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert jax.typeof(a) == jax.typeof(b)
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


def loss_of(s):
    """An outer derivative is wrong if the kink's rule or the `stop_gradient` is dropped early."""
    block = s.cell(lambda x: jax.nn.relu(x) * jnp.cos(x) + x * x * lax.stop_gradient(x))
    return lambda x: jnp.sum(s.recompute(lambda x: block(x) ** 2)(x) + block(x + x))


COMPOSITIONS = {
    "jit of grad": lambda s, f: jax.jit(s.grad(f))(X),
    "jit of compile": lambda s, f: jax.jit(s.compile(s.grad(f)))(X),
    "compile of jit": lambda s, f: s.compile(jax.jit(s.grad(jax.jit(f))))(X),
    "jax.grad of compile": lambda s, f: jax.grad(s.compile(f))(X),
    "compile of jax.grad": lambda s, f: s.compile(jax.grad(f))(X),
    "jax.grad of grad": lambda s, f: jax.grad(lambda x: s.grad(f)(x) @ ROWS[1])(X),
    "grad of jax.grad": lambda s, f: s.grad(lambda x: jax.grad(f)(x) @ ROWS[1])(X),
    "jacfwd of grad": lambda s, f: jax.jacfwd(s.grad(f))(X),
    "jacfwd within compile": lambda s, f: s.compile(jax.jacfwd(s.grad(f)))(X),
    "grad of jacfwd": lambda s, f: s.grad(lambda x: jax.jacfwd(f)(x) @ ROWS[1])(X),
    "hessian of compile": lambda s, f: jax.jit(jax.hessian(s.compile(f)))(X),
    "vmap of compile": lambda s, f: jax.vmap(s.compile(s.grad(f)), 1, 1)(ROWS.T),
    "vmap of vmap": lambda s, f: s.compile(jax.vmap(jax.vmap(s.grad(f))))(ROWS),
    "grad of vmap": lambda s, f: s.grad(lambda x: jax.vmap(f)(x).prod())(ROWS),
    "named axis": lambda s, f: jax.jit(
        jax.vmap(s.grad(lambda x: f(x * lax.pmean(x, "rows"))), axis_name="rows")
    )(ROWS),
    "jax.checkpoint of grad": lambda s, f: jax.jit(
        jax.grad(jax.checkpoint(lambda x: s.grad(f)(x).sum()))
    )(X),
    "linear_transpose": lambda s, f: jax.linear_transpose(s.compile(jnp.cumsum), X)(X),
    "weak result": lambda s, f: jax.jvp(s.compile(lambda k: k * np.float32(1)), [2.0], [1.0])[0],
}


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_composition(name):
    compose = COMPOSITIONS[name]
    assert_trees_close(compose(ag, loss_of(ag)), jax.jit(lambda: compose(Jax, loss_of(Jax)))())


def test_compiled_function_that_closes_over_a_tracer_is_not_reused():
    scale = []
    inner = ag.compile(lambda x: x * scale[-1])

    def outer(k):
        scale.append(k)
        return inner(jnp.float32(3)) * k

    assert [jax.grad(outer)(k) for k in (1.0, 2.0)] == [6, 12]


def train(compile, step, state):
    step = compile(step)
    for i in range(3):
        state, loss = step(state, jax.random.key(i))
    return state, loss


def test_flax_linen_with_batch_statistics_dropout_and_adamw():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.BatchNorm(use_running_average=False)(linen.Dense(4, use_bias=False)(x))
            x = linen.Dropout(0.25, deterministic=False)(linen.gelu(x))
            return linen.remat(linen.Dense)(2)(x)

    batch = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2))

    def loss(params, statistics, key):
        variables = {"params": params, **statistics}
        logits, statistics = Net().apply(variables, batch, rngs=key, mutable="batch_stats")
        labels = np.arange(6) % 2
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), statistics

    def step_by(system):
        def step(state, key):
            params, statistics, moments = state
            differentiate = system.value_and_grad(loss, has_aux=True)
            (value, statistics), slopes = differentiate(params, statistics, key)
            updates, moments = optimizer.update(slopes, moments, params)
            return (optax.apply_updates(params, updates), statistics, moments), value

        return step

    variables = jax.jit(Net().init)(jax.random.key(0), batch)
    params = variables.pop("params")
    state = params, variables, optimizer.init(params)
    assert_trees_close(train(ag.compile, step_by(ag), state), train(jax.jit, step_by(jax), state))


def test_equinox_module_needs_no_filter():
    def make(key):
        layers = [eqx.nn.Linear(3, 4, key=key), eqx.nn.Lambda(jax.nn.relu), eqx.nn.Dropout(0.25)]
        return eqx.nn.Sequential(layers)

    def step_by(value_and_grad):
        def step(model, key):
            loss, slopes = value_and_grad(lambda model: jnp.sum(model(X, key=key) ** 2))(model)
            return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, slopes)), loss

        return step

    model = eqx.filter_jit(make)(jax.random.key(0))
    found = train(ag.compile, step_by(ag.value_and_grad), model)
    expected = train(eqx.filter_jit, step_by(eqx.filter_value_and_grad), model)
    assert type(found[0].layers[2].p) is float
    assert_trees_close(*(eqx.filter(tree, eqx.is_array) for tree in (found, expected)))


def test_disable_jit_runs_plain_python():
    seen = []

    @ag.compile
    def slope(x):
        seen.append(x)
        return ag.grad(lambda x: x * x if x > 0 else x)(x)

    assert slope(3.0) == 6
    with jax.disable_jit():
        assert (slope(4.0), seen[-1]) == (8, 4.0)


def test_a_compiled_function_can_be_copied_and_pickled():
    negate = ag.compile(operator.neg, interpret=True)
    assert copy.deepcopy(negate)(1) == pickle.loads(pickle.dumps(negate))(1) == -1
