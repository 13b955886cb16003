"""Large values run in slices. ANFGRAD_PROGRAMS sets how many random programs are tried."""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import anfgrad as ag
from tests.support.budgets import assert_fits
from tests.support.layers import assert_close, device, normal

LENGTH = 251  # A prime, so no size of slice divides it.


def attention(w, x, key, rate=0.0):
    scores = jnp.where(jnp.tri(LENGTH, dtype=bool), (x @ w) @ x.T, -1e9)
    weights = jax.nn.softmax(scores)
    if rate:
        weights *= jax.random.bernoulli(key, 1 - rate, weights.shape)
    return ((weights @ x) ** 2).sum()


def library_attention(w, x, key):
    q = (x @ w).reshape(1, LENGTH, 2, 4)
    return (jax.nn.dot_product_attention(q, q[:, :, :1], q[:, :, 1:], is_causal=True) ** 2).sum()


def smoothed_labels(w, x, key):
    targets = optax.smooth_labels(jax.nn.one_hot(jnp.arange(LENGTH)[::-1], LENGTH), 0.1)
    return optax.softmax_cross_entropy((x @ w) @ x.T, targets).mean()


def flattened_logits(w, x, key):
    logits = (x[1:].reshape(2, -1, 8) @ w) @ x.T
    labels = jnp.arange(LENGTH - 1)[::-1]
    return optax.softmax_cross_entropy_with_integer_labels(logits.reshape(-1, LENGTH), labels).sum()


def distances(w, x, key):
    return jnp.exp(-(((x @ w)[:, None] - x[None]) ** 2).sum(-1)).mean()


LOSSES = {
    "attention with dropout": lambda *args: attention(*args, rate=0.2),
    "library attention": library_attention,
    "smoothed labels": smoothed_labels,
    "flattened logits": flattened_logits,
    "distances": distances,
}
ARGUMENTS = (normal(0, 8, 8), normal(1, 1, LENGTH, 8)[0], jax.random.key(0))


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_a_gradient_fits_in_less_than_its_largest_value(loss):
    step_of = lambda system: system.value_and_grad(loss, (0, 1))
    report = assert_fits(step_of, ARGUMENTS, 0.25, fuse=False)
    assert "Chunked" in str(report)


def test_inference_is_chunked_too():
    assert_fits(lambda _: attention, ARGUMENTS, 0.3, fuse=False)


def test_slices_of_a_bfloat16_sum_are_added_in_float32():
    def totals(x, y):
        return (x[:, None] * y[None]).T @ x

    x, y = jnp.ones(4001, jnp.bfloat16), jnp.ones(2, jnp.bfloat16)
    with device(chunk_bytes=16):
        step = ag.compile(totals)
        np.testing.assert_array_equal(step(x, y), jnp.full(2, 4001, jnp.bfloat16))


# Each takes two large values of one shape. Every axis has one length, so a mixed-up axis shows.
SIDE = 7
OPERATIONS = [
    lambda a, b, axis: a * b,
    lambda a, b, axis: jnp.sin(a) + b,
    lambda a, b, axis: jax.nn.softmax(a, axis) + b,
    lambda a, b, axis: a - b.mean(axis, keepdims=True),
    lambda a, b, axis: a - b.mean(axis),
    lambda a, b, axis: a * jnp.cos(b.max(axis))[:, None],
    lambda a, b, axis: a / (1 + (b**2).mean()),
    lambda a, b, axis: jnp.moveaxis(a, axis, 0) + b,
    lambda a, b, axis: jnp.tanh(a @ b),
    lambda a, b, axis: jnp.tanh(jnp.einsum("ijk,ljk->il", a, b))[..., None] + a,
    lambda a, b, axis: jnp.cumsum(a, axis) / SIDE,
    lambda a, b, axis: jnp.flip(a, axis) - b,
    lambda a, b, axis: jnp.roll(a, 2, axis) * b,
    lambda a, b, axis: jnp.concatenate(jnp.split(a, [3], axis)[::-1], axis),
    lambda a, b, axis: _halves(jnp.concatenate([a, b], axis), axis),
    lambda a, b, axis: jnp.where(lax.broadcasted_iota(int, a.shape, axis) > 2, a, b),
    lambda a, b, axis: jnp.tril(a) + b,
    lambda a, b, axis: jnp.take_along_axis(a, jnp.argmax(b + RAMP, axis, keepdims=True), axis) * b,
    lambda a, b, axis: jnp.take(a, jnp.arange(SIDE) ** 2 % SIDE, axis) + b,
    lambda a, b, axis: jax.nn.softmax(a.reshape(SIDE, -1), axis % 2).reshape(a.shape) + b,
    lambda a, b, axis: jax.nn.softmax(a.reshape(-1, SIDE), axis % 2).reshape(a.shape) + b,
    lambda a, b, axis: jnp.tanh(lax.conv(a, b[:, :, :3], (1,), "SAME")),
    lambda a, b, axis: a * jax.random.bernoulli(jax.random.key(axis), 0.7, a.shape),
    lambda a, b, axis: a + jax.random.normal(jax.random.PRNGKey(axis), a.shape),
]
RAMP = 100.0 * np.random.default_rng(0).permutation(SIDE**3).reshape(SIDE, SIDE, SIDE)


def _halves(x, axis):
    first, second = jnp.split(x, 2, axis)
    return jnp.sin(first) * jnp.moveaxis(second, axis, -1)


@pytest.mark.parametrize("seed", range(9, 9 + int(os.environ.get("ANFGRAD_PROGRAMS", "4"))))
def test_a_random_program_gives_in_slices_what_it_gives_whole(seed):
    rng = random.Random(seed)
    steps = [
        (rng.choice(OPERATIONS), rng.randrange(count), rng.randrange(3))
        for count in range(2, rng.randint(4, 7))
    ]

    def loss(x, y):
        values = [x[:, :, None] * y, jnp.sin(x[:, None] + y)]
        for operation, other, axis in steps:
            values.append(operation(values[-1], values[other], axis))
        return (values[-1] ** 2).mean(), values[-2].sum(seed % 3)

    args = (normal(seed, 1, SIDE, SIDE)[0], normal(seed + 1, SIDE, SIDE))
    with device(chunk_bytes=rng.choice([200, 500, 700])):
        found = ag.compile(ag.value_and_grad(loss, (0, 1), has_aux=True))(*args)
    assert_close(found, jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))(*args), 2e-4)


def test_a_bitcast_that_changes_width_runs_in_slices():
    def signs(x):
        octets = jax.lax.bitcast_convert_type(x @ x.T, jnp.uint8)
        return (octets[..., 3] >> 7).astype(jnp.float32) @ x

    x = jnp.sign(normal(0, 512, 9))
    step = ag.compile(signs, memory_budget="min")
    assert (step(x) == signs(x)).all() and step.explain(x).peak_bytes < 512 * 512


def test_each_loop_that_looks_for_a_maximum_takes_it_from_its_own_slice():
    def loss(w, x):
        hidden = x @ w
        largest = (hidden + 0.37 * jnp.cos(hidden)).max(1)
        return jnp.tanh(hidden * jnp.tanh(jnp.sin(largest).mean())).sum()

    args = normal(0, 8, 16), normal(1, 32, 5, 8)
    with device(chunk_bytes=2048):
        step = ag.compile(ag.grad(loss))
        assert_close(step(*args), jax.jit(jax.grad(loss))(*args))
        graphs = step.explain(*args).stages[-1].graph.walk()
    searching = [graph for graph in graphs if any(node.op.name == "eq" for node in graph.nodes)]
    assert searching and all("reduce_max" in graph.features for graph in searching)


def test_a_large_table_is_neither_transposed_nor_given_a_second_gradient():
    def loss(table, x):
        return jax.nn.logsumexp(x @ table.T, -1).mean()

    args = normal(0, 4099, 32), normal(1, 256, 32)
    step = ag.compile(ag.grad(loss), memory_budget=int(2.6 * args[0].nbytes))
    assert_close(step(*args), jax.grad(loss)(*args), 1e-4)
