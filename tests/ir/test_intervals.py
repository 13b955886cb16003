"""Every value of a random graph of scalars lies within the interval that is worked out for it."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from anfgrad.ir.attention.intervals import Interval, intervals
from anfgrad.ir.evaluator import pointwise
from anfgrad.ir.graph import Var
from tests.support.graphs import graph_of

UNARY = [jnp.negative, jnp.abs, jnp.square, jnp.sign, jnp.tanh, jnp.exp, jnp.sqrt, jnp.floor]
UNARY += [lambda x, t=t: x.astype(t).astype(np.int32) for t in (bool, np.int8, np.uint8)]
BINARY = [jnp.add, jnp.subtract, jnp.multiply, jnp.divide, jnp.maximum, jnp.minimum]
BINARY += [lambda x, y: x.astype(np.int32) // 3 + y.astype(np.int32) % 4, lambda x, _: x * 2**29]
TESTS = [jnp.less, jnp.less_equal, jnp.greater, jnp.greater_equal, jnp.equal, jnp.not_equal]


def program(seed, *values):
    rng, values = random.Random(seed), list(values)
    for _ in range(8):
        x, y, z = rng.choices(values, k=3)
        test = rng.choice(TESTS)(x, y) & ~rng.choice(TESTS)(z, 2) | (z > 9)
        kinds = (
            lambda: rng.choice(UNARY)(x),
            lambda: rng.choice(BINARY)(x, y),
            lambda: jnp.where(test, y, z),
        )
        values.append(rng.choice(kinds)())
    return values[3:]


@pytest.mark.parametrize("xp", [np, pytest.param(jnp, marks=pytest.mark.slow)])
def test_an_interval_holds_every_value(xp):
    narrow = 0
    for seed in range(8):
        rng = np.random.default_rng(seed)
        lows = [rng.integers(-9, 9, (200, 1)).astype(t) for t in (np.int32, np.int32, np.float32)]
        points = [low + rng.integers(0, 3, (200, 16)).astype(low.dtype) for low in lows]
        graph = graph_of(lambda *xs, seed=seed: program(seed, *xs), *(x[0, 0] for x in lows))
        ranges = intervals(graph, [Interval(xp.asarray(x), xp.asarray(x + 2)) for x in lows], xp)
        values = jax.jit(lambda *xs, graph=graph: pointwise(graph, xs))(*points)
        for atom, value in zip(graph.outputs, values, strict=True):
            assert isinstance(atom, Var)
            low, high, value = (np.asarray(x, np.float64) for x in (*ranges[atom], value))
            slack = np.nan_to_num(1e-5 * np.abs(value), posinf=0)
            assert not ((value + slack < low) | (value - slack > high)).any(), seed
            narrow += np.mean(high - low < 100)
    assert narrow > 30
