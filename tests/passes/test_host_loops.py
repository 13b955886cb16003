"""A loop whose body holds repeated layers runs as repeated launches, with the values of a scan."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import anfgrad as ag
from tests.support.budgets import bytes_of, layers, rows, stack
from tests.support.layers import accelerator, assert_close, cheap_launches

CLIPPED = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.1, momentum=0.9))


def accumulation(system, loop):
    def step(weights, state, xs):
        def add(total, x):
            value, grads = system.value_and_grad(stack)(weights, x)
            return jax.tree.map(jnp.add, total, grads), value

        zeros = jax.tree.map(jnp.zeros_like, weights)
        if loop == "fori_loop":
            total, losses = lax.fori_loop(0, len(xs), lambda i, t: add(t, xs[i])[0], zeros), None
        else:
            total, losses = lax.scan(add, zeros, xs, reverse=loop == "reverse")
        updates, state = CLIPPED.update(total, state)
        return optax.apply_updates(weights, updates), state, losses

    return step


def arguments(depth):
    return layers(depth), CLIPPED.init(layers(depth)), rows(3)


@pytest.mark.parametrize(
    ("system", "loop", "options"),
    [
        (ag, "scan", {"donate_argnums": (0, 1)}),
        (ag, "reverse", {}),
        (ag, "fori_loop", {"memory_budget": "min"}),
        (jax, "scan", {}),
    ],
)
@pytest.mark.slow
def test_accumulation_compiles_a_layer_once(system, loop, options):
    step = ag.compile(accumulation(system, loop), **options)
    with cheap_launches():
        shallow, deep = step.explain(*arguments(12)), step.explain(*arguments(24))
    assert deep.executables <= shallow.executables + 1
    assert len(deep.launches) >= 3 * 2 * 24
    assert_close(step(*arguments(12)), jax.jit(accumulation(jax, loop))(*arguments(12)))


@pytest.mark.parametrize("target", [cheap_launches, lambda: accelerator(launch_seconds=1e-12)])
def test_gradients_are_summed_in_place(target):
    weights, state, xs = arguments(24)
    step = ag.compile(accumulation(ag, "scan"), donate_argnums=(0, 1))
    with target():
        working = step.explain(weights, state, xs[:, :1]).peak_bytes - bytes_of(weights, state)
    assert working < 1.5 * bytes_of(weights)


def descend(weights, x, system=ag):
    value, grads = system.value_and_grad(stack)(weights, x)
    return jax.tree.map(lambda w, g: w - 0.1 * g, weights, grads), value


def test_sink_compiles_a_layer_once_and_leaves_its_arguments_alone():
    weights, xs = layers(12), rows(4)
    step = ag.compile(lambda weights, xs: ag.sink(descend, weights, xs))
    with cheap_launches():
        assert step.explain(weights, xs).executables == step.explain(layers(24), xs).executables
    assert_close(step(weights, xs), lax.scan(lambda w, x: descend(w, x, jax), weights, xs))
    assert_close(weights, layers(12), 0)


@pytest.mark.parametrize("donated", [(), (0, 1, 2)])
def test_carries_that_are_shared_swapped_unchanged_or_read_afterwards(donated):
    def run(system, weights, frozen, other, xs):
        def trip(carry, x):
            weights, frozen, a, b, count, key = carry
            weights, value = descend(weights, x + frozen + a, system)
            return (weights, frozen, b, a + value, count + 1, jax.random.split(key)[0]), b

        last, ys = lax.scan(trip, (weights, frozen, other, other, 0, jax.random.key(0)), xs)
        return (*last[:-1], jax.random.key_data(last[-1])), ys, weights[0], other

    made = lambda: (layers(8), jnp.ones(8), jnp.arange(8.0) / 8, rows(3))
    step, args = ag.compile(lambda *args: run(ag, *args), donate_argnums=donated), made()
    with cheap_launches():
        assert len(step.explain(*args).launches) > 3 * 16
    found = step(*args)
    assert_close(found, jax.jit(lambda *args: run(jax, *args))(*made()))
    if not donated:
        assert_close(args, made(), 0)


def test_keys_are_stacked_by_a_loop_and_from_cells():
    def run(system, weights, xs):
        def trip(carry, x):
            key, weights = jax.random.split(carry[0])[0], descend(carry[1], x, system)[0]
            return (key, weights), key

        (_, weights), keys = lax.scan(trip, (jax.random.key(0), weights), xs)
        folded = ag.cell(jax.random.fold_in) if system is ag else jax.random.fold_in
        others = jnp.stack([folded(keys[0], i) for i in range(3)])
        return weights, jax.random.key_data(jnp.concatenate([keys, others]))

    args = layers(8), rows(2)
    with cheap_launches():
        found = ag.compile(lambda *args: run(ag, *args))(*args)
    assert_close(found, run(jax, *args))


def test_nested_loops_print_and_write_parameters_on_every_trip(capsys):
    weights, seen = jax.tree.map(ag.Parameter, layers(8)), []
    is_parameter = lambda x: isinstance(x, ag.Parameter)

    def one(_, x):
        new, value = descend(jax.tree.map(lambda p: p.value, weights, is_leaf=is_parameter), x)
        jax.tree.map(lambda p, w: p.assign(w), weights, new, is_leaf=is_parameter)
        ag.print(value)
        return None, None

    xs, expected = rows(2, 2), layers(8)
    step = ag.compile(lambda xs: lax.scan(lambda _, xs: lax.scan(one, None, xs), None, xs))
    with cheap_launches():
        assert len(step.explain(xs).launches) > 4 * 16
    step(xs)
    jax.effects_barrier()
    for x in xs.reshape(4, *xs.shape[2:]):
        expected, value = jax.jit(lambda w, x: descend(w, x, jax))(expected, x)
        seen.append(value)
    np.testing.assert_allclose(list(map(float, capsys.readouterr().out.split())), seen, rtol=1e-4)
    assert_close(jax.tree.map(lambda p: p.value, weights, is_leaf=is_parameter), expected)
