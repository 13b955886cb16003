"""Each layer's update is compiled once, whatever stands between its gradient and the optimizer."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import anfgrad as ag
from tests.support import budgets
from tests.support.budgets import bytes_of, layer, layers, rows, stack
from tests.support.layers import assert_close, cheap_launches, final_graph, launches, normal

MOMENTUM = optax.sgd(0.1, momentum=0.9)
CLIPPED = optax.chain(optax.clip_by_global_norm(0.1), MOMENTUM)


def penalised(system, weights, x):
    value, grads = system.value_and_grad(stack)(weights, x)
    return value + sum(jnp.sum(g * g) for g in jax.tree.leaves(grads))


def merged(system, weights, x):
    merge = lambda w: {k: w[k] + w[k + "_a"] @ w[k + "_b"] for k in ("up", "down")}
    return stack(list(map(merge, weights)), x)


def plain(system, weights, x):
    return stack(weights, x)


def weights_for(loss, depth):
    thin = {"up_a": (8, 3), "up_b": (3, 32), "down_a": (32, 3), "down_b": (3, 8)}
    adapters = lambda i: {k: 0.1 * normal(i, *shape) for k, shape in thin.items() if loss is merged}
    return [w | adapters(i) for i, w in enumerate(layers(depth))]


def training(system, loss, optimizer, is_conditional):
    def step(weights, state, x, is_due):
        grads = system.grad(lambda weights: loss(system, weights, x))(weights)

        def update():
            updates, new_state = optimizer.update(grads, state, weights)
            return optax.apply_updates(weights, updates), new_state

        return lax.cond(is_due, update, lambda: (weights, state)) if is_conditional else update()

    return step


@pytest.mark.parametrize(
    ("system", "loss", "optimizer", "is_conditional"),
    [
        (ag, plain, optax.MultiSteps(CLIPPED, 2), False),
        (ag, plain, optax.apply_if_finite(CLIPPED, 5), False),
        (ag, plain, optax.apply_if_finite(MOMENTUM, 5), True),
        (ag, plain, optax.contrib.muon(0.1, ns_steps=2), True),
        (ag, penalised, CLIPPED, False),
        (ag, merged, MOMENTUM, False),
        (jax, merged, CLIPPED, True),
    ],
)
@pytest.mark.slow
def test_the_work_for_xla_hardly_grows_with_depth(system, loss, optimizer, is_conditional):
    step = ag.compile(training(system, loss, optimizer, is_conditional))

    def large_nodes(depth):
        weights = weights_for(loss, depth)
        with cheap_launches():
            report = step.explain(weights, optimizer.init(weights), rows(), True)
        graphs = {inner for launch in launches(report) for inner in launch.part.graph.walk()}
        return sum(any(v.type.ndim > 1 for v in node.outputs) for g in graphs for node in g.nodes)

    assert large_nodes(16) == large_nodes(8)
    reference = jax.jit(training(jax, loss, optimizer, is_conditional))
    ours = theirs = (weights := weights_for(loss, 8)), optimizer.init(weights)
    skips_bad_steps = isinstance(ours[1], optax.ApplyIfFiniteState)
    for scale, is_due in [
        (1, True),
        (jnp.nan if skips_bad_steps else 2, True),
        (1, False),
        (3, True),
    ]:
        ours, theirs = (
            step(*ours, scale * rows(), is_due),
            reference(*theirs, scale * rows(), is_due),
        )
        assert_close(ours, theirs, 2e-4)


def test_an_update_that_is_not_due_stays_behind_a_branch():
    weights = layers(8)
    step = ag.compile(training(ag, plain, optax.contrib.muon(0.1), True))
    with cheap_launches():
        graph = final_graph(
            step.explain(weights, optax.contrib.muon(0.1).init(weights), rows(), True)
        )
    updates = [
        node.op.graph
        for node in graph.nodes
        if node.op.graphs and node.op.graphs[0].name == "update"
    ]
    assert len(updates) == 8
    assert all([node.op.name for node in each.nodes] == ["Cond"] for each in updates)


@pytest.mark.parametrize("system", [ag, jax])
def test_a_tied_embedding_s_gradient_takes_one_table(system):
    def step(system, params, tokens):
        def loss(params):
            table, weights = params
            x = functools.reduce(lambda x, w: layer(w, x), weights, table[tokens])
            return jnp.sin(x @ table.T).mean()

        return jax.tree.map(jnp.subtract, params, system.grad(loss)(params))

    made = lambda: ((normal(0, 4096, 8), layers(8)), jnp.array([3, 3, 7]))
    compiled = ag.compile(functools.partial(step, system), donate_argnums=0, memory_budget="1GiB")
    with cheap_launches():
        report = compiled.explain(*made())
    assert len(report.launches) > 16
    assert report.peak_bytes - bytes_of(made()) < 1.9 * made()[0][0].nbytes
    assert_close(compiled(*made()), step(jax, *made()))


def test_gradients_that_are_rounded_and_then_read_twice():
    def step(system, weights, x):
        grads = system.grad(budgets.stack)(weights, x)
        grads = jax.tree.map(lambda g: g.astype(jnp.bfloat16).astype(jnp.float32), grads)
        return jax.tree.map(lambda w, g: w - g / (1 + g * g), weights, grads)

    args = budgets.layers(4), budgets.rows()
    assert_close(ag.compile(lambda *args: step(ag, *args))(*args), step(jax, *args), 1e-3)
