"""Random programs over `[batch, length, 4]`, in which the length, or both, vary."""

import math
import random
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import anfgrad as ag
from tests.support import varying

WIDTH = 4
KEY = jax.random.key(3)
_LAYOUT = ("NWC", "WIO", "NWC")


@jax.custom_vjp
def _clip_gradient(x):
    return x


_clip_gradient.defvjp(lambda x: (x, None), lambda _, ct: (ct / jnp.sqrt(1 + (ct**2).sum()),))


def _attention(x, w, mask=None, dropout=False, cap=False):
    scores = jnp.einsum("bqd,bkd->bqk", x @ w, x) / 2
    scores = 3 * jnp.tanh(scores) if cap else scores
    if mask:
        rows, columns = jnp.arange(x.shape[1])[:, None], jnp.arange(x.shape[1])
        scores = jnp.where((columns <= rows) & (columns > rows - 3), scores, mask)
    weights = jax.nn.softmax(scores)
    if dropout:
        weights = jnp.where(jax.random.bernoulli(KEY, 0.8, weights.shape), weights / 0.8, 0)
    return jnp.einsum("bqk,bkd->bqd", weights, x)


def _convolved(x, w, stride=1, padding="SAME", **options):
    kernel = jnp.stack([w, w.T, w * w]) / 2
    return lax.conv_general_dilated(
        x, kernel, (stride,), padding, dimension_numbers=_LAYOUT, **options
    )


def _pooled(x, fill, combine, window=3, stride=2, padding="SAME"):
    return lax.reduce_window(x, fill, combine, (1, window, 1), (1, stride, 1), padding)


def _recurrent(x, w, reverse=False):
    def cell(h, row):
        h = jnp.tanh(h @ w + jnp.log(row**2 + 0.5))
        return h, h

    last, rows = lax.scan(cell, x[:, 0], x.swapaxes(0, 1), reverse=reverse)
    return rows.swapaxes(0, 1) + last[:, None]


def _positions(x):
    """Some are negative, and some beyond the end."""
    return jnp.arange(x.shape[1]) * 7 % (x.shape[1] + 4) - 2


def _without_ties(x):
    return x + jnp.arange(x.shape[1])[:, None] / 100


def _segments(x, w, combine=jax.ops.segment_sum):
    ids = (jnp.arange(x.shape[1]) * 5 % 7) % 3
    totals = combine(x.swapaxes(0, 1), ids, 3)
    return x + jnp.tanh(totals)[ids].swapaxes(0, 1) @ w


def _flat(x, w):
    rows = jnp.tanh(x.reshape(-1, WIDTH) @ w)
    return (rows - rows.mean(0)).reshape(x.shape)


def _labelled(x, w):
    rows = jax.nn.log_softmax(x.reshape(-1, WIDTH) @ w)
    labels = jnp.broadcast_to(jnp.arange(x.shape[1]) % WIDTH, x.shape[:2]).reshape(-1, 1)
    return x * jnp.take_along_axis(rows, labels, 1).mean()


def _looped(x, w):
    def trip(_, total):
        return jnp.tanh(total @ w) + total.mean(1, keepdims=True)

    return lax.fori_loop(0, 2, trip, x)


def _branch(x, w):
    return lax.cond((x**2).mean() > 0.6, lambda: x @ w, lambda: x - x.max(1, keepdims=True))


OPERATIONS = {
    "dense": lambda x, w: jnp.tanh(x @ w + w[0]),
    "relu": lambda x, w: jax.nn.relu(x @ w) + x,
    "scale": lambda x, w: x * w[1] / (1 + w[2, 0] ** 2),
    # Zeroed padding is NaN or infinite after these.
    "logarithm": lambda x, w: jnp.log(jnp.abs(x @ w) + (x**2).sum(-1, keepdims=True)) * w[0],
    "unit": lambda x, w: (y := x @ w) / jnp.linalg.norm(y, axis=-1, keepdims=True),
    "batch norm": lambda x, w: (x - x.mean((0, 1))) * lax.rsqrt(x.var((0, 1)) + 0.1) * w[0],
    "extremes": lambda x, w: x - x.max(1, keepdims=True) * x.min((0, 1)),
    "product": lambda x, w: x + (1 + jnp.tanh(x) / 8).prod(1, keepdims=True),
    "argmax": lambda x, w: x * ((y := _without_ties(x)).argmax(1) - y.argmin(1))[:, None] / 8,
    "any": lambda x, w: x * (1.0 + (x > 1).any(1) + (x > -2).all(1))[:, None],
    "softmax": lambda x, w: 3 * jax.nn.softmax(x @ w, axis=1),
    "logsumexp": lambda x, w: x - jax.nn.logsumexp(x, 1, keepdims=True),
    "gram": lambda x, w: x @ jnp.einsum("bti,btj->ij", x, x) / math.prod(x.shape),
    "attention": _attention,
    "window": partial(_attention, mask=-jnp.inf),
    "dropped attention": partial(_attention, mask=-1e30, dropout=True),
    "capped attention": partial(_attention, cap=True),
    "library attention": lambda x, w: jax.nn.dot_product_attention(
        *(y.reshape(*x.shape[:2], 2, 2) for y in (x @ w, x, x)), is_causal=True
    ).reshape(x.shape),
    "length": lambda x, w: x * x.shape[1] ** -0.5 + x.shape[1] / 16 - len(x) / 4,
    "position": lambda x, w: x + jnp.sin(jnp.arange(x.shape[1]) / x.shape[1])[:, None] * w[0],
    "table": lambda x, w: x + jnp.tile(w, (64, 1))[: x.shape[1]],
    "last": lambda x, w: x + x[:, -1:] * x[:, -2][:, None] + x[-1, 0],
    "shift": lambda x, w: x[:, 1:] * jnp.tanh(x[:, :-1]),
    "tail": lambda x, w: x + x[:, -3:].mean(1, keepdims=True),
    "stride": lambda x, w: x[:, ::2] + x[:, 1::3].sum(1, keepdims=True) / 4,
    "corner": lambda x, w: (
        x[:, 1:] + x[0, 1:, None, ::2].sum((1, 2))[:, None] * x[1, 2::2, 0].mean()
    ),
    "halves": lambda x, w: jnp.concatenate([x[..., 1::2], -x[..., :2]], -1),
    "split": lambda x, w: jnp.concatenate(lax.split(x, (x.shape[1] - 2, 2), 1)[::-1], 1),
    "reverse": lambda x, w: x[:, ::-1] + jnp.flip(x, (0, 1)) @ w,
    "roll": lambda x, w: x + jnp.roll(x, 2, 1),
    "join": lambda x, w: jnp.concatenate([x, jnp.tile(w[:1], (len(x), 1, 1)), x[:, 2:] @ w], 1),
    "pad": lambda x, w: jnp.pad(x, ((0, 0), (1, 2), (0, 0)), constant_values=w[0, 0]),
    "dilate": lambda x, w: lax.pad(x, 0.5, ((0, 0, 0), (-1, -2, 1), (0, 0, 0))),
    "edge": lambda x, w: jnp.pad(x, ((0, 0), (2, 1), (0, 0)), "edge"),
    "tile": lambda x, w: jnp.tile(x, (1, 2, 1)),
    "repeat": lambda x, w: jnp.repeat(x, 2, 1),
    "running sum": lambda x, w: jnp.tanh(x.cumsum(1) + lax.cumsum(x, 1, reverse=True)),
    "running maximum": lambda x, w: lax.cummax(x, 1) - lax.cummin(x, 1, reverse=True),
    "running product": lambda x, w: lax.cumprod(1 + jnp.tanh(x) / 8, 1, reverse=True),
    "sort": lambda x, w: jnp.sort(_without_ties(x), 1),
    "top": lambda x, w: x + lax.top_k(x.sum(-1) + _positions(x) / 100, 2)[0].sum(1)[:, None, None],
    "gather": lambda x, w: x[:, _positions(x)],
    "take": lambda x, w: jnp.take(x, _positions(x), 1, fill_value=0.5),
    "clipped take": lambda x, w: jnp.take(x, _positions(x), 1, mode="clip"),
    "embedding": lambda x, w: x + w[(x[..., 0] > 0) + 2 * (x[..., 1] > 0)],
    "segment sum": _segments,
    "segment maximum": partial(_segments, combine=jax.ops.segment_max),
    "scatter": lambda x, w: x.at[:, _positions(x)].add(jnp.tanh(x @ w)),
    "clipped scatter": lambda x, w: x.at[:, _positions(x)].add(x * x, mode="clip"),
    "set": lambda x, w: x.at[:, :-2].set(x[:, 2:] @ w).at[:, -1].mul(w[0]),
    "add": lambda x, w: x.at[:, 1:].add(x[:, :-1] @ w),
    "dynamic slice": lambda x, w: lax.dynamic_slice_in_dim(x, (x > 0).sum() % 5, x.shape[1] - 2, 1),
    "dynamic update": lambda x, w: lax.dynamic_update_slice_in_dim(
        x, x[:, 3:] @ w, (x > 0).sum() % 5, 1
    ),
    "convolution": _convolved,
    "strided convolution": partial(_convolved, stride=2),
    "valid convolution": partial(_convolved, padding="VALID"),
    "causal convolution": partial(_convolved, padding=[(4, 0)], rhs_dilation=(2,)),
    "transposed convolution": partial(_convolved, padding=[(2, 1)], lhs_dilation=(2,)),
    "depthwise convolution": lambda x, w: lax.conv_general_dilated(
        x, w[:, None], (1,), "SAME", dimension_numbers=_LAYOUT, feature_group_count=WIDTH
    ),
    "maximum pool": lambda x, w: _pooled(x, -jnp.inf, lax.max),
    "average pool": lambda x, w: _pooled(x, 0.0, lax.add, 2, 2, "VALID") / 2,
    "recurrent": _recurrent,
    "backward recurrent": partial(_recurrent, reverse=True),
    "map": lambda x, w: lax.map(lambda rows: rows @ w - rows.mean(0), x),
    "loop": _looped,
    "branch": _branch,
    "checkpoint": lambda x, w: jax.checkpoint(lambda y: jnp.sin(y @ w) - y.mean(1)[:, None])(x),
    "vmap": lambda x, w: jax.vmap(lambda row: jnp.sin(row @ w), 1, 1)(x),
    "custom rule": lambda x, w: _clip_gradient(x @ w),
    "flat": _flat,
    "flat labels": _labelled,
    "flat running sum": lambda x, w: jnp.sin(x.reshape(-1, WIDTH).cumsum(0)).reshape(x.shape),
    "scramble": lambda x, w: x.swapaxes(1, 2).reshape(x.shape),
    "dropout": lambda x, w: jnp.where(jax.random.bernoulli(KEY, 0.8, x.shape), x / 0.8, 0),
    "noise": lambda x, w: (
        x + jax.vmap(lambda key: jax.random.normal(key, x.shape[1:]))(jax.random.split(KEY, len(x)))
    ),
    "features' FFT": lambda x, w: jnp.fft.fft(x).real / 2,
}
# These take exact shapes.
UNMASKABLE = {
    "FFT": lambda x, w: jnp.fft.fft(x, axis=1).real / 4,
    "range": lambda x, w: x + sum(x[:, i : i + 1] for i in range(0, x.shape[1], 4)) / 4,
    "parity": lambda x, w: x * 2 if x.shape[1] % 2 else x @ w,
}
# JAX has no second derivative for the first. Out of bounds, the other's contradicts its first.
_NO_SECOND_ORDER = {"maximum pool", "gather"}
_SHORTEST, _LONGEST = 5, 64


class Program(NamedTuple):
    operations: list[str]
    order: int  # Of its derivative.
    by_jax: int  # How many of its derivatives `jax.grad` takes, from the innermost.
    shapes: list[tuple[int, int]]
    batch_varies: bool = False
    budget: str | None = None

    def step(self, by_jax):
        inner, outer = (jax if by_jax >= level else ag for level in (1, self.order))

        def loss(weights, x):
            for name, w in zip(self.operations, weights, strict=True):
                x = (OPERATIONS | UNMASKABLE)[name](x, w)
            return (jnp.sin(x) * (1 + jnp.arange(x.shape[1]) % 3)[:, None]).mean(), x

        def penalised(weights, x):
            gradients, y = inner.grad(loss, (0, 1), has_aux=True)(weights, x)
            return sum((jnp.sin(g + 1) ** 2).sum() for g in jax.tree.leaves(gradients)), y

        last = penalised if self.order == 2 else loss
        gradient = outer.value_and_grad(last, (0, 1), has_aux=True) if self.order else loss
        return lambda weights, x: gradient(weights, x)

    def arguments(self, shape):
        rng = np.random.default_rng(shape)
        weights = rng.normal(size=(len(self.operations), WIDTH, WIDTH)).astype(np.float32) / 2
        return list(weights), rng.normal(size=(*shape, WIDTH)).astype(np.float32)


def random_program(seed):
    rng = random.Random(seed)
    batch_varies, order = rng.random() < 0.3, rng.choice([0, 1, 1, 1, 1, 2])
    lengths = rng.sample(range(17, 33) if rng.random() < 0.3 else range(9, 17), 2)
    shapes = [(rng.randint(3, 4) if batch_varies else 3, n) for n in lengths]
    names = [name for name in OPERATIONS if order < 2 or name not in _NO_SECOND_ORDER]
    operations, x = [], jax.ShapeDtypeStruct((3, min(lengths), WIDTH), np.float32)
    for _ in range(rng.randint(1, 4 - order // 2 * 2)):
        name = rng.choice([*UNMASKABLE] if rng.random() < 0.01 else names)
        y = jax.eval_shape((OPERATIONS | UNMASKABLE)[name], x, np.zeros((WIDTH, WIDTH), np.float32))
        operations.append(name)
        if not _SHORTEST <= (x := y).shape[1] <= _LONGEST:
            break
    budget = "min" if rng.random() < 0.05 else None
    return Program(operations, order, rng.choice([0, 0, 0, 1, order]), shapes, batch_varies, budget)


def check(program, calls=1):
    """Raises if it differs from unpadded JAX. Gives whether it was masked, or took exact shapes."""
    pads = [ag.Pad({"x": axis}, mask=None) for axis in range(1 - program.batch_varies, 2)]
    step = program.step(program.by_jax)
    step, reference = ag.compile(step, pad=pads, memory_budget=program.budget), program.step(2)
    for shape in program.shapes[:calls]:
        args = program.arguments(shape)
        with varying.poisoned():
            found, tolerance = step(*args), 10.0 ** (program.order - 4)
        try:
            varying.assert_same(found, jax.jit(reference)(*args), tolerance)
        except AssertionError:  # `jax.jit` may lose a maximum's gradient, so op-by-op JAX decides.
            varying.assert_same(found, reference(*args), tolerance)
    refusal = step.explain(*args).varying.refusal
    return {f"exact shapes: {refusal.cause[:70]}" if refusal else "masking"}
