"""A gradient that `jax.grad` made is planned and shared as ours is, and keeps JAX's own values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import anfgrad as ag
from tests.support.budgets import assert_fits, bytes_of, layer, layers, rows, stack
from tests.support.layers import assert_close, cheap_launches, device, final_graph, normal, written


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, ct: (-0.5 * ct,))


def with_own_rules(w, x):
    """No derivative of the traced forward pass would give this gradient."""
    return layer(w, reversed_gradient(x)) + lax.stop_gradient(jnp.cos(x)) * jax.nn.relu(x)


def cast_first(weights, x):
    return stack(jax.tree.map(lambda w: w.astype(jnp.float16).astype(w.dtype), weights), x)


def with_a_penalty(weights, x):
    return (jax.grad(stack, 1)(weights[:4], x) ** 2).sum()


LOSSES = {
    "plain": stack,
    "rules": functools.partial(stack, layer=with_own_rules),
    "jitted": functools.partial(stack, layer=jax.jit(layer)),
    "tied": lambda weights, x: stack(weights[:2] * 4, x),
    "cast": cast_first,
    "penalty": with_a_penalty,
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.slow
def test_a_budget_holds_and_the_gradient_is_jax_s(name):
    assert_fits(lambda _: jax.value_and_grad(LOSSES[name]), (layers(8), rows()), 0.6, 2e-3)


def test_a_pullback_that_is_called_twice_after_other_work():
    def step(weights, x):
        y, pullback = jax.vjp(lambda w: functools.reduce(lambda x, w: layer(w, x), w, x), weights)
        return pullback(jnp.tanh(y)), pullback(y / jnp.abs(y).max())

    args = layers(6), rows()
    with cheap_launches():
        assert_close(ag.compile(step, memory_budget="min")(*args), jax.jit(step)(*args))


def test_two_gradients_in_one_step_are_both_planned():
    def step(weights, x):
        weights = jax.tree.map(lambda w, g: w - g, weights, jax.grad(stack)(weights, x))
        return jax.grad(stack)(weights, -x)

    assert_fits(lambda _: step, (layers(8), rows()), 0.5)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint])
@pytest.mark.slow
def test_it_takes_the_executables_and_the_memory_of_ours(wrap):
    def explained(system, depth, budget):
        grad = system.grad(functools.partial(stack, layer=wrap(layer)))
        step = lambda w, x: jax.tree.map(jnp.subtract, w, grad(w, x))
        with cheap_launches():
            args = layers(depth), rows()
            report = ag.compile(step, donate_argnums=0, memory_budget=budget).explain(*args)
        return report.executables, report.peak_bytes - bytes_of(args)

    assert explained(jax, 8, None)[0] == explained(jax, 24, None)[0] > 1
    for budget in (None, "min"):
        assert explained(jax, 8, budget)[1] <= 1.25 * explained(ag, 8, budget)[1]


def recurrence(w, xs, reverse):
    def step(h, x):
        return (h := layer(w, h) * 0.9 + x), (h**2).mean()

    return lax.scan(step, xs[0], xs, reverse=reverse)[1].sum()


@pytest.mark.parametrize(("length", "reverse", "share"), [(64, False, 0.1), (61, True, 0.3)])
def test_a_scan_is_cut_again(length, reverse, share):
    args = layers(1)[0], normal(3, length, 32, 8)
    assert_fits(lambda _: jax.grad(functools.partial(recurrence, reverse=reverse)), args, share)


def test_steps_in_a_python_loop_are_rolled_in_both_passes():
    def loss(w, xs):
        return functools.reduce(lambda h, x: 0.9 * layer(w, h) + x, list(xs), xs[0]).sum()

    args, step = (layers(1)[0], normal(3, 40, 4, 8)), ag.compile(jax.grad(loss))
    assert_close(step(*args), jax.jit(jax.grad(loss))(*args))
    assert written(final_graph(step.explain(*args)))["dot_general"] < 40


@pytest.mark.parametrize("price", [0.1, 1, 10, 100])
@pytest.mark.parametrize(
    "select",
    [
        lambda h: h.max(0),
        lambda h: jnp.maximum(h, h[::-1]),
        lambda h: h[:4].at[np.arange(len(h)) % 4].max(h),
    ],
)
def test_a_maximum_is_never_compared_with_a_recomputed_operand(select, price):
    """JAX finds the winner by `x == max(x)`, and a recomputed `x` may differ in its last bit."""
    block = lambda w, x: x + jnp.sin(select(jnp.tanh(x @ w["up"]) * 3 + 1) @ w["down"]).sum(0)
    with device(launch_seconds=1e-12, passes_to_keep=price):
        report = ag.compile(jax.grad(functools.partial(stack, layer=block))).explain(
            layers(6), rows()
        )
    for graph in final_graph(report).walk():
        origin = {}  # The recomputed products that each value follows from.
        for node in graph.nodes:
            found = frozenset().union(*(origin.get(x, ()) for x in node.inputs))
            origin |= dict.fromkeys(
                node.outputs, found | {id(node)} if node.op.name == "mul" else found
            )
            if node.op.name == "eq" and node.inputs[0].type.dtype == np.float32:
                a, b = (bool(origin.get(x)) for x in node.inputs)
                assert a == b


def test_a_print_in_the_forward_pass_runs_once(capsys):
    def noisy(w, x):
        jax.debug.print("layer")
        return layer(w, x)

    args = layers(4), rows()
    with cheap_launches():
        found = ag.compile(jax.grad(functools.partial(stack, layer=noisy)), memory_budget="min")(
            *args
        )
    jax.effects_barrier()
    assert capsys.readouterr().out == "layer\n" * 4
    assert_close(found, jax.grad(stack)(*args))
