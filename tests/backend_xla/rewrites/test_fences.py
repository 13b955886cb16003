"""A residual stream is fenced, so that XLA does not copy its sums into every reader."""

import functools

import jax
import jax.numpy as jnp
import pytest

import anfgrad as ag
from anfgrad.backend_xla.rewrites.fences import fence_long_chains
from anfgrad.backend_xla.targets import target_of
from tests.support.graphs import after, op_names
from tests.support.layers import launches

X = jnp.ones((32, 32))
SUMS = [lambda x, product: x + product + 1, lambda x, product: x + (product + 1)]


def stream(add, layers, x):
    for _ in range(layers):
        x = add(x, x[:, :1] @ X[:1])
    return x


@pytest.mark.parametrize("add", SUMS)
@pytest.mark.parametrize(("layers", "fences"), [(2, 0), (7, 2)])
def test_a_long_sum_is_fenced_however_it_is_parenthesised(add, layers, fences):
    fence = functools.partial(fence_long_chains, target=target_of(jax.devices("cpu")[0]))
    graph = after(fence, functools.partial(stream, add, layers), X)
    assert op_names(graph).count("Fence") == fences


def test_the_fences_reach_the_executable():
    report = ag.compile(functools.partial(stream, SUMS[0], 4)).explain(X)
    (launch,) = launches(report)
    assert "Fence" in op_names(launch.part.graph)
