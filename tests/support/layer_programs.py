"""Seeded random training steps whose layers repeat, except where they only nearly do."""

import dataclasses
import functools
import random
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import anfgrad as ag
from tests.support.layers import normal

WIDTH = 4


def _with_slope(slope):
    """The same value whatever the slope, so only the rule tells two of these apart."""
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (slope * cotangent,))
    return identity


# Each takes two earlier values, the layer's surroundings and a Python number.
OPERATIONS = {
    "dense": lambda a, b, at, c: jnp.tanh(a @ at.own["w"] + at.own["b"]),
    "transposed": lambda a, b, at, c: jnp.tanh(a @ at.own["w"].T + at.own["b"]),
    "tied": lambda a, b, at, c: jnp.sin(a @ at.shared["tied"]),
    "stacked": lambda a, b, at, c: a * jnp.cos(at.shared["stacked"][at.index]),
    "input": lambda a, b, at, c: a + 0.3 * at.rows[at.index],
    "mix": lambda a, b, at, c: c * a - 0.3 * b,
    "by_depth": lambda a, b, at, c: (a + b) / (2.0 + at.index),
    "gate": lambda a, b, at, c: a * jax.nn.sigmoid(b),
    "relu": lambda a, b, at, c: jax.nn.relu(a + 0.0321) - 0.5 * b,
    "slope": lambda a, b, at, c: _with_slope(c)(a) * 0.9,
    "stopped": lambda a, b, at, c: 0.5 * (a + lax.stop_gradient(b)),
    "softmax": lambda a, b, at, c: jax.nn.softmax(a) + 0.5 * b,
    "label": lambda a, b, at, c: a * jnp.take_along_axis(b, at.rows[0].argmax(1)[:, None], 1),
    "batched": lambda a, b, at, c: a + jnp.tanh(jnp.einsum("id,jd->dij", a, b).sum(2).T),
    "captured": lambda a, b, at, c: a * np.linspace(c, 1, WIDTH, dtype=np.float32),
    "dropout": lambda a, b, at, c: a * jax.random.bernoulli(at.key, 0.8, a.shape),
    "skip": lambda a, b, at, c: 0.5 * (a + at.earlier[max(0, at.index - 1)]),
    "mirror": lambda a, b, at, c: 0.5 * (a + at.earlier[min(at.index, at.depth - 1 - at.index)]),
    "branch": lambda a, b, at, c: lax.cond(a[0, 0] > 0.0123, lambda: c * a, lambda: jnp.sin(b)),
    "loop": lambda a, b, at, c: lax.fori_loop(0, 5, lambda _, h: jnp.sin(c * h + b), a),
}
OPTIMIZERS = [
    optax.sgd(0.1),
    optax.sgd(0.1, momentum=0.9),
    optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(optax.linear_schedule(1, 0, 5), 0.9)),
    optax.chain(optax.add_decayed_weights(0.1), optax.scale_by_trust_ratio(), optax.sgd(0.1)),
    optax.adamw(0.1, eps=0.1),
]
MARKS = [None, None, None, ag.cell, ag.recompute, ag.recompute(outputs=True), ag.no_recompute]


@dataclass(frozen=True)
class Step:
    operation: str
    operands: tuple[int, int]
    number: float


@dataclass(frozen=True)
class Surroundings:
    index: int
    depth: int
    own: dict
    shared: dict
    rows: jax.Array
    key: jax.Array
    earlier: list


def _random_step(rng, count):
    operands = (count - 1, rng.randrange(count))
    return Step(rng.choice(list(OPERATIONS)), operands, rng.choice([0.5, 0.7, 1.0]))


def _random_layer(rng):
    rest = [_random_step(rng, count) for count in range(2, rng.randint(4, 6))]
    return [Step("dense", (0, 0), 1.0), *rest]


def _near_miss(rng, layer):
    at = rng.randrange(len(layer))
    change = rng.choice(
        [
            {"operands": layer[at].operands[::-1]},
            {"operands": (rng.randrange(at + 1), rng.randrange(at + 1))},
            {"number": rng.choice([0.0, -0.5, 0.6])},
            {"operation": rng.choice(list(OPERATIONS))},
        ]
    )
    return [*layer[:at], dataclasses.replace(layer[at], **change), *layer[at + 1 :]]


class RepeatedProgram:
    def __init__(self, seed, batch=3):
        rng = random.Random(seed)
        depth, kinds = rng.randint(5, 12), [_random_layer(rng), _random_layer(rng)]
        kind_of = rng.choice([lambda i: 0, lambda i: 0, lambda i: i % 2, lambda i: 2 * i // depth])
        self.layers = [kinds[kind_of(i)] for i in range(depth)]
        for i in rng.sample(range(depth), rng.randrange(3)):
            self.layers[i] = _near_miss(rng, self.layers[i])
        self.mark, self.optimizer = rng.choice(MARKS), rng.choice(OPTIMIZERS)
        self.tapped = rng.sample(range(depth), rng.choice([0, 1, depth]))
        self.penalised = rng.random() < 0.2
        weights = [
            {"w": normal(i, WIDTH, WIDTH), "b": normal(50 + i, WIDTH)}
            for i in range(rng.choice([1, depth, depth]))
        ]
        shared = {"tied": normal(98, WIDTH, WIDTH), "stacked": normal(99, depth, WIDTH)}
        self.is_mixed = rng.random() < 0.3  # Its weights are rounded to 16 bits, by `tree.map`.
        params = (weights, shared)
        rows = normal(seed, depth, batch, WIDTH)
        self.arguments = (params, self.optimizer.init(params), rows, jax.random.key(seed))

    def loss(self, is_ours, params, rows, key):
        (weights, shared), depth = params, len(self.layers)
        earlier, taps = [rows[0]], []
        if self.is_mixed:
            weights = jax.tree.map(lambda w: w.astype(jnp.float16), weights)
        for i, layer in enumerate(self.layers):
            own, own_key = weights[i % len(weights)], jax.random.fold_in(key, i)
            at = Surroundings(i, depth, own, shared, rows, own_key, earlier)
            run = functools.partial(_run, layer, at)
            x, inner = (self.mark(run) if is_ours and self.mark else run)(earlier[-1])
            earlier.append(x)
            taps += [inner] if i in self.tapped else []
        loss = jnp.mean(earlier[-1] ** 2) + sum(0.1 * jnp.mean(tap) for tap in taps)
        if self.penalised:
            loss += 0.01 * sum(jnp.sum(w**2) for w in jax.tree.leaves(params[0]))
        return loss, taps

    def step(self, system):
        def step(params, state, rows, key):
            loss = functools.partial(self.loss, system is ag)
            outputs, grads = system.value_and_grad(loss, has_aux=True)(params, rows, key)
            updates, state = self.optimizer.update(grads, state, params)
            return optax.apply_updates(params, updates), state, outputs

        return step


def _run(layer, at, x):
    values = [x]
    for step in layer:
        a, b = (values[i] for i in step.operands)
        values.append(OPERATIONS[step.operation](a, b, at, step.number))
    return 0.5 * x + values[-1], values[2]
