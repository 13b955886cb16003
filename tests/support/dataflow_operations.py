"""The operations of random dataflow programs. Each keeps the shape (examples, steps, features).

An operation takes two earlier values, its layer's surroundings, and a generator for its options.
That is seeded anew for each use, so equal layers make equal choices.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.support.attention import BY_KERNEL, NEAR_MISSES, SPELLINGS

OPERATIONS = {}
# A rounding error can put these on the other side of a kink, so they never meet narrow types.
KINKED = ("sort", "top_k", "relu", "extreme", "max_pool", "cummax", "scatter_max")
NARROW = ("narrow_product", "narrow_chain", "narrow_softmax", "narrow_convolution", "float8")
NARROW += ("narrow_attention",)


@dataclass(frozen=True)
class Surroundings:
    own: dict  # "w" is square, "up" is twice as wide, and "b" is a vector.
    shared: dict
    index: int
    batch: dict  # "x" has the values' shape. "ids" has one integer for each step of each example.
    key: jax.Array
    earlier: list
    mask: jax.Array  # Made once for all layers, in the shape of a hidden layer. It has a gradient.
    narrow: type  # Of 16 bits.
    float8: type
    is_reference: bool


def operation(fn):
    OPERATIONS[fn.__name__.removeprefix("_")] = fn
    return fn


def _on_axis(x, axis, edges):
    return [edges if i == axis else (0, 0, 0) for i in range(x.ndim)]


def _fitted(x, shape):
    """Cropped, or padded with zeros."""
    x = lax.slice(x, [0] * x.ndim, list(map(min, x.shape, shape)))
    if x.shape == tuple(shape):
        return x
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, n - m, 0) for n, m in zip(shape, x.shape)])


def _ramp(x):
    """A weight for each position, so that a misplaced element changes the result."""
    return jnp.cos(lax.iota(np.float32, x.size)).reshape(x.shape).astype(x.dtype)


def moving(fn):
    """`fn(x, axis, at, rng)` runs on a value, a merged view of it, a hidden layer or a weight."""

    def run(a, b, at, rng):
        def moved(x):
            y = fn(x, rng.randrange(x.ndim), at, rng)
            if rng.random() < 0.3:
                return x * (1 + 0.3 * jnp.tanh((jnp.sin(y) * _ramp(y)).sum() / math.sqrt(y.size)))
            return 0.5 * x + _fitted(y, x.shape)

        place = rng.choice(["value", "value", "merged", "hidden", "weight"])
        if place == "merged":
            merged = a.reshape(rng.choice([(-1,), (-1, a.shape[2]), (len(a), -1), (2, -1)]))
            return moved(merged).reshape(a.shape)
        if place == "hidden":
            return jnp.tanh(moved(a @ at.own["up"])) @ at.shared["down"]
        return jnp.tanh(a @ moved(at.own["w"])) if place == "weight" else moved(a)

    run.__name__ = fn.__name__
    return operation(run)


def _indices(rng, length, count):
    """Some repeat, some are negative, and some are out of bounds."""
    return np.array([rng.randint(-length - 1, length + 1) for _ in range(count)], np.int32)


def _at(x, axis, index):
    return x.at[(slice(None),) * axis + (index,)]


@moving
def _slice(x, axis, at, rng):
    start = rng.randrange(x.shape[axis])
    return lax.slice_in_dim(x, start, rng.randint(start + 1, x.shape[axis]), axis=axis)


@moving
def _strided(x, axis, at, rng):
    return lax.slice_in_dim(x, rng.randrange(2), None, rng.choice([2, 3, 7]), axis)


@moving
def _backwards(x, axis, at, rng):
    return _at(x, axis, slice(rng.choice([None, -2]), None, -rng.randint(1, 3))).get()


@moving
def _pad(x, axis, at, rng):
    edges = rng.randint(-1, 5), rng.randint(-1 if x.shape[axis] > 2 else 0, 5), rng.randrange(3)
    value = at.own["b"][0] if rng.random() < 0.3 else np.float32(rng.choice([0, 0.5]))
    return lax.pad(x, value, _on_axis(x, axis, edges))


@moving
def _pad_by_mode(x, axis, at, rng):
    widths = [edges[:2] for edges in _on_axis(x, axis, (rng.randrange(2), 1, 0))]
    return jnp.pad(x, widths, rng.choice(["edge", "reflect", "wrap"]))


@moving
def _roll(x, axis, at, rng):
    return jnp.roll(x, rng.randint(-3, 3), axis)


@moving
def _halves(x, axis, at, rng):
    first, second = jnp.split(x, [rng.choice([1, x.shape[axis] // 2])], axis)
    return jnp.concatenate([-second, jnp.sin(first), *[x] * rng.randrange(2)], axis)


@moving
def _tile(x, axis, at, rng):
    reps = [1 + (i == axis) for i in range(x.ndim)]
    return jnp.tile(x, reps) if rng.random() < 0.5 else jnp.repeat(x, 2, axis)


@moving
def _window(x, axis, at, rng):
    start, size = at.batch["ids"][0, 0], rng.randint(1, x.shape[axis])
    window = lax.dynamic_slice_in_dim(x, start, size, axis)
    if rng.random() < 0.3:
        return window
    return lax.dynamic_update_slice_in_dim(x, jnp.sin(window), rng.choice([1, start + 1]), axis)


@moving
def _gather(x, axis, at, rng):
    indices = _indices(rng, x.shape[axis], rng.choice([1, 4, 5, 8]))
    return _at(x, axis, indices).get(mode=rng.choice(["clip", "fill"]), fill_value=0.25)


@moving
def _scatter(x, axis, at, rng):
    length, kind = x.shape[axis], rng.choice(["add", "add", "subtract", "set"])
    indices = _indices(rng, length, length)
    if kind == "set":  # Which of two writes wins is not defined.
        indices = np.array(rng.sample(range(length + 2), length), np.int32)
    return getattr(_at(x, axis, indices), kind)(jnp.sin(x), mode="drop")


@moving
def _scatter_max(x, axis, at, rng):
    return _at(x, axis, _indices(rng, x.shape[axis], x.shape[axis])).max(_untied(-x))


def _untied(x):
    """Equal elements may round differently in another fusion, and then swap their gradients."""
    return x + 0.37 * _ramp(x)


@moving
def _sort(x, axis, at, rng):
    return jnp.sort(_untied(x), axis, descending=rng.random() < 0.5)


@moving
def _sort_by_key(x, axis, at, rng):
    keys = lax.iota(np.int32, x.size).reshape(x.shape) * 7 % 5
    return lax.sort_key_val(keys, x, axis)[1]


@moving
def _top_k(x, axis, at, rng):
    return lax.top_k(_untied(x), 2)[0]


@moving
def _cumulative(x, axis, at, rng):
    fn = rng.choice([lax.cumsum, lax.cumsum, lax.cumsum, lax.cumlogsumexp])
    if fn is lax.cumlogsumexp and x.shape[axis] > 8:  # Its derivative is long to compile.
        fn = lax.cumsum
    return fn(x, axis, rng.random() < 0.5) / math.sqrt(x.shape[axis])


@operation
def _cummax(a, b, at, rng):
    return lax.cummax(_untied(a), rng.randrange(3), rng.random() < 0.5)


def _pool_options(x, axis, rng):
    on_axis = lambda value, other: [value if i == axis else other for i in range(x.ndim)]
    padding = on_axis((rng.randrange(2), 1), (0, 0))
    return on_axis(rng.randint(2, 3), 1), on_axis(rng.randint(1, 3), 1), padding


@moving
def _sum_pool(x, axis, at, rng):
    return lax.reduce_window(x, 0.0, lax.add, *_pool_options(x, axis, rng)) / 2


@moving
def _max_pool(x, axis, at, rng):
    return lax.reduce_window(_untied(x), -np.inf, lax.max, *_pool_options(x, axis, rng))


@moving
def _extreme(x, axis, at, rng):
    return rng.choice([jnp.max, jnp.min])(_untied(x), axis, keepdims=True)


@moving
def _regroup(x, axis, at, rng):
    return x.reshape(rng.choice([2, 4, 8]), -1).T.reshape(x.shape)


@moving
def _normalise(x, axis, at, rng):
    centred = x - x.mean(axis, keepdims=True)
    return centred * lax.rsqrt((centred**2).mean(axis, keepdims=True) + 0.5)


def _convolve(image, kernel, at, strides, padding, dilation, *options, **groups):
    """The reference pads the image itself, since XLA's CPU kernel misreads negative padding."""
    if at.is_reference:
        edges = [(0, 0, 0)] * image.ndim
        for axis, pair, spacing in zip(options[1].lhs_spec[2:], padding, dilation):
            edges[axis] = (*pair, spacing - 1)
        image = lax.optimization_barrier(lax.pad(image, jnp.zeros((), image.dtype), edges))
        padding, dilation = "VALID", None
    return lax.conv_general_dilated(image, kernel, strides, padding, dilation, *options, **groups)


@operation
def _convolution(a, b, at, rng, dtype=np.float32):
    rank, is_plain = rng.choice([1, 2, 2]), rng.random() < 0.4
    image = jnp.moveaxis(a, 2, 1) if rank == 1 else a.reshape(len(a), 2, a.shape[1], -1)
    groups = rng.choice([{}, {}, {"feature_group_count": 2}, {"batch_group_count": 2}])
    groups = {} if is_plain else groups
    features = image.shape[1] // groups.get("feature_group_count", 1)
    shape = (image.shape[1], features, *(rng.randint(1, 3) for _ in range(rank)))
    kernel = jnp.resize(at.own["up"], shape)
    steps = lambda: [1 if is_plain else rng.randint(1, 2) for _ in range(rank)]
    strides, dilation, spacing = steps(), steps(), steps()
    padding = []
    for length, taps, gap in zip(image.shape[2:], shape[2:], spacing):
        before = rng.randint(-2, 3)
        padding.append((before, max(rng.randint(-2, 3), (taps - 1) * gap + 1 - length - before)))
    last = (0, rank + 1, *range(1, rank + 1))
    usual = [tuple(range(rank + 2)), last, last]
    specs = [rng.choice([*usual, tuple(rng.sample(usual[0], rank + 2))]) for _ in range(3)]
    operands = (jnp.moveaxis(x, usual[0], s).astype(dtype) for x, s in zip((image, kernel), specs))
    numbers = lax.ConvDimensionNumbers(*specs)
    y = _convolve(*operands, at, strides, padding, dilation, spacing, numbers, **groups)
    y = _fitted(jnp.moveaxis(y, specs[2], usual[0]).astype(np.float32), image.shape)
    return 0.5 * a + jnp.tanh(jnp.moveaxis(y, 1, 2) if rank == 1 else y.reshape(a.shape))


@operation
def _convolution_in_loop(a, b, at, rng):
    seed = rng.getstate()

    def convolved(x):
        rng.setstate(seed)
        return _convolution(x, x, at, rng)

    if at.is_reference:  # In a loop, JAX 0.10 gets the image's gradient wrong for some layouts.
        return (convolved(a) + convolved(b)) / 2
    return lax.map(convolved, jnp.stack([a, b])).mean(0)


@operation
def _narrow_convolution(a, b, at, rng):
    return _convolution(a, b, at, rng, at.narrow)


@operation
def _narrow_product(a, b, at, rng):
    result = rng.choice([None, np.float32])
    operands = a.astype(at.narrow), at.own["w"].astype(at.narrow)
    return jnp.tanh(jnp.matmul(*operands, preferred_element_type=result)).astype(np.float32)


@operation
def _narrow_chain(a, b, at, rng):
    x = a.astype(at.narrow) * at.own["b"].astype(at.narrow) + jnp.sin(b.astype(at.narrow))
    return (x - x.mean(rng.randrange(3), keepdims=True)).astype(np.float32)


@operation
def _narrow_softmax(a, b, at, rng):
    return 0.5 * b + jax.nn.softmax(a.astype(at.narrow), rng.randrange(3))


@operation
def _float8(a, b, at, rng):
    operands = jnp.tanh(a).astype(at.float8), at.own["w"].astype(at.float8)
    if rng.random() < 0.5:
        operands = tuple(x.astype(np.float32) for x in operands)
    return 0.5 * a + 0.25 * jnp.matmul(*operands, preferred_element_type=np.float32)


@operation
def _float64(a, b, at, rng):
    """In float32, the offset would swallow all of `a`.

    JAX runs the backward pass outside the region, in float32, so no gradient meets the offset.
    """
    with jax.enable_x64(True):
        shifted = lax.optimization_barrier(a.astype(np.float64) + 1e8)
        w = at.own["w"].astype(np.float64)
        delicate = lax.stop_gradient(shifted) @ lax.stop_gradient(w)
        delicate -= 1e8 * lax.stop_gradient(w).sum(0)
        return (jnp.cos(delicate) * (shifted - 1e8)).astype(np.float32)


@operation
def _old_generator(a, b, at, rng):
    with jax.threefry_partitionable(False):
        return _dropout(a, b, at, rng)


@operation
def _precision(a, b, at, rng):
    with jax.default_matmul_precision(rng.choice(["highest", "F32_F32_F32"])):
        return _attention(a, b, at, rng)


@operation
def _dropout(a, b, at, rng):
    hidden = a @ at.own["up"]
    kept = jax.random.bernoulli(jax.random.fold_in(at.key, at.index), 0.8, hidden.shape)
    return jnp.where(kept, jnp.tanh(hidden), 0) @ at.shared["down"]


def _attend(a, b, at, rng, dtype, spellings):
    wide = (a @ at.own["up"], b @ at.own["up"], jnp.tile(b, 2))
    q, k, v = (jnp.stack([jnp.tanh(x), jnp.sin(x)], 2).reshape(*a.shape[:2], 4, -1) for x in wide)
    ids, length = at.batch["ids"], a.shape[1]
    extra = {
        "bias": at.own["w"][:4, None, :length] * at.own["w"][4:, :length, None],
        "gate": at.own["b"][:4],
        "real": jnp.arange(length) <= ids[:, :1] // 3,
        "documents": jnp.cumsum(ids > 10, 1),
        "key": jax.random.fold_in(at.key, at.index),
    }
    fn = spellings[rng.choice(sorted(spellings.keys() - {"scores_below_the_fill"}))]
    return fn(*(x.astype(dtype) for x in (q, k, v)), extra).astype(a.dtype).mean(2)


@operation
def _attention(a, b, at, rng):
    return _attend(a, b, at, rng, a.dtype, SPELLINGS if rng.random() < 0.8 else NEAR_MISSES)


@operation
def _narrow_attention(a, b, at, rng):
    # JAX's own attention does not lower in float16 on a CPU.
    dtype = a.dtype if at.narrow == jnp.float16 else at.narrow
    return _attend(a, b, at, rng, dtype, {name: SPELLINGS[name] for name in BY_KERNEL})


@operation
def _contrast(a, b, at, rng):
    """Both axes of the scores run over examples."""
    scores = jnp.einsum("itd,jtd->ij", a, b) / a[0].size
    return a + jnp.einsum("ij,jtd->itd", jax.nn.softmax(scores), b) * jnp.tanh(
        jnp.diag(scores).mean()
    )


@operation
def _embedding(a, b, at, rng):
    table = rng.choice([at.shared["down"], at.own["w"]])
    return 0.5 * a + table.at[at.batch["ids"]].get(mode="clip")


@operation
def _label(a, b, at, rng):
    scores = jax.nn.log_softmax(b @ at.own["up"])
    return a + 0.1 * jnp.take_along_axis(scores, at.batch["ids"][..., None], 2, mode="clip")


@operation
def _segments(a, b, at, rng):
    ids = at.batch["ids"]
    totals = at.shared["down"].at[ids].add(a, mode="drop")
    return 0.5 * b + jnp.tanh(totals).at[ids].get(mode="fill", fill_value=0)


@operation
def _recurrence(a, b, at, rng):
    def step(h, x):
        return (h := jnp.tanh(h @ at.own["w"] + x)), h

    return lax.scan(step, b[:, 0], a.swapaxes(0, 1), reverse=rng.random() < 0.5)[1].swapaxes(0, 1)


@operation
def _wasteful_recurrence(a, b, at, rng):
    """Nothing reads one carry, one row of inputs and one of outputs."""

    def step(carry, xs):
        h = jnp.tanh(carry[0] @ at.own["w"] + xs[0])
        return (h, carry[1] + xs[1]), (h, jnp.sin(h))

    rows = a.swapaxes(0, 1), b.swapaxes(0, 1)
    return lax.scan(step, (b[:, 0], a[:, 0]), rows)[1][rng.randrange(2)].swapaxes(0, 1)


@operation
def _open_loop(a, b, at, rng):
    trip, trips = lambda x: jnp.sin(x @ at.own["w"]) + 0.1 * b, at.batch["ids"][0, 0] % 3
    if not at.is_reference:
        return lax.fori_loop(0, trips, lambda _, x: trip(x), a)
    for i in range(2):  # JAX cannot differentiate a `while`.
        a = jnp.where(i < trips, trip(a), a)
    return a


@operation
def _custom_rule(a, b, at, rng):
    """The rule is not the true derivative, and captures an array."""
    table = np.linspace(0.5, rng.choice([1, 2]), a.shape[2], dtype=np.float32)
    fn = jax.custom_vjp(lambda x, w: jnp.tanh(x @ w))
    fn.defvjp(
        lambda x, w: (fn(x, w), (x, w)),
        lambda kept, ct: (ct * table @ kept[1].T, jnp.einsum("btd,bte->de", kept[0], ct)),
    )
    return fn(a, at.own["w"])


@operation
def _checkpoint(a, b, at, rng):
    policy = rng.choice([None, jax.checkpoint_policies.dots_saveable])
    inner = rng.choice([_attention, _dropout, OPERATIONS["mlp"]])
    return jax.checkpoint(lambda a, b: inner(a, b, at, rng), policy=policy)(a, b)


OPERATIONS |= {
    "dense": lambda a, b, at, rng: jnp.tanh(a @ at.own["w"] + at.own["b"]),
    "mlp": lambda a, b, at, rng: a + jnp.sin(b @ at.own["up"]) @ at.shared["down"],
    "masked": lambda a, b, at, rng: a + jnp.sin(b @ at.own["up"] * at.mask) @ at.shared["down"],
    "tied": lambda a, b, at, rng: jnp.sin(a @ at.shared["down"].T) @ at.shared["down"],
    "stacked": lambda a, b, at, rng: a * jnp.cos(at.shared["stacked"][at.index]),
    "mix": lambda a, b, at, rng: rng.choice([0.5, 1.0]) * a - 0.3 * b + 0.1 * at.batch["x"],
    "gate": lambda a, b, at, rng: a * jax.nn.sigmoid(b),
    "relu": lambda a, b, at, rng: jax.nn.relu(a + 0.0321) - 0.5 * b,
    "skip": lambda a, b, at, rng: 0.5 * (a + at.earlier[max(0, at.index - rng.randint(1, 2))]),
    "branch": lambda a, b, at, rng: lax.cond(
        at.batch["ids"][0, 0] > 4, lambda: jnp.sin(a @ at.own["w"]), lambda: b[::-1]
    ),
}
