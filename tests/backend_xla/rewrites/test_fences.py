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
from tests.support import varying
from tests.support.budgets import layer, layers, rows, stack
from tests.support.graphs import after, op_names
from tests.support.layers import accelerator, assert_close
from tests.support.varying_programs import OPERATIONS, Program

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


@pytest.mark.slow
@pytest.mark.parametrize("by_jax", range(2))
@pytest.mark.parametrize("pad", [None, ag.Pad({"x": 1}, mask=None)])
@pytest.mark.parametrize("extreme", ["extremes", "segment maximum"])
def test_a_maximum_keeps_its_gradient_though_xla_would_round_its_operand_twice(
    extreme, pad, by_jax, optimised_machine_code
):
    program = Program(["corner", extreme], 1, by_jax, [(3, 13)])
    step, args = ag.compile(program.step(by_jax), pad=pad), program.arguments((3, 13))
    varying.check(step, program.step(2), *args)  # Op by op, since `jax.jit` loses it.


@pytest.mark.slow
def test_so_it_does_across_a_cell_that_has_no_fence(optimised_machine_code):
    def loss(mark, weights, x):
        for w in weights:
            x = mark(lambda x, w: OPERATIONS["extremes"](OPERATIONS["tail"](x, w), w) @ w)(x, w)
        return jnp.sin(x).sum()

    args = Program(["a", "b"], 1, 0, []).arguments((3, 13))
    with accelerator():
        step = ag.compile(ag.grad(functools.partial(loss, ag.cell), 1))
        varying.check(step, jax.grad(functools.partial(loss, lambda f: f), 1), *args)
