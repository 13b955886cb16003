"""Keras 3 on its JAX back end, with only `jax.jit` changed to `ag.compile`."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from keras import layers

import anfgrad as ag
from tests.support.budgets import bytes_of
from tests.support.layers import assert_close, cheap_launches, normal

pytestmark = pytest.mark.slow

X, Y = normal(0, 1, 8, 32, 16)[0], np.arange(8 * 32).reshape(8, 32) % 4


def transformer(x, depth):
    for _ in range(depth):
        h = layers.LayerNormalization()(x)
        x += layers.Dropout(0.1)(layers.MultiHeadAttention(2, 8)(h, h, use_causal_mask=True))
        x += layers.Dense(16)(layers.Dense(64, "gelu")(x))
    return x


def convolutional(x, depth):
    for _ in range(depth):
        x += layers.ReLU()(layers.BatchNormalization()(layers.Conv1D(16, 3, padding="same")(x)))
    return x


def recurrent(x, _):
    return layers.LSTM(32, return_sequences=True)(x)


def built(body, depth=4):
    """The model, and the arguments of its `train_step`."""
    keras.utils.set_random_seed(0)
    model = keras.Model(x := keras.Input(X.shape[1:]), layers.Dense(4)(body(x, depth)))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.05, momentum=0.9), loss)
    model.optimizer.build(model.trainable_variables)
    model.evaluate(X, Y, verbose=0)  # This builds the metrics.
    kinds = "trainable", "non_trainable", "metrics"
    weights, fixed, metrics = (getattr(model, f"{kind}_variables") for kind in kinds)
    state = tuple(
        [v.value for v in each] for each in (weights, fixed, model.optimizer.variables, metrics)
    )
    return model, (state, (X, Y))


@pytest.mark.parametrize("body", [transformer, convolutional, recurrent])
def test_a_budget_holds_and_training_agrees(body):
    model, (state, batch) = built(body)
    reference = jax.jit(model.train_step).lower(state, batch).compile()
    budget = bytes_of(state, state, batch) + reference.memory_analysis().temp_size_in_bytes // 2
    step, ours, theirs = ag.compile(model.train_step, memory_budget=budget), state, state
    with cheap_launches():
        report = step.explain(state, batch)
    assert report.peak_bytes <= budget and report.flops > report.model_flops
    for _ in range(2):
        (logs, ours), (expected, theirs) = step(ours, batch), reference(theirs, batch)
    assert_close((logs, ours), (expected, theirs), 1e-3)


def test_layers_are_shared():
    def executables(depth):
        model, args = built(transformer, depth)
        with cheap_launches():
            return ag.compile(model.train_step).explain(*args).executables

    assert executables(4) == executables(8) > 1


class Gate(keras.Layer):
    scale = 2.0

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        if x.sum() > 0:
            return x * self.scale
        return -x


def test_a_layer_s_branch_is_converted_and_changes_to_a_model_are_seen():
    dense, gate, traces = layers.Dense(1, kernel_initializer="ones"), Gate(), []
    model = keras.Model(x := keras.Input((2,)), gate(dense(x)))
    predict, x = ag.compile(lambda x: traces.append(1) or model(x)), jnp.ones((1, 2))
    assert (predict(x), predict(-x), len(traces)) == (4, 2, 1)
    dense.kernel.assign(3 * x.T)
    assert predict(x) == 12
    gate.scale = 5.0
    assert predict(x) == 30
    dense.activation = keras.activations.relu
    assert predict(-x) == 0
    dense.dtype_policy = gate.dtype_policy = "mixed_float16"
    assert predict(x).dtype == jnp.float16
