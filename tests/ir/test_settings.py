"""An equation keeps the JAX settings that it was traced under, and new ones mean a new trace."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh

import anfgrad as ag
from tests.support.api import counted
from tests.support.layers import assert_close, cheap_launches, normal

X = normal(0, 128, 128)


def in_float64(fn):
    """`fn(y + 1e-6) - fn(y)` is noise in float32. The result is of order one."""

    def region(x):
        with jax.enable_x64(True):
            y = x.astype(jnp.float64) + 100
            return ((fn(y + 1e-6) - fn(y)) * 1e6).astype(jnp.float32)

    return region


def repeated(y):
    for _ in range(12):
        y = y + jnp.sin(y @ y.T * 1e-7) * 0.1
    return y


REGIONS = {
    "product": lambda y: y @ y.T,
    "convolution": lambda y: lax.conv(y[None, None], y[None, None, :3, :3], (1, 1), "SAME"),
    "scan": lambda y: lax.scan(lambda c, row: (c + jnp.sin(row) * 0.1, c), y[0], y)[1],
    "branch": lambda y: lax.cond(y[0, 0] > 0, lambda: y * 0.1, lambda: -y),
    "softmax": lambda y: jax.nn.softmax(y * y * 0.01),
    "relu and sort": lambda y: jnp.sort(jax.nn.relu(y * y * 0.1)),
    "layers": repeated,
}


@pytest.mark.parametrize("budget", [None, "min"])
@pytest.mark.parametrize("fn", REGIONS.values(), ids=REGIONS)
def test_a_float64_region_in_a_float32_step(fn, budget):
    def loss(x):
        return (in_float64(fn)(x) * jnp.cos(jnp.arange(128.0))).sum() / 128

    with jax.enable_x64(True):  # JAX's own backward pass has no region.
        expected = jax.jit(jax.value_and_grad(lambda x: loss(x).astype(jnp.float32)))(X)
    with cheap_launches():
        found = ag.compile(ag.value_and_grad(loss), memory_budget=budget)(X)
    assert_close(found, expected, 1e-2)


def test_a_float64_result_and_then_a_float64_step():
    def widened(x):
        with jax.enable_x64(True):
            y = x.astype(jnp.float64)
            return y @ y.T

    expected = np.asarray(X, np.float64) @ np.asarray(X, np.float64).T
    assert_close(ag.compile(widened)(X), expected, 1e-12)
    with jax.enable_x64(True):
        assert_close(ag.compile(lambda y: y @ y.T)(np.asarray(X, np.float64)), expected, 1e-12)


@pytest.mark.parametrize("inside", [True, False])
def test_slices_draw_the_bits_that_were_traced(inside):
    def dropped(key, x):
        with jax.threefry_partitionable(inside):
            return jnp.where(jax.random.bernoulli(key, 0.5, (512, 512)), x @ x.T, 0) @ x

    args = jax.random.key(0), normal(0, 512, 8)
    with jax.threefry_partitionable(not inside):
        step = ag.compile(dropped, memory_budget="min")
        assert_close(step(*args), jax.jit(dropped)(*args))
        assert ("threefry2x32(" in step.explain(*args).ir("opt_b")) == inside


def test_a_product_keeps_the_precision_that_was_traced():
    def loss(x):
        with jax.default_matmul_precision(None):
            return (x @ x.T).sum()

    with jax.default_matmul_precision("highest"):
        assert "HIGHEST" not in ag.compile(ag.grad(loss)).explain(X).ir()


def test_the_user_s_strictness_is_not_applied_to_our_code():
    def loss(x):
        y = jax.nn.softmax((x @ x.T).astype(jnp.bfloat16)).astype(jnp.float32) @ x
        y = lax.scan(lambda c, row: (jnp.tanh(c + row), c), y[0], y)[1]
        return jnp.where(y > 0, y, 0).max(0).sum()

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found = ag.compile(ag.grad(loss), memory_budget="min")(X)
        assert_close(found, jax.jit(jax.grad(loss))(X), 0.05)


@contextlib.contextmanager
def configured(name, value):
    before = getattr(jax.config, name)
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)


SCALE = jax.make_user_context(1.0)
CHANGES = {
    "user context": functools.partial(SCALE, 5.0),
    "seed offset": functools.partial(configured, "jax_random_seed_offset", 1),
    "generator": functools.partial(jax.default_prng_impl, "rbg"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_setting_selects_a_trace(change):
    def draw(x):
        return SCALE.value * x + jax.random.normal(jax.random.key(0))

    step, traces = counted(draw)
    before = step(1.0)
    with change():
        assert step(1.0) == pytest.approx(draw(1.0)) != before
    assert step(1.0) == before and len(traces) == 2


def test_the_devices_of_the_current_mesh_select_a_program():
    step = ag.compile(lambda x: x + 1)
    for devices in (jax.devices()[:2], jax.devices()[2:4]):
        with jax.set_mesh(Mesh(np.array(devices), ("d",))):
            assert step(np.ones(2)).devices() == set(devices)
