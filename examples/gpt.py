"""GPT-2 without dropout, in plain jax.numpy. Nothing in it is written for anfgrad.

Weights are a flat dict under the names that GPT-2 checkpoints use.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax

Weights = dict[str, jax.Array]


@dataclass(frozen=True)
class GPT:
    vocab: int
    length: int
    width: int
    layers: int
    heads: int
    epsilon: float = 1e-5

    def shapes(self) -> dict[str, tuple[int, ...]]:
        width = self.width
        block = {
            "ln_1": (width,),
            "attn.c_attn": (width, 3 * width),
            "attn.c_proj": (width, width),
            "ln_2": (width,),
            "mlp.c_fc": (width, 4 * width),
            "mlp.c_proj": (4 * width, width),
        }
        affine = {f"h.{i}.{name}": block[name] for i in range(self.layers) for name in block}
        affine["ln_f"] = (width,)
        return (
            {"wte.weight": (self.vocab, width), "wpe.weight": (self.length, width)}
            | {f"{name}.weight": shape for name, shape in affine.items()}
            | {f"{name}.bias": shape[-1:] for name, shape in affine.items()}
        )

    def random_weights(self, seed: int = 0) -> Weights:
        rng = np.random.default_rng(seed)

        def initial(name: str, shape: tuple[int, ...]) -> np.ndarray:
            if name.endswith(".bias"):
                return np.zeros(shape)
            return np.ones(shape) if "ln_" in name else rng.normal(0, 0.02, shape)

        shapes = self.shapes()
        return {name: jnp.asarray(initial(name, shapes[name]), jnp.float32) for name in shapes}

    def logits(self, weights: Weights, tokens: jax.Array) -> jax.Array:
        """Scores for the token that follows each of `tokens[batch, position]`."""
        length = tokens.shape[1]

        def dense(name: str, x: jax.Array) -> jax.Array:
            return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

        def norm(name: str, x: jax.Array) -> jax.Array:
            centred = x - x.mean(-1, keepdims=True)
            scale = jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + self.epsilon)
            return centred * scale * weights[f"{name}.weight"] + weights[f"{name}.bias"]

        def attention(name: str, x: jax.Array) -> jax.Array:
            qkv = jnp.split(dense(f"{name}.c_attn", x), 3, axis=-1)
            q, k, v = (part.reshape(*x.shape[:2], self.heads, -1) for part in qkv)
            scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
            scores = jnp.where(jnp.tri(length, dtype=bool), scores, -1e9)
            mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)
            return dense(f"{name}.c_proj", mixed.reshape(x.shape))

        x = weights["wte.weight"][tokens] + weights["wpe.weight"][:length]
        for i in range(self.layers):
            x = x + attention(f"h.{i}.attn", norm(f"h.{i}.ln_1", x))
            hidden = jax.nn.gelu(dense(f"h.{i}.mlp.c_fc", norm(f"h.{i}.ln_2", x)))
            x = x + dense(f"h.{i}.mlp.c_proj", hidden)
        return norm("ln_f", x) @ weights["wte.weight"].T

    def loss(self, weights: Weights, windows: jax.Array) -> jax.Array:
        """The mean cross-entropy of each token after the first, in nats."""
        logits = self.logits(weights, windows[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()
