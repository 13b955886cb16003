"""A deep, narrow Flax encoder with dropout, in which each layer is very little work."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

from benchmarks.llama_recipes import Recipe

VOCAB = 256


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        width, drop = x.shape[-1], nn.Dropout(0.1, deterministic=False)
        attention = nn.MultiHeadDotProductAttention(4, dropout_rate=0.1, deterministic=False)
        x += drop(attention(nn.LayerNorm()(x)))
        return x + drop(nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(nn.LayerNorm()(x)))))


class Encoder(nn.Module):
    layers: int
    width: int

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(VOCAB, self.width)(tokens)
        for _ in range(self.layers):
            x = Block()(x)
        return nn.Dense(VOCAB)(nn.LayerNorm()(x))


def encoder(layers=40, width=64, batch=4, length=32):
    model, rng = Encoder(layers, width), np.random.default_rng(0)
    tokens = jnp.asarray(rng.integers(0, VOCAB, (batch, length), np.int32))
    shapes = jax.eval_shape(model.init, jax.random.key(0), tokens)["params"]
    params = jax.tree.map(lambda x: 0.05 * rng.standard_normal(x.shape, np.float32), shapes)
    state = TrainState.create(
        apply_fn=model.apply, params=jax.device_put(params), tx=optax.adamw(1e-3)
    )

    def loss(params, tokens, key):
        logits = model.apply({"params": params}, tokens, rngs={"dropout": key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()

    def step_with(value_and_grad):
        def step(state, tokens, key):
            key = jax.random.fold_in(key, state.step)
            value, grads = value_and_grad(loss)(state.params, tokens, key)
            return state.apply_gradients(grads=grads), value

        return step

    return Recipe(
        step_with, (state.replace(step=jnp.zeros((), np.int32)), tokens, jax.random.key(1))
    )
