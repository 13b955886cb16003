"""A differentiated scan is split into checkpointed levels, at any length."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import anfgrad as ag
from anfgrad.ir.evaluator import Evaluator
from anfgrad.ir.importer import trace
from anfgrad.passes.recompute.loops import LoopPolicy, with_loop_policy
from tests.support.budgets import assert_fits, layer, layers, rows, stack
from tests.support.layers import assert_close, normal


def recurrent(w, start, xs, reverse=False):
    def trip(carry, x):
        h, count = carry
        h = jnp.tanh(layer(w, h) + x)
        return (h, count + 1), h.mean() * count

    (h, _), ys = lax.scan(trip, (start, 0), xs, reverse=reverse)
    return h.mean() + (ys * jnp.arange(len(xs))).mean() / len(xs)


@pytest.mark.parametrize(
    ("length", "levels", "reverse"), [(5, 2, True), (12, 2, False), (29, 3, True), (67, 4, False)]
)
def test_levels_visit_every_trip_once_and_in_order(length, levels, reverse):
    def digest(xs):
        return list(lax.scan(lambda h, x: ((3 * h + x) % 1009, h), 1, xs, reverse=reverse))

    xs = jnp.arange(length) ** 2
    graph = trace(digest, [jax.typeof(xs)])
    split = with_loop_policy(graph, LoopPolicy(levels))
    assert split != graph
    assert_close(jax.jit(lambda xs: Evaluator().run(split, [xs]))(xs), jax.jit(digest)(xs), 0)


def test_a_scan_of_prime_length_fits_far_below_one_carry_a_trip():
    def step_of(system):
        return system.value_and_grad(lambda *args: recurrent(*args, reverse=True), (0, 1, 2))

    assert_fits(step_of, (layers(1)[0], rows(), normal(3, 211, 1, 8)), 0.025)


def test_a_scan_over_stacked_layers_keeps_only_its_carries():
    def loss(weights, x):
        def trip(x, w):
            return x + jnp.tanh(jax.nn.gelu(x @ w["up"]) @ w["down"]), None

        return (lax.scan(trip, x, weights)[0] ** 2).mean()

    weights = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers(7))
    assert_fits(lambda system: system.grad(loss), (weights, rows()), 0.2)


def test_accumulation_is_flat_in_the_number_of_microbatches():
    def step_of(system):
        def step(weights, batches):
            def add(total, x):
                return jax.tree.map(jnp.add, total, system.grad(stack)(weights, x)), None

            return lax.scan(add, jax.tree.map(jnp.zeros_like, weights), batches)[0]

        return step

    few = assert_fits(step_of, (layers(6), rows(2)), 0.5)
    more = rows(50).nbytes - rows(2).nbytes
    many = ag.compile(step_of(ag), memory_budget=few.peak_bytes + more + 1024)
    assert many.explain(layers(6), rows(50)).peak_bytes <= few.peak_bytes + more + 1024
