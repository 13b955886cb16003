"""Converted code through `ag.compile` and `ag.grad`."""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import anfgrad as ag
from tests.support.control_flow import failure_at_run_time, marked_line


def grow_until(r):
    total = r
    while total < 10.0:
        total = total * r
    return total


def return_from_loop(x):
    for k in range(5):
        x = 3.0 * x
        if x > 20.0:
            return x + k
    return -x


def index_after_loop(x, n):
    for k in range(n):  # noqa: B007
        x = x + 1.0
    return x * k


def int_becomes_float(x):
    total = 0
    while total < 2:
        total = total + 0.75 * x
    return total


def guarded_root(x):
    if x > 0:
        return jnp.sqrt(x)
    return 2 * x


@pytest.mark.parametrize(
    ("function", "rows"),
    [
        (grow_until, [((2.0,), 16, 32), ((3.0,), 27, 27), ((11.0,), 11, 1)]),
        (return_from_loop, [((1.0,), 29, 27), ((0.01,), -2.43, -243)]),
        (index_after_loop, [((2.0, np.int32(4)), 18, 3)]),
        (int_becomes_float, [((1.0,), 2.25, 2.25)]),
        (guarded_root, [((4.0,), 2, 0.25), ((0.0,), 0, 2), ((-1.0,), -2, 2)]),
    ],
)
def test_value_and_slope(function, rows):
    compiled = ag.compile(ag.value_and_grad(function))
    for args, value, slope in rows:
        np.testing.assert_allclose(compiled(*args), (value, slope), rtol=1e-5)


def test_parameters_in_branches_and_loops():
    trips, total = ag.Parameter(0), ag.Parameter(0.0)

    @ag.compile
    def step(x):
        while trips.value < 10 and x < 3:
            trips.assign_add(1)
            if x > 0:
                total.assign_add(x)
            x = x + 1
        return x

    assert step(-1.0) == 3.0
    assert (trips.value, total.value) == (4, 3.0)


def test_print_runs_once_for_each_execution(capsys):
    @ag.compile
    def count_down(n):
        while n > 0:
            print(f"{n:02d} left", n / 2, sep=": ")
            if n == 1:
                print("last")
            n -= 1
        return n

    count_down(2).block_until_ready()
    jax.effects_barrier()
    assert capsys.readouterr().out == "02 left: 1.0\n01 left: 0.5\nlast\n"


def test_an_assert_survives_differentiation():
    def f(x):
        assert x > 0, "needs a positive x"  # here
        return jnp.log(x)

    slope = ag.compile(ag.grad(f))
    assert slope(2.0) == 0.5
    assert f"{marked_line(f)}: needs a positive x" in failure_at_run_time(slope, -1.0)


def test_a_jitted_helper_that_prints_still_runs_under_plain_jax(capsys):
    @jax.jit
    def helper(x):
        print(x)
        return 2 * x

    assert ag.compile(lambda x: helper(x))(1.0) == 2.0
    assert helper(2.0) == 4.0


def test_the_ode_example_finds_the_true_rates():
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "fit_ode.py"))
    np.testing.assert_allclose(example["fit"](500), example["TRUE_RATES"], rtol=0.05)
