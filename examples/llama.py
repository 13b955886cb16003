"""A Llama without dropout, in plain Flax NNX. Nothing in it is written for anfgrad.

Attributes have the names that checkpoints use.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.typing import DTypeLike
from llama_config import Config

Weights = dict[Any, Any]  # Arrays, nested as the model's attributes are.
Linear = Callable[..., nnx.Linear]
Norm = Callable[[], nnx.RMSNorm]
Wrapper = Callable[[Callable[..., jax.Array]], Callable[..., jax.Array]]


def unwrapped(layer: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return layer


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    first, second = jnp.split(x, 2, axis=-1)
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return turned.astype(x.dtype)


class Attention(nnx.Module):
    def __init__(self, config: Config, linear: Linear) -> None:
        self.head_width = config.head_width
        queries, keys = config.heads * config.head_width, config.key_heads * config.head_width
        self.q_proj = linear(config.width, queries, use_bias=config.qkv_bias)
        self.k_proj = linear(config.width, keys, use_bias=config.qkv_bias)
        self.v_proj = linear(config.width, keys, use_bias=config.qkv_bias)
        self.o_proj = linear(queries, config.width, use_bias=config.output_bias)

    def __call__(self, x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
        by_head = *x.shape[:2], -1, self.head_width
        q = rotate(self.q_proj(x).reshape(by_head), cos, sin)
        k = rotate(self.k_proj(x).reshape(by_head), cos, sin)
        mixed = jax.nn.dot_product_attention(q, k, self.v_proj(x).reshape(by_head), is_causal=True)
        return self.o_proj(mixed.reshape(*x.shape[:2], -1))


class MLP(nnx.Module):
    def __init__(self, config: Config, linear: Linear) -> None:
        self.gate_proj = linear(config.width, config.mlp_width, use_bias=config.mlp_bias)
        self.up_proj = linear(config.width, config.mlp_width, use_bias=config.mlp_bias)
        self.down_proj = linear(config.mlp_width, config.width, use_bias=config.mlp_bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(nnx.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nnx.Module):
    def __init__(self, config: Config, linear: Linear, norm: Norm) -> None:
        self.input_layernorm = norm()
        self.self_attn = Attention(config, linear)
        self.post_attention_layernorm = norm()
        self.mlp = MLP(config, linear)

    def __call__(self, x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
        x = x + self.self_attn(self.input_layernorm(x), cos, sin)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nnx.Module):
    """Computes in `dtype`. With a `lora_rank`, each of a layer's matrices has an adapter."""

    def __init__(
        self, config: Config, dtype: DTypeLike, lora_rank: int | None, rngs: nnx.Rngs
    ) -> None:
        self.config, self.dtype = config, dtype
        # Weights that train are float32, or small updates would round away. Frozen ones are held
        # as they are used, so that no step converts them.
        stored = {"param_dtype": dtype if lora_rank else jnp.float32, "rngs": rngs}
        norm = partial(nnx.RMSNorm, config.width, epsilon=config.epsilon, dtype=dtype, **stored)
        linear = plain = partial(nnx.Linear, dtype=dtype, **stored)
        if lora_rank:
            linear = partial(
                nnx.LoRALinear, lora_rank=lora_rank, lora_dtype=dtype, dtype=dtype, **stored
            )
        self.embed_tokens = nnx.Embed(config.vocab, config.width, **stored)
        self.layers = nnx.List([Layer(config, linear, norm) for _ in range(config.layers)])
        self.norm = norm()
        if not config.tied:
            self.lm_head = plain(config.width, config.vocab, use_bias=False)

    def __call__(self, tokens: jax.Array, wrap_layer: Wrapper = unwrapped) -> jax.Array:
        """Float32 scores for the token that follows each of `tokens[batch, position]`."""
        self.config.check_length(tokens.shape[1])
        angles = jnp.arange(tokens.shape[1])[:, None, None] * jnp.array(self.config.frequencies)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        apply = wrap_layer(Layer.__call__)

        x = self.embed_tokens(tokens).astype(self.dtype)
        for layer in self.layers:
            x = apply(layer, x, cos, sin)
        x = self.norm(x)
        if self.config.tied:
            return (x @ self.embed_tokens.embedding[...].astype(self.dtype).T).astype(jnp.float32)
        return self.lm_head(x).astype(jnp.float32)


@dataclass(frozen=True)
class SplitLlama:
    """A Llama as a function of the weights that train and those that are frozen."""

    graph: nnx.GraphDef[Llama]
    wrap_layer: Wrapper

    def logits(self, weights: Weights, tokens: jax.Array, frozen: Weights) -> jax.Array:
        return nnx.merge(self.graph, weights, frozen)(tokens, self.wrap_layer)

    def loss(self, weights: Weights, windows: jax.Array, frozen: Weights) -> jax.Array:
        """The mean cross-entropy of each token after the first, in nats."""
        logits = self.logits(weights, windows[:, :-1], frozen)
        return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


def from_shapes(
    config: Config, dtype: DTypeLike, lora_rank: int | None = None, wrap_layer: Wrapper = unwrapped
) -> tuple[SplitLlama, Weights, Weights]:
    """The model, and the shapes of its trained and its frozen weights. Nothing is allocated."""
    model = nnx.eval_shape(lambda: Llama(config, dtype, lora_rank, nnx.Rngs(0)))
    graph, weights, frozen = nnx.split(model, nnx.LoRAParam if lora_rank else nnx.Param, ...)
    return SplitLlama(graph, wrap_layer), nnx.to_pure_dict(weights), nnx.to_pure_dict(frozen)
