"""Each operation gives unpadded JAX's values and gradients, with NaN for its padding."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import anfgrad as ag
from tests.support import varying, varying_programs
from tests.support.varying_programs import OPERATIONS, Program, random_program

ROWS = ag.Pad({"x": 0}, 8, mask=None)
RANDOM = np.random.default_rng(0)
KEY = jax.random.key(0)


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATIONS)
def test_values_and_gradients(name):
    program = Program(["dense", name], 1, 0, [(3, 11), (4, 16)], batch_varies=True)
    assert varying_programs.check(program, calls=2) == {"masking"}


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 40))]
)
def test_random_programs(seed):
    assert varying_programs.check(random_program(seed))


@pytest.mark.slow
@pytest.mark.parametrize("by_jax", range(3))
@pytest.mark.parametrize("name", ["window", "custom rule", "recurrent", "flat"])
def test_second_derivatives(name, by_jax):
    assert varying_programs.check(Program(["dense", name], 2, by_jax, [(3, 11)])) == {"masking"}


def test_the_poison_reaches_a_function_that_forgets_its_mask():
    step = ag.compile(lambda x, mask: x.sum(), pad=ag.Pad({"x": 0}, 8))
    with pytest.raises(AssertionError):
        varying.check(step, np.sum, floats(5))


EDGES = {
    "minus infinity": lambda x: (
        lax.top_k(jnp.full_like(x, -jnp.inf).T, 2),
        (x - jnp.inf).argmax(0),
    ),
    "NaNs sort last": lambda x: jnp.argsort(jnp.log(x), 0),
    "descending": lambda x: jnp.argsort(jnp.round(x), 0, descending=True),
    "integers": lambda x: (
        (y := (10 * x).astype(np.int8)).max(0),
        y.min(0),
        jnp.bitwise_and.reduce(y | 12),
        jnp.bitwise_xor.reduce(y),
    ),
    "narrow indices": lambda x: x[jnp.array([0, 4, 200], np.uint8)],
    "median": lambda x: jnp.median(x, 0),
    "bfloat16": lambda x: (y := x.astype(jnp.bfloat16)) * y.shape[0] + y.max(0),
    "complex": lambda x: (x + 1j).prod(0) + (x * 1j).mean(),
    "a shape": lambda x: (x.shape, x.size, min(len(x), 6), max(len(x) // 2, 3), float(len(x))),
    "a length against an array": lambda x: (len(x) == jnp.arange(10), len(x) > jnp.arange(10)),
    "math": lambda x: x / math.sqrt(len(x)) * math.log(len(x)) * len(x) ** -2 + 2.0 ** len(x),
    "a length that shrinks": lambda x: jnp.pad(x, ((0, 20 - len(x)), (0, 0))),
    "an empty result": lambda x: (x[5:], x[5:].sum()),
    "a square": lambda x: jnp.tril(x @ x.T) + jnp.eye(len(x)),
    "a diagonal": lambda x: jnp.diag(x @ x.T),
    "draws": lambda x: (
        jax.random.normal(KEY, (2, len(x), 3)),
        jax.random.randint(KEY, (len(x), len(x)), 0, len(x)),
        jax.random.categorical(KEY, x, 0),
    ),
    "a while loop for each row": jax.vmap(
        lambda row: lax.while_loop(lambda y: ~((y**2).sum() > 50), lambda y: 2 * y, row)
    ),
    "a loop to the length": lambda x: lax.fori_loop(0, len(x), lambda i, y: y * 0.5 + x[i], x[0]),
    "counts": lambda x: jnp.bincount((x[:, 0] > 0).astype(int), length=3),
    "a correlation": lambda x: lax.conv(x.T[None], x.T[None, :, 1:], (1,), "VALID"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EDGES)
def test_edges(name):
    step = ag.compile(lambda x: EDGES[name](x), pad=ag.Pad({"x": 0}, mask=None))
    for rows in (5, 7, 8):
        x = floats(rows, 3)
        varying.check(step, jax.jit(EDGES[name]), x, tolerance=1e-2 if name == "bfloat16" else 1e-5)
    assert varying.is_masked(step, x)


def test_a_gradient_for_each_example():
    def each(system, w, x):
        gradient = system.grad(lambda w, row: jnp.log(jnp.abs(row @ w)).sum())
        return jax.vmap(gradient, (None, 0))(w, x).mean(0)

    step, args = ag.compile(lambda w, x: each(ag, w, x), pad=ROWS), (floats(3, 2), floats(5, 3))
    varying.check(step, lambda w, x: each(jax, w, x), *args)
    assert varying.is_masked(step, *args)


def test_a_custom_rule_that_closes_over_the_length():
    def loss(w, x):
        scale = jax.custom_vjp(lambda w: w)
        scale.defvjp(lambda w: (w, None), lambda _, ct: (ct / x.shape[0],))
        return (x @ scale(w)).sum()

    step, args = ag.compile(ag.grad(loss), pad=ROWS), (floats(3), floats(5, 3))
    varying.check(step, jax.grad(loss), *args)
    assert varying.is_masked(step, *args)


def test_a_pullback_takes_a_cotangent_with_padding():
    def pulled(system, w, x):
        y, pullback = system.vjp(lambda w: jnp.sin(x @ w), w)
        return pullback(y * x[:, :2])

    step = ag.compile(lambda w, x: pulled(ag, w, x), pad=ROWS)
    varying.check(step, lambda w, x: pulled(jax, w, x), floats(3, 2), floats(5, 3))


def test_an_axis_that_is_only_carried_takes_no_mask():
    step = ag.compile(lambda w, x: jax.nn.softmax(jnp.tanh(x @ w)).argmax(1), pad=ROWS)
    assert step.explain(floats(3, 2), floats(5, 3)).varying.masks == []


def test_slices_and_merged_axes_need_no_gather():
    def loss(w, x):
        rows = (x[:, 1:, ::2] @ w).reshape(-1, 2)
        return jax.nn.log_softmax(rows)[:, :1].mean()

    step, args = ag.compile(ag.grad(loss), pad=ag.Pad({"x": 1}, mask=None)), floats(2, 2)
    varying.check(step, jax.grad(loss), args, x := floats(3, 6, 4))
    assert "gather" not in step.explain(args, x).ir()
