"""A mask that is made once for all layers sets no floor under a budget."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import anfgrad as ag
from anfgrad.passes.rebuild import rebuild_where_read
from tests.support.budgets import bytes_of
from tests.support.graphs import after, op_names
from tests.support.layers import assert_close, cheap_launches, normal

HEADS, SIZE = 2, 4


def distance(ids):
    return jnp.arange(len(ids))[:, None] - jnp.arange(len(ids))


BIASES = {
    "window": lambda ids, _: jnp.where((distance(ids) >= 0) & (distance(ids) < 9), 0, -1e9),
    "documents": lambda ids, _: jnp.where(ids[:, None] == ids, 0, -1e9),
    "slopes": lambda ids, table: -jnp.abs(distance(ids)) * table[0, :, None, None] ** 2,
    "buckets": lambda ids, table: table[jnp.clip(distance(ids), 0, 7)].transpose(2, 0, 1),
    "is_causal": lambda *_: None,
}


def loss_with(name, is_scanned=False):
    def loss(params, x, ids):
        weights, table = params
        bias = BIASES[name](ids, table)

        def layer(x, w):
            q = (x @ w).reshape(1, -1, HEADS, SIZE)
            return x + jax.nn.dot_product_attention(q, q, q, bias, is_causal=bias is None).reshape(
                x.shape
            ), None

        if is_scanned:
            return (lax.scan(layer, x, jnp.stack(weights))[0] ** 2).mean()
        for w in weights:
            x, _ = layer(x, w)
        return (x**2).mean()

    return loss


def arguments(length):
    params = [normal(i, 8, 8) for i in range(3)], normal(9, 8, HEADS)
    return params, normal(4, 1, length, 8)[0], jnp.arange(length) // 50


@pytest.mark.parametrize(
    ("name", "system", "is_scanned"),
    [
        *((name, ag, False) for name in BIASES),
        ("documents", jax, False),
        ("window", ag, True),
        ("documents", None, False),
    ],
)
@pytest.mark.slow
def test_the_least_memory_is_far_under_one_mask(name, system, is_scanned):
    of = lambda system: system.grad if system else lambda loss: loss
    step = ag.compile(of(system)(loss_with(name, is_scanned)), memory_budget="min")
    with cheap_launches():
        args = arguments(1536)
        assert step.explain(*args).peak_bytes - bytes_of(args) < 1536**2 / 2
    assert_close(step(*args), jax.jit(of(system and jax)(loss_with(name, is_scanned)))(*args), 1e-3)


def test_a_mask_that_is_made_ahead_of_the_gradient():
    def step(system, params, x, ids):
        bias = BIASES["documents"](ids, None)
        with mock.patch.dict(BIASES, given=lambda *_: bias):
            return system.grad(lambda x, params: loss_with("given")(params, x, ids), 1)(x, params)

    compiled, args = ag.compile(functools.partial(step, ag), memory_budget="min"), arguments(1536)
    assert compiled.explain(*args).peak_bytes - bytes_of(args) < 1536**2 / 2
    assert_close(compiled(*args), jax.jit(functools.partial(step, jax))(*args), 1e-3)


def test_only_what_is_cheap_and_made_from_small_values_is_rebuilt():
    def twice(make):
        def fn(row, square):
            value = make(row, square)
            return value @ square, square @ value

        run = lambda graph: rebuild_where_read(graph, 64)
        return op_names(after(run, fn, normal(0, 16), normal(1, 16, 16)))

    assert twice(lambda row, _: jnp.abs(row[:, None] - row)).count("abs") == 2
    assert twice(lambda row, square: jnp.abs(row - square)).count("abs") == 1
    assert twice(lambda row, _: jnp.abs(jnp.sort(row[:, None] - row))).count("abs") == 1
