"""Operations that XLA partitions wrongly give one device's values under every strategy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import anfgrad as ag
from tests.support.layers import assert_close, normal
from tests.support.meshes import mesh_of


def padded(*edges):
    return lambda y: lax.pad(y, 0.5, [edges, (0, 0, 0)])


def grouped(**groups):
    def convolve(y):
        image = y.reshape(16, 4, 4)
        kernel = jnp.cos(y[:8, : 8 // groups.get("feature_group_count", 1)]).reshape(8, -1, 2)
        return lax.conv_general_dilated(image, kernel, (1,), [(1, 0)], **groups)

    return convolve


# Each takes an array whose rows are examples, and whose columns are hidden units.
MOVES = {
    "merged stride": lambda y: y.ravel()[::7],
    "stride": lambda y: y[1::3, ::2],
    "stride past the end": lambda y: y[15::3],
    "interior padding": padded(0, 1, 3),
    "negative padding": padded(-2, 1, 0),
    "both paddings": padded(-2, -1, 5),
    "max pool": lambda y: lax.reduce_window(y, -np.inf, lax.max, (3, 3), (1, 1), [(0, 1)] * 2),
    "sum pool": lambda y: lax.reduce_window(y, 0.0, lax.add, (3, 1), (3, 1), [(1, 1), (0, 0)]),
    "feature groups": grouped(feature_group_count=2),
    "batch groups": grouped(batch_group_count=2),
    "late slice": lambda y: lax.dynamic_slice(y, [9 + (y[0, 0] > 9), 11], (12, 12)),
    "late update": lambda y: lax.dynamic_update_slice(y, jnp.cos(y[:6, :6]), (16, 16)),
}
STRATEGIES = {
    "data": ((4,), "data"),
    "fsdp": ((4,), "fsdp"),
    "tensor": ((4,), "tensor"),
    "both": ((2, 2), {"a": "fsdp", "b": "tensor"}),
}


def on_mesh(fn, shape, strategy):
    return ag.compile(fn, parallel=ag.Parallel(mesh_of(*shape), strategy, batch_argnums=1))


def weighted_sum(y):
    return (jnp.sin(y) * jnp.cos(jnp.arange(y.size)).reshape(y.shape)).sum()


@pytest.mark.parametrize(
    "strategy",
    [
        pytest.param(strategy, id=name, marks=() if name == "fsdp" else pytest.mark.slow)
        for name, strategy in STRATEGIES.items()
    ],
)
@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_moving_along_a_split_axis(move, strategy):
    def loss(w, x):
        return weighted_sum(move(x @ w)) + weighted_sum(move(w))

    args = normal(0, 16, 16), 4 * normal(1, 16, 16)
    found = on_mesh(ag.value_and_grad(loss), *strategy)(*args)
    assert_close(found, jax.jit(jax.value_and_grad(loss))(*args), 1e-4)


@pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)
def test_depthwise_layers_in_a_loop_leave_the_batch_split(strategy):
    def loss(kernels, x):
        def layer(x, kernel):
            y = lax.conv_general_dilated(x, kernel, (1,), "SAME", feature_group_count=4)
            return jnp.tanh(y), None

        return jnp.sin(lax.scan(layer, x, kernels)[0]).sum()

    args = normal(0, 3, 4, 1, 3), normal(1, 8, 4, 10)
    step = on_mesh(ag.grad(loss), *strategy)
    assert_close(step(*args), jax.jit(jax.grad(loss))(*args), 1e-4)
    if strategy[1] == "data":
        assert not any("all-gather" in each.as_text() for each in step.explain(*args).launches)


def test_a_stride_along_another_axis_leaves_the_batch_split():
    step = on_mesh(ag.grad(lambda w, x: jnp.sin((x @ w)[:, ::3]).cumsum(1).sum()), (4,), "data")
    (launch,) = step.explain(normal(0, 16, 16), normal(1, 8, 16)).launches
    assert "all-gather" not in launch.as_text()
