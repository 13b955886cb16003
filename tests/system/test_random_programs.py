"""Random programs, to second order. ANFGRAD_PROGRAMS sets how many; ANFGRAD_FIRST_SEED, which."""

import os

import jax
import numpy as np
import pytest

import anfgrad as ag
from anfgrad.ad.differentiator import Differentiator
from anfgrad.ad.expand import expand_innermost
from anfgrad.ir import ops
from anfgrad.ir.evaluator import Interpreter
from anfgrad.ir.importer import trace
from anfgrad.ir.verifier import verify
from tests.support.array_programs import SHAPE, Program

FIRST = int(os.environ.get("ANFGRAD_FIRST_SEED", "4"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("ANFGRAD_PROGRAMS", "10")))
DIRECTION = np.random.default_rng(0).uniform(0.5, 1.5, (2, *SHAPE))
STEP = 1e-6


def derivatives(system, loss):
    """The value, the gradient, and the Hessian times `DIRECTION`."""

    def slope(point):
        value, gradient = system.value_and_grad(loss)(point)
        return sum((g * d).sum() for g, d in zip(gradient, DIRECTION)), (value, gradient)

    def all_three(point):
        curvature, (value, gradient) = system.grad(slope, has_aux=True)(point)
        return value, gradient, curvature

    return all_three


def unoptimised(loss, point):
    """The value and gradient from the captured graph, with no rewrite and nothing recomputed."""
    flat = lambda *point: jax.tree.leaves(ag.value_and_grad(loss)(point))
    graph = trace(flat, [jax.typeof(x) for x in point])
    while ops.J in graph.features:
        graph = expand_innermost(graph, Differentiator(lambda *_: (), {}))
    verify(graph)
    value, *gradient = Interpreter().run(graph, point)
    return value, gradient


def assert_close(found, expected, tolerance, what):
    found, expected = np.asarray(found), np.asarray(expected)
    assert np.isfinite(expected).all()
    scale = max(1.0, np.abs(expected).max())
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale, err_msg=what)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_program(seed):
    program = Program(seed)
    point = program.point
    with jax.enable_x64(True):
        ours = ag.compile(derivatives(ag, program.ours))
        theirs = jax.jit(derivatives(jax, program.plain))
        found = ours(point)
        for order, pair in enumerate(zip(found, theirs(point))):
            assert_close(*pair, 1e-9, f"derivative {order} against JAX")
        for order, pair in enumerate(zip(found, unoptimised(program.ours, point))):
            assert_close(*pair, 1e-9, f"derivative {order} against the unoptimised graph")

        ahead, behind = (ours(tuple(point + step * DIRECTION)) for step in (STEP, -STEP))
        slopes = [(np.asarray(a) - np.asarray(b)) / (2 * STEP) for a, b in zip(ahead, behind)]
        assert_close(np.sum(found[1] * DIRECTION), slopes[0], 1e-6, "finite differences")
        assert_close(found[2], slopes[1], 1e-6, "finite differences of the gradient")
