"""The ways in which people write attention, and near misses. Each takes `(q, k, v, extra)`.

The first three are `(examples, length, heads, features)`, and `extra` is what `arguments` makes.
"""

import contextlib
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import anfgrad as ag
from anfgrad.ir.attention import tiling
from tests.support.layers import accelerator, assert_close, device

SPELLINGS, NEAR_MISSES = {}, {}
# Those that cuDNN can take, in 16 bits.
BY_KERNEL = ["unmasked", "causal_by_addition", "causal_from_numpy", "by_matmul", "with_casts"]
BY_KERNEL += ["library_causal", "library_window", "causal_by_slicing", "causal_by_counting"]


def spelling(fn):
    return SPELLINGS.setdefault(fn.__name__, fn)


def near_miss(fn):
    return NEAR_MISSES.setdefault(fn.__name__, fn)


def arguments(length=12, dtype=np.float32, examples=2, heads=4, features=8, seed=0):
    rng = np.random.default_rng(seed)
    q, k, v = jnp.asarray(rng.normal(size=(3, examples, length, heads, features)), dtype)
    learned = {"bias": rng.normal(size=(heads, length, length)), "gate": rng.normal(size=heads)}
    data = {
        "real": np.arange(length) < rng.integers(2, length // 2 + 1, (examples, 1)),
        "documents": np.sort(rng.integers(0, 3, (examples, length), np.int32)),
        "key": jax.random.key(seed),
    }
    return q, k, v, jax.tree.map(lambda x: jnp.asarray(x, dtype), learned), data


def scores(q, k):
    return jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5


def mix(weights, v):
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def distance(q):
    return jnp.arange(q.shape[1])[:, None] - jnp.arange(q.shape[1])


def causal(q):
    return jnp.tril(jnp.ones((q.shape[1],) * 2, bool))


def masked(q, k, v, mask, fill=-1e9, softmax=jax.nn.softmax):
    return mix(softmax(jnp.where(mask, scores(q, k), fill)), v)


def both_real(extra):
    return extra["real"][:, None, :, None] & extra["real"][:, None, None, :]


@spelling
def unmasked(q, k, v, extra):
    return mix(jax.nn.softmax(scores(q, k)), v)


@spelling
def causal_by_where(q, k, v, extra):
    return masked(q, k, v, causal(q))


@spelling
def causal_by_addition(q, k, v, extra):
    fill = (1 - causal(q).astype(q.dtype)) * jnp.finfo(q.dtype).min
    return mix(jax.nn.softmax(scores(q, k) + fill), v)


@spelling
def causal_from_numpy(q, k, v, extra):
    return masked(q, k, v, np.tril(np.ones((q.shape[1],) * 2, bool)), -np.inf)


@spelling
def causal_by_slicing(q, k, v, extra):
    length = q.shape[1]
    larger = jnp.tril(jnp.ones((length + 9,) * 2), -2)
    return masked(q, k, v, larger[3 : 3 + length, 1 : 1 + length] > 0)


@spelling
def causal_by_counting(q, k, v, extra):
    ones = jnp.ones((q.shape[1],) * 2, np.int32)
    return masked(q, k, v, ones.cumsum(0) >= ones.cumsum(1))


@spelling
def filled_with_zeros(q, k, v, extra):
    return mix(jax.nn.softmax(jnp.tril(scores(q, k))), v)


@spelling
def window(q, k, v, extra):
    return masked(q, k, v, (distance(q) >= 0) & (distance(q) < 3))


@spelling
def prefix(q, k, v, extra):
    return masked(q, k, v, causal(q) | (jnp.arange(q.shape[1]) < 5))


@spelling
def in_blocks(q, k, v, extra):
    block = jnp.arange(q.shape[1]) // 3
    return masked(q, k, v, block[:, None] == block)


@spelling
def first_row_sees_nothing(q, k, v, extra):
    return masked(q, k, v, distance(q) > 0, -1e30)


@spelling
def padded(q, k, v, extra):
    return masked(q, k, v, causal(q) & both_real(extra), -1e30)


@spelling
def padded_by_addition(q, k, v, extra):
    return mix(jax.nn.softmax(scores(q, k) + jnp.where(both_real(extra), 0, -1e30)), v)


@spelling
def documents(q, k, v, extra):
    ids = extra["documents"]
    return masked(q, k, v, (ids[:, :, None] == ids[:, None, :])[:, None])


@spelling
def weakly_masked(q, k, v, extra):
    return mix(jax.nn.softmax(scores(q, k) - 5 * ~causal(q)), v)


@spelling
def scores_below_the_fill(q, k, v, extra):
    return mix(jax.nn.softmax(jnp.where(causal(q), scores(q, k) - 1e3, -1e3)), v)


@spelling
def learned_bias(q, k, v, extra):
    return mix(jax.nn.softmax(jnp.where(causal(q), scores(q, k) + extra["bias"], -1e9)), v)


@spelling
def learned_slopes(q, k, v, extra):
    bias = extra["gate"][:, None, None] * jnp.abs(distance(q))
    return mix(jax.nn.softmax(scores(q, k) * jnp.exp(extra["gate"][0]) + bias), v)


@spelling
def soft_cap(q, k, v, extra):
    capped = 2 * jnp.tanh(scores(q, k) / 2)
    return mix(jax.nn.softmax(capped + jnp.where(causal(q), 0, -np.inf)), v)


@spelling
def dropout(q, k, v, extra):
    weights = jax.nn.softmax(jnp.where(causal(q), scores(q, k), -1e9))
    keep = jax.random.bernoulli(extra["key"], 0.7, weights.shape)
    return mix(jnp.where(keep, weights / 0.7, 0), v)


@spelling
def gated_heads(q, k, v, extra):
    return mix(jax.nn.softmax(scores(q, k)) * extra["gate"][:, None, None], v)


@spelling
def by_matmul(q, k, v, extra):
    q, k, v = (x.transpose(0, 2, 1, 3) for x in (q / jnp.sqrt(8), k, v))
    s = jnp.where(causal(q[0]), q @ k.mT, -1e9)
    powers = jnp.exp(s - s.max(-1, keepdims=True))
    return (powers / powers.sum(-1, keepdims=True) @ v).transpose(0, 2, 1, 3)


@spelling
def keys_first(q, k, v, extra):
    s = jnp.where(causal(q).T[..., None], jnp.einsum("bkhd,bqhd->bkqh", k, q), -1e9)
    return jnp.einsum("bkhd,bkqh->bqhd", v, jax.nn.softmax(s / 3, axis=1))


@spelling
def heads_merged_with_examples(q, k, v, extra):
    (b, n, h, _), real = q.shape, extra["real"][:, None, None]
    q, k, v = (x.swapaxes(1, 2).reshape(b * h, n, -1) for x in (q, k, v))
    s = jnp.where(real, (q @ k.mT).reshape(b, h, n, n), -1e9).reshape(b * h, n, n)
    return (jax.nn.softmax(s) @ v).reshape(b, h, n, -1).swapaxes(1, 2)


@spelling
def grouped_by_repeat(q, k, v, extra):
    return masked(q, *(jnp.repeat(x[:, :, ::2], 2, 2) for x in (k, v)), causal(q))


@spelling
def grouped_by_broadcasting(q, k, v, extra):
    b, n, h, _ = q.shape
    s = jnp.einsum("btkgd,bskd->btkgs", q.reshape(b, n, h // 2, 2, -1), k[:, :, ::2])
    weights = jax.nn.softmax(jnp.where(causal(q)[:, None], s.reshape(b, n, h, n) / 3, -1e9))
    return jnp.einsum("btkgs,bskd->btkgd", weights.reshape(s.shape), v[:, :, ::2]).reshape(q.shape)


@spelling
def cross(q, k, v, extra):
    mixed = masked(q, k[:, 1:], v[:, 1:, :, :4], extra["real"][:, None, None, 1:])
    return jnp.tile(mixed, 2)


@spelling
def shared_queries(q, k, v, extra):
    return mix(jax.nn.softmax(jnp.einsum("qhd,bkhd->bhqk", q[0], k)), v)


@spelling
def with_casts(q, k, v, extra):
    s = jnp.where(causal(q), scores(q, k).astype(jnp.float32), -1e30)
    return mix(jax.nn.softmax(s - s.max(-1, keepdims=True)).astype(v.dtype), v)


@spelling
def unshifted(q, k, v, extra):
    return masked(
        q, k, v, causal(q), softmax=lambda s: (e := jnp.exp(s)) * (1 / e.sum(-1)[..., None])
    )


@spelling
def by_log_softmax(q, k, v, extra):
    return masked(q, k, v, both_real(extra), softmax=lambda s: jnp.exp(jax.nn.log_softmax(s)))


@spelling
def softmax_where(q, k, v, extra):
    return mix(jax.nn.softmax(scores(q, k), where=causal(q) & both_real(extra)), v)


@spelling
def normalised_last(q, k, v, extra):
    s = jnp.where(causal(q), scores(q, k), -1e9)
    powers = jnp.exp(s - lax.stop_gradient(s.max(-1, keepdims=True)))
    return mix(powers, v) / powers.sum(-1).swapaxes(1, 2)[..., None]


@spelling
def scores_with_no_gradient(q, k, v, extra):
    return mix(jax.nn.softmax(lax.stop_gradient(scores(q, k)) + extra["bias"]), v)


@spelling
def library_causal(q, k, v, extra):
    return jax.nn.dot_product_attention(q, k[:, :, :2], v[:, :, :2], is_causal=True)


@spelling
def library_window(q, k, v, extra):
    return jax.nn.dot_product_attention(q, k, v, local_window_size=(2, 0))


@spelling
def library_with_everything(q, k, v, extra):
    lengths = {"key_value_seq_lengths": extra["real"].sum(1, jnp.int32)}
    k, v = k[:, :, :2], v[:, :, :2]
    return jax.nn.dot_product_attention(q, k, v, extra["bias"], causal(q), **lengths)


@near_miss
def over_queries(q, k, v, extra):
    return mix(jax.nn.softmax(scores(q, k), axis=-2), v)


@near_miss
def without_keepdims(q, k, v, extra):
    powers = jnp.exp(scores(q, k))
    return mix(powers / powers.sum(-1)[..., None, :], v)


@near_miss
def plus_one(q, k, v, extra):
    return masked(
        q, k, v, causal(q), softmax=lambda s: (e := jnp.exp(s)) / (1 + e.sum(-1)[..., None])
    )


@near_miss
def sum_with_no_gradient(q, k, v, extra):
    powers = jnp.exp(scores(q, k))
    return mix(powers / lax.stop_gradient(powers.sum(-1, keepdims=True)), v)


@near_miss
def sum_of_other_powers(q, k, v, extra):
    s = scores(q, k)
    return mix(jnp.exp(s) / jnp.exp(s / 2).sum(-1, keepdims=True), v)


@near_miss
def shifted_on_one_side(q, k, v, extra):
    s = scores(q, k)
    return mix(jnp.exp(s - s.max(-1, keepdims=True)) / jnp.exp(s).sum(-1, keepdims=True), v)


@near_miss
def masked_sum(q, k, v, extra):
    powers = jnp.exp(scores(q, k))
    return mix(powers / jnp.where(causal(q), powers, 0).sum(-1, keepdims=True), v)


@near_miss
def squared_weights(q, k, v, extra):
    return mix(jax.nn.softmax(scores(q, k)) ** 2, v)


@near_miss
def raised_weights(q, k, v, extra):
    return mix(jnp.where(causal(q), jax.nn.softmax(scores(q, k)), 0.1), v)


@near_miss
def thresholded_weights(q, k, v, extra):
    weights = jax.nn.softmax(scores(q, k))
    return mix(jnp.where(weights > 1e-30, weights, 0), v)


@near_miss
def weights_read_twice(q, k, v, extra):
    weights = jax.nn.softmax(scores(q, k))
    return mix(weights, v) + weights.std()


@near_miss
def two_arrays_of_values(q, k, v, extra):
    weights = jax.nn.softmax(scores(q, k))
    return mix(weights, v) * mix(weights, k)


@near_miss
def symmetric_scores(q, k, v, extra):
    s = scores(q, k)
    return mix(jax.nn.softmax(s + s.mT), v)


@near_miss
def summed_over_heads(q, k, v, extra):
    return q + jnp.einsum("bhqk,bkhd->bqd", jax.nn.softmax(scores(q, k)), v)[:, :, None]


@near_miss
def over_heads_and_keys(q, k, v, extra):
    return mix(jax.nn.softmax(scores(q, k), axis=(1, 3)), v)


@near_miss
def with_a_sink(q, k, v, extra):
    s = jnp.pad(scores(q, k), [(0, 0)] * 3 + [(0, 1)])
    return mix(jax.nn.softmax(s)[..., :-1], v)


@near_miss
def by_logsumexp(q, k, v, extra):
    """Beside the fill, a row's log-sum is rounded away. One with no visible key then sums."""
    softmax = lambda s: jnp.exp(s - jax.nn.logsumexp(s, -1, keepdims=True))
    return masked(q, k, v, both_real(extra), softmax=softmax)


def trained(fn, system):
    """The output, and the gradients of all that can have one."""

    def loss(q, k, v, learned, data):
        out = fn(q, k, v, learned | data)
        return jnp.sin(out.astype(jnp.float32) + jnp.arange(out.shape[-1])).sum(), out

    return system.grad(loss, argnums=(0, 1, 2, 3), has_aux=True)


@contextlib.contextmanager
def in_tiles(at_run_time=True, **traits):
    """A device on which a tiny attention is worth fusing, in tiles of 32 scores."""
    traits = {"tile_bytes": 128, "longest_masked_tile": 4, "looped_kernel_seconds": 0} | traits
    target = partial(accelerator, attention_kernel=None) if not at_run_time else device
    with target(**traits), mock.patch.object(tiling, "is_faster_whole", return_value=False):
        yield


def outcomes(report):
    """The rows of the report's section on attention."""
    sections = (s for group in report._sections for s in group if s.title == "Attention")
    return [row.cells[0] for section in sections for row in section.rows]


def agree(fn, args, tolerance=2e-5, system=ag, **options):
    """What became of each attention, once the step is shown to give what JAX gives."""
    step = ag.compile(trained(fn, system), **options)
    assert_close(step(*args), jax.jit(trained(fn, jax))(*args), tolerance)
    return outcomes(step.explain(*args))
