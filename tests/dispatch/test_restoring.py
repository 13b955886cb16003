"""A restored checkpoint's arrays are committed to their device, which compiles a step once more."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import anfgrad as ag
from tests.support.api import counted

X = jnp.ones((2, 2))


def committed(state, device=0):
    return jax.device_put(state, jax.devices()[device])


def through_orbax(state, folder):
    checkpointer = pytest.importorskip("orbax.checkpoint").StandardCheckpointer()
    checkpointer.save(folder / "checkpoint", state)
    checkpointer.wait_until_finished()
    return checkpointer.restore(folder / "checkpoint", state)


def train(model, optimizer, x):
    loss, grads = ag.value_and_grad(lambda model: (model(x) ** 2).sum())(model)
    optimizer.update(model, grads)
    return loss


def objects():
    model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)


@pytest.mark.parametrize("with_optimizer", [False, True])
@pytest.mark.parametrize(
    "restore",
    [
        pytest.param(through_orbax, marks=pytest.mark.slow),
        lambda state, _: committed(state),
        lambda state, _: committed(state, 1),
    ],
)
def test_nnx_step_compiles_once_more(restore, with_optimizer, tmp_path, caplog):
    caplog.set_level(logging.INFO, "anfgrad")
    (step, traces), state, twin = counted(train), objects(), objects()
    losses = [step(*state, X)]
    saved = state if with_optimizer else state[0]
    nnx.update(saved, restore(nnx.state(saved), tmp_path))
    losses += [step(*state, X) for _ in range(3)]
    (message,) = [record.getMessage() for record in caplog.records if record.name == "anfgrad"]
    assert "`model.layers.0.kernel` " in message and len(traces) == 2
    reference = nnx.jit(lambda *args: train(*args))
    np.testing.assert_allclose(losses, [reference(*twin, X) for _ in losses], rtol=1e-5)


def test_log_names_the_committed_argument_and_no_python_number(caplog):
    step = ag.compile(lambda weights, count: ({"w": weights["w"] * 2}, count + jnp.int32(1)))
    weights, count = step(*step({"w": X}, 0))
    caplog.set_level(logging.INFO, "anfgrad")
    step(*step(committed(weights), count))
    (message,) = caplog.messages
    assert "again: `weights['w']` is now committed to" in message and "number" not in message


def test_results_stay_uncommitted_if_the_arguments_are():
    step = ag.compile(lambda x, y: x + y)
    assert step(committed(X, 1), X).devices() == step(X, committed(X, 1)).devices()
    assert not step(X, X).committed
    assert step(X, committed(X, 2)).devices() == {jax.devices()[2]}
