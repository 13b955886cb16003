"""Repeats are shared, marked or not, and calls that differ never are."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import anfgrad as ag
from tests.support.budgets import layer, layers, rows, stack
from tests.support.layers import (
    assert_close,
    cheap_launches,
    device,
    executed,
    final_graph,
    launches,
    normal,
    written,
)

X, KEY = rows()[:4], jax.random.key(0)


class Linen(nn.Module):
    depth: int

    @nn.compact
    def __call__(self, x):
        for _ in range(self.depth):
            x += nn.Dropout(0.1, deterministic=False)(nn.gelu(nn.Dense(8)(nn.LayerNorm()(x))))
        return x


def linen(depth):
    weights = jax.eval_shape(Linen(depth).init, KEY, X)
    return lambda w: Linen(depth).apply(w, X, rngs={"dropout": KEY}).sum(), weights


def nnx_stack(depth):
    def build():
        rngs = nnx.Rngs(0)
        pairs = [(nnx.Linear(8, 8, rngs=rngs), nnx.LayerNorm(8, rngs=rngs)) for _ in range(depth)]
        return nnx.Sequential(*(module for pair in pairs for module in pair))

    definition, weights = nnx.split(nnx.eval_shape(build))
    return lambda w: nnx.merge(definition, w)(X).sum(), weights


def equinox(depth):
    model = eqx.filter_eval_shape(eqx.nn.MLP, 8, 8, 8, depth, jax.nn.gelu, key=KEY)
    weights, rest = eqx.partition(model, lambda x: isinstance(x, jax.ShapeDtypeStruct))
    return lambda w: jax.vmap(eqx.combine(w, rest))(X).sum(), weights


def by_position(block):
    def model(depth):
        def loss(weights):
            positions = iter(range(depth))
            return stack(weights, X, lambda w, x: block(next(positions), depth, w, x))

        return loss, layers(depth)

    return model


def gated(w, x):
    return x * jax.nn.sigmoid(jnp.cos(x @ w["up"]) @ w["down"]) + 0.1


MODELS = {
    "linen": linen,
    "nnx": nnx_stack,
    "equinox": equinox,
    "alternating": by_position(lambda i, n, w, x: (layer, gated)[i % 2](w, x)),
    "staged": by_position(lambda i, n, w, x: (layer, gated)[2 * i // n](w, x)),
    "scaled by depth": by_position(lambda i, n, w, x: layer(w, x) / (i + 2)),
    "tied": lambda depth: (lambda w: stack(w * depth, X), layers(1)),
}


def matmuls_compiled(report):
    graphs = {launch.executable: launch.part.graph for launch in launches(report)}
    return sum(executed(graph)["dot_general"] for graph in graphs.values())


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_a_deep_stack_compiles_a_few_layers(model):
    loss, weights = model(24)
    with cheap_launches():
        report = ag.compile(ag.grad(loss)).explain(weights)
    assert matmuls_compiled(report) <= executed(final_graph(report))["dot_general"] / 3


def training(optimizer, system=ag):
    def step(weights, state, x):
        updates, state = optimizer.update(system.grad(stack)(weights, x), state, weights)
        return optax.apply_updates(weights, updates), state

    return step


ADAM = optax.adamw(optax.linear_schedule(0.1, 0, 9), eps=0.1)


@pytest.mark.parametrize("clips", [False, True])
def test_updates_are_shared_at_any_depth(clips):
    optimizer = optax.chain(optax.clip_by_global_norm(0.01), ADAM) if clips else ADAM
    step, args = ag.compile(training(optimizer)), (layers(6), optimizer.init(layers(6)), X)
    with cheap_launches():
        found, shallow = step(*args), step.explain(*args)
        deep = step.explain(layers(24), jax.eval_shape(optimizer.init, layers(24)), X)
    assert_close(found, jax.jit(training(optimizer, jax))(*args), 1e-4)
    assert deep.executables == shallow.executables
    assert written(final_graph(deep))["sqrt"] == written(final_graph(shallow))["sqrt"]
    if not clips:
        names = " ".join(launch.part.graph.name for launch in launches(deep))
        assert names.count("layer_backward_and_update") >= 23


def test_a_step_too_small_to_split_is_one_executable():
    assert len(launches(ag.compile(ag.grad(stack)).explain(layers(4), X))) == 1


def test_unrolled_time_steps_are_rolled_into_a_loop():
    def loss(w, xs):
        h = X
        for t in range(len(xs)):
            h = jnp.tanh(layer(w, h) + xs[t])
        return h.sum()

    step, args = ag.compile(ag.grad(loss, (0, 1))), (layers(1)[0], normal(0, 20, 8))
    with device(launch_seconds=1e-3):
        assert_close(step(*args), jax.jit(jax.grad(loss, (0, 1)))(*args))
    assert written(final_graph(step.explain(*args)))["dot_general"] <= 16


@pytest.mark.parametrize(("trips", "loops"), [(16, 0), (64, 1)])
def test_only_a_long_run_of_small_steps_is_rolled(trips, loops):
    def decay(x):
        for _ in range(trips):
            x = jnp.tanh(0.9 * x + 0.1)
        return x

    assert written(final_graph(ag.compile(decay).explain(X)))["Scan"] == loops


def test_calls_of_a_cell_that_differ_in_anything_get_their_own_results():
    settings = [(1.0, jnp.sin, 1), (2.0, jnp.sin, 1), (2.0, jnp.cos, 1), (2.0, jnp.cos, 3)]
    settings += [(np.arange(8.0), jnp.cos, 3), (-np.arange(8.0), jnp.cos, 3)]

    def loss(mark, x):
        now = []
        inner = mark(lambda x: now[1](x) ** now[2])
        outer = mark(lambda x: inner(inner(x)) * now[0])
        results = []
        for now[:] in settings:
            results.append(outer(x))
        return sum(map(jnp.sum, results)), results

    with cheap_launches():
        found = ag.compile(lambda x: ag.grad(loss, 1, has_aux=True)(ag.cell, x))(X)
    assert_close(found, jax.jit(lambda x: jax.grad(loss, 1, has_aux=True)(lambda f: f, x))(X))
