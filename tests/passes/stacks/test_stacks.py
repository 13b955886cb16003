"""Scanned layers take the memory of looped ones, and their stacks are updated in place."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import anfgrad as ag
from tests.support.budgets import bytes_of, layer, layers, rows, stack
from tests.support.layers import accelerator, assert_close, cheap_launches

DEPTH = 12
MOMENTUM = optax.sgd(0.1, momentum=0.9)
CLIPPED = optax.chain(optax.clip_by_global_norm(0.1), MOMENTUM)


def stacked():
    return jax.tree.map(lambda *each: jnp.stack(each), *layers(DEPTH))


def scanned(weights, x, layer=layer, reverse=False):
    return (lax.scan(lambda x, w: (layer(w, x), None), x, weights, reverse=reverse)[0] ** 2).mean()


def training(system, loss, optimizer):
    def step(weights, state, x):
        updates, state = optimizer.update(system.grad(loss)(weights, x), state, weights)
        return optax.apply_updates(weights, updates), state

    return step


@pytest.mark.parametrize(
    ("system", "optimizer", "target"),
    [
        (ag, MOMENTUM, cheap_launches),
        (ag, CLIPPED, cheap_launches),
        (jax, MOMENTUM, cheap_launches),
        (ag, MOMENTUM, lambda: accelerator(launch_seconds=1e-12)),
    ],
)
def test_the_least_memory_is_that_of_looped_layers(system, optimizer, target):
    def least(loss, weights):
        args = weights, optimizer.init(weights), rows()[:32]
        step = ag.compile(
            training(system, loss, optimizer), donate_argnums=(0, 1), memory_budget="min"
        )
        with target():
            return step.explain(*args).peak_bytes - bytes_of(args)

    one_layer = bytes_of(layers(1))
    # Each update holds a copy of its rows of the weights and the state.
    assert least(scanned, stacked()) <= least(stack, layers(DEPTH)) + 3 * one_layer


def with_outputs_and_decay(weights, x):
    x, sizes = lax.scan(lambda x, w: (y := layer(w, x), (y**2).mean()), x, weights)
    return (sizes * jnp.arange(DEPTH)).sum() + (x**2).mean() + (weights["up"] ** 2).sum()


def cast_first(weights, x):
    narrow = jax.tree.map(lambda w: w.astype(jnp.float16), weights)
    return scanned(narrow, x, lambda w, x: layer(jax.tree.map(jnp.float32, w), x))


def by_depth(updates, _):
    """Each row's factor depends on its position, and on another row."""
    factor = lambda g: lax.broadcasted_iota(g.dtype, g.shape, 0) / DEPTH
    return jax.tree.map(lambda g: g * factor(g) + jnp.roll(g, 1, 0), updates)


@pytest.mark.parametrize("system", [ag, jax])
@pytest.mark.parametrize(
    ("loss", "optimizer", "donated"),
    [
        (scanned, optax.apply_if_finite(CLIPPED, 3), (0, 1)),
        (lambda w, x: scanned(w, x, jax.checkpoint(layer), reverse=True), MOMENTUM, ()),
        (lambda w, x: scanned(w, x) + scanned(w, -2 * x), optax.lars(0.1), (0, 1)),
        (with_outputs_and_decay, CLIPPED, (0,)),
        (cast_first, optax.chain(optax.stateless(by_depth), MOMENTUM), (0, 1)),
    ],
)
@pytest.mark.slow
def test_two_steps_agree_with_jax(system, loss, optimizer, donated):
    step = ag.compile(
        training(system, loss, optimizer), donate_argnums=donated, memory_budget="min"
    )
    reference = jax.jit(training(jax, loss, optimizer))
    ours, theirs = ((stacked(), optimizer.init(stacked())) for _ in range(2))
    with cheap_launches():
        assert len(step.explain(*ours, rows()).launches) > 2 * DEPTH
    for x in rows(2):
        ours, theirs = step(*ours, x), reference(*theirs, x)
    assert_close(ours, theirs, 2e-3 if loss is cast_first else 5e-5)


def test_a_row_that_is_still_to_be_read_is_not_overwritten():
    """Each layer's new weights replace those of a layer that has yet to run backward."""

    def step(system, weights, x):
        grads = system.grad(lambda rows: stack([{"up": u, "down": u.T} for u in rows], x))(
            list(jnp.unstack(weights))
        )
        return jnp.stack([2 * g for g in grads[::-1]])

    compiled = ag.compile(lambda *args: step(ag, *args), donate_argnums=0)
    with cheap_launches():
        assert_close(compiled(stacked()["up"], rows()), step(jax, stacked()["up"], rows()))


def test_new_weights_are_returned_and_read_again():
    def step(system, weights, x):
        weights = jax.tree.map(jnp.subtract, weights, system.grad(scanned)(weights, x))
        return weights, system.grad(scanned, 1)(weights, x)

    compiled = ag.compile(lambda *args: step(ag, *args), donate_argnums=0, memory_budget="min")
    with cheap_launches():
        assert_close(compiled(stacked(), rows()), step(jax, stacked(), rows()))


def test_steps_in_time_stay_in_their_loop():
    def loss(w, xs):
        return lax.scan(lambda h, x: (layer(w, h) + x, None), xs[0], xs)[0].sum()

    with cheap_launches():
        report = ag.compile(ag.grad(loss), memory_budget="min").explain(layers(1)[0], rows(32))
    assert len(list(report._program.schedule.launches(every_trip=False))) < 16
