"""The ways in which people train a Flax Llama. A recipe joins any of `PARTS` with `+`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util
from flax.training.train_state import TrainState
from jax import lax

from benchmarks.flax_llama import Config, Llama

SIZES = {"vocab": 2048, "width": 128, "layers": 6, "heads": 4, "kv_heads": 2, "hidden": 352}
LENGTH, MICROBATCHES, ADAPTER_RANK = 256, 2, 4


def adamw():
    rate = optax.warmup_cosine_decay_schedule(1e-4, 1e-3, 10, 1000)
    return optax.adamw(rate, weight_decay=0.1)


def clipped():
    return optax.chain(optax.clip_by_global_norm(1.0), adamw())


def only_adapters():
    def labels(params):
        return traverse_util.path_aware_map(lambda path, _: str("lora" in "/".join(path)), params)

    return optax.multi_transform({"True": clipped(), "False": optax.set_to_zero()}, labels)


OPTIMIZERS = {
    "unclipped": adamw,
    "multisteps": lambda: optax.MultiSteps(clipped(), 4),
    "if_finite": lambda: optax.apply_if_finite(clipped(), 5),
    "muon": lambda: optax.contrib.muon(1e-3),
    "lora": only_adapters,
    "merged": only_adapters,
}
MODELS = {
    "float32": {"dtype": jnp.float32},
    "library_attention": {"library_attention": "xla"},
    "attention_dropout": {"attention_dropout": 0.1},
    "scan": {"scan": True},
    "remat": {"remat": True},
    "lora": {"lora_rank": ADAPTER_RANK},
}
STEPS = ["accumulate", "fori_loop", "cond", "penalty"]
PARTS = list(dict.fromkeys(["plain", *MODELS, *OPTIMIZERS, *STEPS]))


class Recipe(NamedTuple):
    # From `jax.value_and_grad` or ours, the step `(state, tokens, key) -> (state, loss)`.
    step_with: Callable[[Callable[..., Any]], Callable[..., Any]]
    args: tuple[TrainState, jax.Array, jax.Array]


def _with_adapters(shapes):
    """Two thin factors beside each kernel."""
    flat = traverse_util.flatten_dict(shapes)
    for path, kernel in [(path, x) for path, x in flat.items() if path[-1] == "kernel"]:
        *stack, rows, columns = kernel.shape
        flat[*path[:-1], "lora_a"] = kernel.update(shape=(*stack, rows, ADAPTER_RANK))
        flat[*path[:-1], "lora_b"] = kernel.update(shape=(*stack, ADAPTER_RANK, columns))
    return traverse_util.unflatten_dict(flat)


def _merged(params):
    """Every adapter is added to its kernel before the model runs."""
    if "lora_a" in params:
        return {"kernel": params["kernel"] + params["lora_a"] @ params["lora_b"]}
    return {k: _merged(x) if isinstance(x, dict) else x for k, x in params.items()}


def _penalised(value_and_grad, loss):
    """The loss, plus the squared norm of its gradient."""

    def total(*args):
        value, grads = value_and_grad(loss)(*args)
        return value + 0.01 * sum(jnp.sum(g * g) for g in jax.tree.leaves(grads))

    return total


def _accumulated(gradient, params, tokens, key, *, by_index):
    def add(total, inputs):
        return jax.tree.map(lambda a, g: a + g / MICROBATCHES, total, gradient(params, *inputs))

    parts = tokens.reshape(MICROBATCHES, -1, tokens.shape[1]), jax.random.split(key, MICROBATCHES)
    zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)
    if by_index:
        return lax.fori_loop(0, MICROBATCHES, lambda i, t: add(t, [x[i] for x in parts]), zeros)
    return lax.scan(lambda total, inputs: (add(total, inputs), None), zeros, parts)[0]


def recipe(name="plain", batch=4, length=LENGTH, shapes_only=False, **sizes):
    parts = name.split("+")
    if unknown := set(parts).difference(PARTS):
        raise ValueError(f"no recipe {unknown.pop()}: join any of {', '.join(PARTS)} with +")
    options = {k: v for part in parts for k, v in MODELS.get(part, {}).items()}
    config = Config(**SIZES | {"dropout": 0.1} | options | sizes)
    model, rng = Llama(config), np.random.default_rng(0)
    optimizer = next((OPTIMIZERS[part] for part in parts if part in OPTIMIZERS), clipped)()
    is_real = np.arange(length + 1) < rng.integers(length // 2, length + 2, (batch, 1))
    tokens = jnp.asarray(rng.integers(1, config.vocab, is_real.shape, np.int32) * is_real)
    shapes = jax.eval_shape(model.init, jax.random.key(0), tokens[:, :-1])["params"]
    shapes = _with_adapters(shapes) if "merged" in parts else shapes

    def filled(path, x):
        is_scale = path[-1].key == "scale"
        values = np.ones(x.shape) if is_scale else 0.05 * rng.normal(size=x.shape)
        return jax.device_put(values.astype(np.float32))

    def new_state(params):
        state = TrainState.create(apply_fn=model.apply, params=params, tx=optimizer)
        return state.replace(step=jnp.zeros((), jnp.int32))

    def loss(params, tokens, key):
        params = _merged(params) if "merged" in parts else params
        logits = model.apply({"params": params}, tokens[:, :-1], rngs={"dropout": key})
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        return (losses * (tokens[:, 1:] > 0)).sum() / (tokens[:, 1:] > 0).sum()

    def step_with(value_and_grad):
        gradient = value_and_grad(_penalised(value_and_grad, loss) if "penalty" in parts else loss)
        if "accumulate" in parts or "fori_loop" in parts:
            gradient = partial(_accumulated, gradient, by_index="fori_loop" in parts)

        def step(state, tokens, key):
            value, grads = gradient(state.params, tokens, jax.random.fold_in(key, state.step))
            update = partial(state.apply_gradients, grads=grads)
            if "cond" in parts:
                return lax.cond(jnp.isfinite(value), update, lambda: state), value
            return update(), value

        return step

    if shapes_only:
        state = jax.eval_shape(new_state, shapes)
    else:
        state = jax.jit(new_state)(jax.tree.map_with_path(filled, shapes))
    return Recipe(step_with, (state, tokens, jax.random.key(1)))
