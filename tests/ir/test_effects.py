"""Prints, callbacks and refs happen once each, in order, however much is recomputed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from numpy.testing import assert_allclose

import anfgrad as ag

SCALAR = jax.ShapeDtypeStruct((), jnp.float32)
MARKS = [lambda fn: fn, ag.cell, ag.recompute, ag.recompute(outputs=True)]


def printed(capsys):
    jax.effects_barrier()
    return capsys.readouterr().out.splitlines()


def noisy(x):
    ag.print("ag", x)
    jax.debug.print("debug {}", x, ordered=True)
    io_callback(lambda x: print("io", x), None, lax.stop_gradient(x), ordered=True)
    print("builtin", x)
    return x * x


def noise(*values):
    return [f"{kind} {x}" for x in values for kind in ("ag", "debug", "io", "builtin")]


@pytest.mark.parametrize("budget", [None, "min"])
@pytest.mark.parametrize("mark", MARKS)
def test_effects_are_not_repeated_by_recomputation(capsys, mark, budget):
    step = ag.compile(ag.grad(lambda x: mark(noisy)(mark(noisy)(x))), memory_budget=budget)
    assert (step(2.0), step(3.0)) == (32, 108)
    assert printed(capsys) == noise(2.0, 4.0, 3.0, 9.0)


@pytest.mark.parametrize("runner", [lambda fn: fn, ag.compile])
def test_effects_are_not_repeated_by_a_while_loops_gradient(capsys, runner):
    def f(x):
        while x < 100:
            x = noisy(x)
        return x

    assert runner(ag.grad(f))(2.0) == 8 * 2**7
    assert printed(capsys) == noise(2.0, 4.0, 16.0)


def test_only_the_branch_that_is_taken_prints(capsys):
    def f(x):
        return lax.scan(lambda x, go: (lax.cond(go, noisy, lambda x: x, x), None), x, flags)[0]

    flags = jnp.array([True, False, True])
    assert ag.compile(ag.grad(ag.grad(ag.recompute(f))))(2.0) == 48
    assert printed(capsys) == noise(2.0, 4.0)


@pytest.mark.parametrize("runner", [lambda fn: fn, ag.compile])
def test_a_pullback_replays_nothing(capsys, runner):
    def f(x):
        pullback = ag.vjp(lambda x: noisy(noisy(x)), x)[1]
        return pullback(1.0) + pullback(2.0)

    assert runner(f)(2.0) == (32, 64)
    assert printed(capsys) == noise(2.0, 4.0)


def test_the_backward_pass_uses_what_a_callback_gave():
    draws = iter(range(2, 99))

    @ag.recompute
    def scaled(x):
        return x * io_callback(lambda: jnp.float32(next(draws)), SCALAR, ordered=True)

    f = lambda x: lax.scan(lambda x, _: (scaled(x), None), scaled(x), length=2)[0]
    assert ag.compile(ag.value_and_grad(f))(1.0) == (24, 24)
    assert next(draws) == 5


def test_a_pure_callback_under_recompute():
    def f(x):
        return x * jax.pure_callback(lambda x: x + 1, SCALAR, lax.stop_gradient(x))

    assert ag.compile(ag.value_and_grad(ag.recompute(f)))(2.0) == (6, 3)


@pytest.mark.parametrize("mark", MARKS)
def test_a_ref_is_updated_once(mark):
    stat = jax.new_ref(jnp.float32(0))

    def f(x):
        old = stat[...]
        stat[...] = 0.5 * old + 0.5 * lax.stop_gradient(x.mean())
        return ((x - old) ** 2).sum()

    value, gradient = ag.compile(ag.value_and_grad(mark(f)))(jnp.array([2.0, 6.0]))
    assert_allclose([value, *gradient, stat[...]], [40, 4, 12, 2])


def test_a_while_loops_gradient_refuses_to_replay_a_ref():
    def f(x, factor):
        def body(x):
            factor[...] += 1
            return x * factor[...]

        return lax.while_loop(lambda x: x < 20, body, x)

    factor = jax.new_ref(jnp.float32(1))
    with pytest.raises(ag.CompileError, match="run this code again"):
        ag.compile(ag.grad(f))(1.0, factor)
    assert factor[...] == 1


def test_print_shows_parameters_trees_and_constants_on_each_call(capsys):
    p = ag.Parameter(1)

    @ag.compile
    def f():
        ag.print("{start}")
        p.assign_add(1)
        ag.print(p, [p * 2, "x"], sep="|")

    f(), f()
    ag.print(p)
    assert printed(capsys) == [
        "{start}",
        "2|[array(4, dtype=int32), 'x']",
        "{start}",
        "3|[array(6, dtype=int32), 'x']",
        "3",
    ]


def test_a_printed_dict_keeps_its_order(capsys):
    ag.compile(lambda x: print({"loss": x, "by": {"z": 1, "a": [2 * x]}}))(1.0)
    x = np.asarray(1.0, np.float32)
    assert printed(capsys) == [str({"loss": x, "by": {"z": 1, "a": [np.asarray(2 * x)]}})]


def test_under_vmap_only_the_elements_that_take_a_path_print(capsys):
    def report(x, trips):
        if x > 0:
            print("positive", x)
        for i in range(trips):
            ag.print("trip", i)
        return x

    ag.compile(jax.vmap(report))(jnp.array([-1.0, 2.0]), jnp.array([0, 2]))
    assert printed(capsys) == ["positive 2.0", "trip 0", "trip 1"]


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_write_under_a_condition_that_vmap_batches_is_refused(in_a_loop):
    count = ag.Parameter(0)

    def tally(n):
        if in_a_loop:
            for _ in range(n):
                count.assign_add(1)
        elif n > 0:
            count.assign_add(1)

    with pytest.raises(ag.CompileError, match=r"test_effects.py:\d+: a Parameter is written"):
        ag.compile(lambda ns: jax.vmap(tally)(ns))(jnp.arange(3))
    assert count.value == 0
