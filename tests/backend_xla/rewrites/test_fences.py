"""Fences go where XLA's fusion or scheduling would undo the passes' work, and nowhere else."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import anfgrad as ag
from anfgrad.backend_xla.rewrites.fences import fence_long_chains
from anfgrad.backend_xla.targets import target_of
from tests.support.budgets import layer, layers, rows, stack
from tests.support.graphs import after, op_names
from tests.support.layers import accelerator, assert_close

X = jnp.ones((32, 32))
SUMS = [lambda x, product: x + product + 1, lambda x, product: x + (product + 1)]


def stream(add, depth, x):
    for _ in range(depth):
        x = add(x, x[:, :1] @ X[:1])
    return x


@pytest.mark.parametrize("add", SUMS)
@pytest.mark.parametrize(("depth", "fences"), [(2, 0), (7, 2)])
def test_a_long_sum_is_fenced_however_it_is_parenthesised(add, depth, fences):
    fence = functools.partial(fence_long_chains, target=target_of(jax.devices("cpu")[0]))
    graph = after(fence, functools.partial(stream, add, depth), X)
    assert op_names(graph).count("Fence") == fences


def test_the_fences_are_in_the_report_and_reach_xla():
    with mock.patch.object(lax, "optimization_barrier", wraps=lax.optimization_barrier) as barrier:
        report = ag.compile(functools.partial(stream, SUMS[0], 4)).explain(X)
    assert "Fence(" not in report.ir("group")
    assert report.ir("partition").count("Fence(") == report.ir().count("Fence(") == 1
    assert barrier.call_count == 1


def test_the_layers_of_one_launch_are_fenced_in_sequence():
    loss = functools.partial(stack, layer=ag.recompute(layer))
    report = ag.compile(ag.grad(loss)).explain(layers(2), rows())
    assert report.ir("lower").count("Fence(") > report.ir("partition").count("Fence(")


def test_a_launch_of_one_layer_on_an_accelerator_drops_the_fence_at_its_entry():
    args = layers(8), rows()
    step = ag.compile(ag.grad(functools.partial(stack, layer=ag.recompute(layer))))
    with accelerator(launch_seconds=1e-12):
        assert_close(step(*args), jax.jit(jax.grad(stack))(*args))
    report = step.explain(*args)
    assert "Fence(" in report.ir("partition.split") and "Fence(" not in report.ir()
