"""A Llama-style decoder in Flax linen, with float32 weights and arithmetic in `Config.dtype`."""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp


@dataclass(frozen=True)
class Config:
    vocab: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    hidden: int
    scan: bool = False
    remat: bool = False
    dtype: Any = jnp.bfloat16
    dropout: float = 0.0
    attention_dropout: float = 0.0
    library_attention: str | None = None  # An implementation of `jax.nn.dot_product_attention`.
    lora_rank: int = 0


def rotate(x, positions):
    half = x.shape[-1] // 2
    angle = positions[..., None, None] * 10000.0 ** (-jnp.arange(half) / half)
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


class Linear(nn.Module):
    features: int
    config: Config

    @nn.compact
    def __call__(self, x):
        def dense(features, name):
            return nn.Dense(features, use_bias=False, dtype=self.config.dtype, name=name)

        y = dense(self.features, "base")(x)
        if rank := self.config.lora_rank:
            y += dense(self.features, "lora_b")(dense(rank, "lora_a")(x))
        return y


def attention(q, k, v, mask, c):
    if c.library_attention:
        return jax.nn.dot_product_attention(q, k, v, mask=mask, implementation=c.library_attention)
    k, v = (jnp.repeat(a, c.heads // c.kv_heads, axis=2) for a in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) / q.shape[-1] ** 0.5
    weights = jax.nn.softmax(jnp.where(mask, scores, -1e30)).astype(c.dtype)
    weights = nn.Dropout(c.attention_dropout, deterministic=False)(weights)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


class Block(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x, mask, positions):
        c, size = self.config, self.config.width // self.config.heads
        drop = nn.Dropout(c.dropout, deterministic=False)
        h = nn.RMSNorm(dtype=c.dtype)(x)
        q, k, v = (
            Linear(heads * size, c, name=name)(h).reshape(*x.shape[:2], heads, size)
            for name, heads in zip("qkv", (c.heads, c.kv_heads, c.kv_heads))
        )
        mixed = attention(rotate(q, positions), rotate(k, positions), v, mask, c)
        x += drop(Linear(c.width, c, name="o")(mixed.reshape(x.shape)))
        h = nn.RMSNorm(dtype=c.dtype)(x)
        h = nn.silu(Linear(c.hidden, c, name="gate")(h)) * Linear(c.hidden, c, name="up")(h)
        return x + drop(Linear(c.width, c, name="down")(h)), None


class Llama(nn.Module):
    """Token 0 is padding. One causal and padding mask serves every layer."""

    config: Config

    @nn.compact
    def __call__(self, tokens):
        c, real = self.config, tokens > 0
        mask = nn.make_causal_mask(tokens, dtype=bool)
        mask &= nn.make_attention_mask(real, real, dtype=bool)
        positions = jnp.maximum(jnp.cumsum(real, -1) - 1, 0)
        embed = nn.Embed(c.vocab, c.width, dtype=c.dtype)
        x, block = embed(tokens), nn.remat(Block, prevent_cse=not c.scan) if c.remat else Block
        if c.scan:
            split = {"params": True, "dropout": True}
            stack = nn.scan(
                block, {"params": 0}, split_rngs=split, in_axes=nn.broadcast, length=c.layers
            )
            x, _ = stack(c, name="layers")(x, mask, positions)
        else:
            for i in range(c.layers):
                x, _ = block(c, name=f"layer_{i}")(x, mask, positions)
        return embed.attend(nn.RMSNorm(dtype=c.dtype)(x)).astype(jnp.float32)
