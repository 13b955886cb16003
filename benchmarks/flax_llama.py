"""A Llama-style decoder in Flax linen, with float32 weights and bfloat16 arithmetic."""

from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp

DTYPE = jnp.bfloat16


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


def rotate(x, positions):
    half = x.shape[-1] // 2
    angle = positions[..., None, None] * 10000.0 ** (-jnp.arange(half) / half)
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


class Block(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x, mask, positions):
        def dense(features, name):
            return nn.Dense(features, use_bias=False, dtype=DTYPE, name=name)

        c, size = self.config, self.config.width // self.config.heads
        h = nn.RMSNorm(dtype=DTYPE)(x)
        q, k, v = (
            dense(heads * size, name)(h).reshape(*x.shape[:2], heads, size)
            for name, heads in zip("qkv", (c.heads, c.kv_heads, c.kv_heads))
        )
        q, k = rotate(q, positions), rotate(k, positions)
        k, v = (jnp.repeat(a, c.heads // c.kv_heads, axis=2) for a in (k, v))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) / size**0.5
        weights = jax.nn.softmax(jnp.where(mask, scores, -1e30)).astype(DTYPE)
        x += dense(c.width, "o")(jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape))
        h = nn.RMSNorm(dtype=DTYPE)(x)
        h = nn.silu(dense(c.hidden, "gate")(h)) * dense(c.hidden, "up")(h)
        return x + dense(c.width, "down")(h), None


class Llama(nn.Module):
    """Token 0 is padding. One causal and padding mask serves every layer."""

    config: Config

    @nn.compact
    def __call__(self, tokens):
        c, real = self.config, tokens > 0
        mask = nn.make_causal_mask(tokens, dtype=bool)
        mask &= nn.make_attention_mask(real, real, dtype=bool)
        positions = jnp.maximum(jnp.cumsum(real, -1) - 1, 0)
        embed = nn.Embed(c.vocab, c.width, dtype=DTYPE)
        x, block = embed(tokens), nn.remat(Block, prevent_cse=not c.scan) if c.remat else Block
        if c.scan:
            split = {"params": True}
            stack = nn.scan(
                block, {"params": 0}, split_rngs=split, in_axes=nn.broadcast, length=c.layers
            )
            x, _ = stack(c, name="layers")(x, mask, positions)
        else:
            for i in range(c.layers):
                x, _ = block(c, name=f"layer_{i}")(x, mask, positions)
        return embed.attend(nn.RMSNorm(dtype=DTYPE)(x)).astype(jnp.float32)
