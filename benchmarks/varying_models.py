"""Models whose batches vary in size. Each step also takes masks, for padding by hand."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import llama_recipes

OPTIMIZER = optax.sgd(0.05, momentum=0.9)


class Model(NamedTuple):
    # From `jax.value_and_grad` or ours, the step `(state, batch, **masks) -> (state, loss)`.
    step_with: Callable[[Callable[..., Any]], Callable[..., Any]]
    state: Any
    batch: Callable[[np.random.Generator, int], Any]  # One of this size.
    axes: dict[str, Any]  # By the name of its mask, where the batch has each axis that varies.
    size: int  # A bucket at which a step is worth timing.


def _trained(loss, params, statistics=None):
    """`loss(params, statistics, batch, **masks)` gives the new statistics too."""

    def step_with(value_and_grad):
        def step(state, batch, **masks):
            params, moments, statistics = state
            gradient = value_and_grad(loss, has_aux=True)
            (value, statistics), grads = gradient(params, statistics, batch, **masks)
            updates, moments = OPTIMIZER.update(grads, moments)
            return (optax.apply_updates(params, updates), moments, statistics), value

        return step

    return step_with, (params, OPTIMIZER.init(params), statistics)


def _normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def llama(recipe="plain", batch=4, **sizes):
    built = llama_recipes.recipe(recipe, batch, length=8, **sizes)
    state, _, key = built.args
    vocab = (llama_recipes.SIZES | sizes)["vocab"]

    def step_with(value_and_grad):
        def step(state, batch, real=None):
            tokens = batch if real is None else batch * real  # The model masks token 0.
            return built.step_with(value_and_grad)(state, tokens, key)

        return step

    def tokens(rng, length):
        return rng.integers(1, vocab, (batch, length), np.int32)

    return Model(step_with, state, tokens, {"real": 1}, 512)


class ConvNet(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x, real=None):
        mask = None if real is None else real[:, None, None, None]
        for stride in (1, 2, 1):
            x = nn.Conv(self.width, (3, 3), stride)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=False)(x, mask=mask))
        return nn.Dense(10)(nn.max_pool(x, (2, 2), (2, 2)).mean((1, 2)))


def convnet(width=32, image=32):
    net = ConvNet(width)

    def images(rng, count):
        return {
            "x": _normal(rng, count, image, image, 3),
            "y": rng.integers(0, 10, count, np.int32),
        }

    def loss(params, statistics, batch, real=None):
        variables = {"params": params, "batch_stats": statistics}
        logits, new = net.apply(variables, batch["x"], real, mutable="batch_stats")
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
        return losses.mean(where=real), new["batch_stats"]

    variables = jax.jit(net.init)(jax.random.key(0), np.zeros((1, image, image, 3), np.float32))
    trained = _trained(loss, variables["params"], variables["batch_stats"])
    return Model(*trained, images, {"real": 0}, 64)


class Recurrent(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x, real=None):
        states = nn.RNN(nn.OptimizedLSTMCell(self.width))(x)
        last = states[:, -1 if real is None else real.sum() - 1]
        mean = states.mean(1, where=None if real is None else real[:, None])
        return nn.Dense(1)(jnp.concatenate([last, mean], -1))[:, 0]


def lstm(width=256, batch=32, features=32):
    net = Recurrent(width)

    def sequences(rng, length):
        return {"x": _normal(rng, batch, length, features), "y": _normal(rng, batch)}

    def loss(params, _, batch, real=None):
        return ((net.apply(params, batch["x"], real) - batch["y"]) ** 2).mean(), None

    params = jax.jit(net.init)(jax.random.key(0), np.zeros((1, 2, features), np.float32))
    return Model(*_trained(loss, params), sequences, {"real": {"x": 1, "y": None}}, 128)


class GraphNet(nn.Module):
    width: int

    @nn.compact
    def __call__(self, nodes, edges, real_edges=None):
        h, (senders, receivers) = nn.Dense(self.width)(nodes), edges
        weights = jnp.ones(senders.shape) if real_edges is None else real_edges.astype(float)
        degrees = jax.ops.segment_sum(weights, receivers, nodes.shape[0])
        for _ in range(3):
            messages = nn.relu(nn.Dense(self.width)(jnp.concatenate([h[senders], h[receivers]], 1)))
            messages = messages if real_edges is None else messages * weights[:, None]
            received = jax.ops.segment_sum(messages, receivers, nodes.shape[0])
            h = nn.LayerNorm()(h + received / (1 + degrees[:, None]))
        return nn.Dense(1)(h)[:, 0]


def graph_net(width=64):
    net = GraphNet(width)

    def graph(rng, count):
        edges = rng.integers(0, count, (2, 4 * count - rng.integers(3)), np.int32)
        return {"nodes": _normal(rng, count, 8), "edges": edges, "y": _normal(rng, count)}

    def loss(params, _, batch, real=None, real_edges=None):
        found = net.apply(params, batch["nodes"], batch["edges"], real_edges)
        return ((found - batch["y"]) ** 2).mean(where=real), None

    example = graph(np.random.default_rng(0), 4)
    params = jax.jit(net.init)(jax.random.key(0), example["nodes"], example["edges"])
    axes = {
        "real": {"nodes": 0, "edges": None, "y": 0},
        "real_edges": {"nodes": None, "edges": 1, "y": None},
    }
    return Model(*_trained(loss, params), graph, axes, 4096)


MODELS = {"llama": llama, "convnet": convnet, "lstm": lstm, "graph_net": graph_net}
