"""Only a JAX array that is returned untouched comes back as itself. All else owns its buffer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import anfgrad as ag
from tests.support.budgets import layers, rows, stack
from tests.support.layers import cheap_launches

donate = ag.compile(lambda x: x + 1, donate_argnums=0)


def aligned_buffer():
    """JAX borrows the memory of such an array, and many are aligned by chance."""
    raw = np.ones(4096 + 16, np.float32)
    return raw[-raw.ctypes.data % 64 // 4 :][:4096]


SIMPLIFIED = {
    "stop_gradient": lax.stop_gradient,
    "times one": lambda x: x * 1,
    "copy": jnp.copy,
    "reshapes": lambda x: x.reshape(2, -1).ravel(),
    "gradient": lambda x: ag.grad(lambda w: (w * x).sum())(x),
}


@pytest.mark.parametrize("interpret", [False, True])
@pytest.mark.parametrize("fn", SIMPLIFIED.values(), ids=SIMPLIFIED)
def test_a_result_outlives_the_donation_of_its_argument(fn, interpret):
    x = jnp.ones(8)
    snapshot, same = ag.compile(lambda x: (fn(x), x), interpret=interpret)(x)
    assert same is x and snapshot.unsafe_buffer_pointer() != x.unsafe_buffer_pointer()
    donate(x)
    assert x.is_deleted() and (snapshot == 1).all()


def test_a_result_under_a_jax_transform_is_not_its_argument():
    x = jnp.ones(8)
    result, _ = jax.vjp(ag.compile(lambda x: x * 1), x)
    assert result.unsafe_buffer_pointer() != x.unsafe_buffer_pointer()


def test_an_eager_gradient_is_not_its_other_argument():
    x = jnp.ones(8)
    gradient = ag.grad(jnp.vdot)(jnp.zeros(8), x)
    assert gradient.unsafe_buffer_pointer() != x.unsafe_buffer_pointer()


@pytest.mark.parametrize("interpret", [False, True])
def test_neither_results_nor_state_follow_a_loader_s_buffer(interpret):
    buffer, last, model = (
        aligned_buffer(),
        ag.Parameter(jnp.zeros(4096)),
        nnx.Param(jnp.zeros(4096)),
    )

    @ag.compile(interpret=interpret)
    def step(model, x):
        last.assign(x)
        model[...] = x
        return x

    result = jax.block_until_ready(step(model, buffer))
    jax.block_until_ready((last.value, model[...]))
    buffer[:] = 2
    assert (result == 1).all() and (last.value == 1).all() and (model[...] == 1).all()


@pytest.mark.parametrize("devices", [None, 1])
def test_a_program_that_was_made_for_other_arrays_copies_a_numpy_one_too(devices):
    parallel = devices and ag.Parallel(jax.make_mesh((devices,), ("d",)), "data", batch_argnums=0)
    step, buffer = ag.compile(lambda x: x, parallel=parallel), aligned_buffer()
    step.explain(jax.ShapeDtypeStruct(buffer.shape, buffer.dtype))
    result = step(buffer).block_until_ready()
    buffer[:] = 2
    assert (result == 1).all()


def test_a_target_network_outlives_the_donation_of_the_online_one():
    online, target = (nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    held, eager = (ag.Parameter(jnp.zeros((2, 2))) for _ in range(2))
    expected = np.array(online.kernel[...])

    @ag.compile
    def synchronise(online, target):
        nnx.update(target, nnx.state(online))
        held.assign(online.kernel[...])
        return nnx.clone(online)

    clone = synchronise(online, target)
    eager.assign(online.kernel[...])
    donate(online.kernel[...])
    for copy in (target.kernel[...], clone.kernel[...], held.value, eager.value):
        np.testing.assert_array_equal(copy, expected)


@pytest.mark.parametrize("is_captured", [False, True])
def test_a_deleted_input_of_the_last_launch_costs_no_weight(is_captured):
    weights, scale = layers(8), jnp.ones(3)

    @ag.compile(donate_argnums=0)
    def step(weights, given):
        new = jax.tree.map(lambda w, g: w - g, weights, ag.grad(stack)(weights, rows()))
        return new, new[0]["up"].sum() * (scale if is_captured else given)

    with cheap_launches():
        weights, _ = step(weights, None if is_captured else scale)
    scale.delete()
    with pytest.raises(
        RuntimeError, match=r"test_buffers.py:\d+: .*deleted array of type f32\[3\]"
    ):
        step(weights, None if is_captured else scale)
    assert not any(w.is_deleted() for w in jax.tree.leaves(weights))
