import jax
import jax.numpy as jnp
import pytest
from jax import lax

import anfgrad as ag
from tests.support.budgets import bytes_of
from tests.support.layers import assert_close, normal

VIEWS = {
    "shifted": lambda x: (x[1:], x[:-1]),
    "time major": lambda x: (x.swapaxes(0, 1), x.swapaxes(0, 1)),
    "cut both sides of a transpose": lambda x: (
        x[:, 2:].transpose(1, 0, 2)[1:, 3:],
        x[3:, :-3].swapaxes(0, 1),
    ),
}


def loss(view, reverse, w, series):
    def trip(h, pair):
        h = jnp.tanh(h @ w + pair[0])
        return h, ((h - pair[1]) ** 2).mean()

    xs = view(series)
    return lax.scan(trip, jnp.zeros(xs[0].shape[1:]), xs, reverse=reverse)[1].mean()


@pytest.mark.parametrize(
    ("name", "system", "reverse"),
    [
        ("shifted", ag, False),
        ("time major", jax, False),
        ("cut both sides of a transpose", ag, True),
    ],
)
def test_a_scan_reads_its_rows_with_no_copy_of_the_data(name, system, reverse):
    args = normal(0, 8, 8), normal(1, 1, 67, 67, 8)[0]
    fn = lambda *args: loss(VIEWS[name], reverse, *args)
    step = ag.compile(system.grad(fn), memory_budget=bytes_of(args) + args[1].nbytes * 9 // 10)
    assert_close(step(*args), jax.grad(fn)(*args), 1e-4)


def test_data_that_gets_a_gradient_is_left_alone():
    args = normal(0, 8, 8), normal(1, 1, 67, 67, 8)[0]
    fn = lambda *args: loss(VIEWS["shifted"], False, *args)
    step = ag.compile(ag.grad(fn, (0, 1)), memory_budget="min")
    assert_close(step(*args), jax.grad(fn, (0, 1))(*args), 1e-4)
    assert "dynamic_slice" not in step.explain(*args).ir("recompute.rebuild")
