"""Fused attention skips blocks, keeps no scores, and works with all that a step can do."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import anfgrad as ag
from tests.support import attention
from tests.support.attention import agree, arguments, in_tiles, outcomes, trained
from tests.support.budgets import bytes_of
from tests.support.layers import assert_close
from tests.support.meshes import mesh_of


def shapes(length):
    q, k, v, learned, data = jax.eval_shape(lambda: arguments(8, examples=1, heads=2, features=16))
    longer = lambda x: x.update(shape=(1, length, *x.shape[2:])) if x.ndim else x
    return *map(longer, (q, k, v)), {"gate": learned["gate"]}, jax.tree.map(longer, data)


def twice(fn, mark=lambda fn: fn):
    return lambda q, k, v, extra: mark(fn)(mark(fn)(q, k, v, extra), k, v, extra)


def scanned_with_one_mask(q, k, v, extra):
    mask = attention.causal(q) & extra["real"][:, None, None]
    return lax.scan(lambda q, _: (attention.masked(q, k, v, mask), None), q, length=2)[0]


@pytest.mark.parametrize(
    "fn",
    [
        attention.padded,
        pytest.param(attention.dropout, marks=pytest.mark.slow),
        pytest.param(scanned_with_one_mask, marks=pytest.mark.slow),
    ],
)
def test_nothing_has_the_size_of_the_scores(fn):
    args = shapes(8192)
    report = ag.compile(trained(fn, ag)).explain(*args)
    assert report.peak_bytes - bytes_of(args) < 8192**2 // 2


@pytest.mark.slow
def test_the_report_counts_only_the_blocks_that_run():
    flops = {
        fn: ag.compile(trained(fn, ag)).explain(*shapes(4096))
        for fn in (attention.unmasked, attention.causal_by_where, attention.window)
    }
    whole, causal, window = (report.flops for report in flops.values())
    assert window < 0.1 * whole < 0.5 * whole < causal < 0.7 * whole
    assert all(0.7 * x.flops < x.model_flops < 0.9 * x.flops for x in flops.values())


@pytest.mark.parametrize(
    ("fn", "is_skipped"),
    [
        (attention.documents, True),
        pytest.param(attention.causal_by_addition, True, marks=pytest.mark.slow),
        pytest.param(attention.weakly_masked, False, marks=pytest.mark.slow),
    ],
)
def test_an_excluded_block_is_never_read(fn, is_skipped):
    q, k, v, _, data = arguments(16)
    data["documents"] = np.tile(np.arange(16, dtype=np.int32) // 8, (2, 1))
    with in_tiles():
        found = ag.compile(fn)(q, k, v.at[:, -1].set(np.nan), data)
    assert np.isfinite(found[:, :8]).all() == is_skipped
    assert np.isnan(found[:, -1]).all()


@pytest.mark.slow
@pytest.mark.parametrize("additive", [False, True])
def test_a_block_counts_once_the_scores_outweigh_its_mask(additive):
    def fn(q, k, v, extra):
        scores, visible = 2.0**32 * attention.scores(q, k), attention.causal(q)
        scores = scores - 1e9 * ~visible if additive else jnp.where(visible, scores, -1e9)
        return attention.mix(jax.nn.softmax(scores), v)

    q, k, v, _, data = arguments(12)
    with in_tiles():
        assert_close(ag.compile(fn)(q, k, v, data), fn(q, k, v, data))


@pytest.mark.slow
@pytest.mark.parametrize("mark", [ag.cell, ag.recompute, jax.checkpoint])
def test_within_marks(mark):
    args = arguments(8)
    with in_tiles():
        step = ag.compile(trained(twice(attention.dropout, mark), ag))
        assert_close(step(*args), jax.jit(trained(twice(attention.dropout), jax))(*args))
        assert outcomes(step.explain(*args))[0].startswith("fused")


@pytest.mark.slow
@pytest.mark.parametrize("axes", [(0, None, None), (None, None, 0)])
def test_a_gradient_for_each_example(axes):
    *arrays, learned, data = arguments(8)
    arrays = [x if at is None else jnp.stack([x, -x, 2 * x]) for x, at in zip(arrays, axes)]

    def mapped(system):
        each = trained(attention.learned_bias, system)
        return jax.vmap(lambda *arrays: each(*arrays, learned, data), axes)

    with in_tiles():
        step = ag.compile(mapped(ag))
        assert_close(step(*arrays), jax.jit(mapped(jax))(*arrays))
        assert outcomes(step.explain(*arrays))[0].startswith("fused")


@pytest.mark.slow
def test_a_higher_derivative_takes_the_plain_form():
    q, k, v, _, data = arguments(8)

    def penalty(system):
        first = system.grad(lambda q: jnp.sin(attention.padded(q, k, v, data)).sum())
        return system.grad(lambda q: jnp.square(first(q)).sum())

    with in_tiles():
        step = ag.compile(penalty(ag))
        assert_close(step(q), jax.jit(penalty(jax))(q))
        assert outcomes(step.explain(q)) == ["not fused: a higher derivative reads its scores"]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["data", "fsdp", "tensor"])
def test_on_a_mesh(strategy):
    x, _, _, learned, data = arguments(12, examples=4)
    weights = [0.2 * jnp.cos(i * x.reshape(-1, 32)[:32]) for i in (1, 2, 3)], learned

    def loss(weights, x):
        q, k, v = ((x.reshape(4, 12, 32) @ w).reshape(x.shape) for w in weights[0])
        mixed = attention.dropout(q, k, v, data) + attention.learned_bias(q, k, v, weights[1])
        return jnp.sin(mixed).mean()

    parallel = ag.Parallel(mesh_of(4), strategy, batch_argnums=1)
    with in_tiles():
        step = ag.compile(ag.grad(loss), parallel=parallel)
        assert_close(step(weights, x), jax.jit(jax.grad(loss))(weights, x))
        assert all(x.startswith("fused") for x in outcomes(step.explain(weights, x)))


@pytest.mark.slow
def test_a_budget_makes_the_tiles_smaller():
    q, k, v, _, data = arguments(512, examples=1, heads=2)
    args, step = (q, k, v, {"gate": jnp.ones(2)}, data), trained(attention.causal_by_where, ag)
    unlimited = ag.compile(step).explain(*args).peak_bytes
    (outcome,) = agree(attention.causal_by_where, args, memory_budget=unlimited // 3)
    assert outcome.startswith("fused")


def test_the_report_gives_each_line_and_outcome():
    def three(q, k, v, _, data):
        short = attention.by_matmul(q[:, :4], k[:, :4], v[:, :4], data)
        return attention.causal_by_where(q, k, v, data), attention.cross(q, k, v, data), short

    explain = lambda **options: str(ag.compile(three, **options).explain(*shapes(2048)))
    text = " ".join(explain().split())
    assert re.search(r"Attention attention.py:\d+: ", text)
    assert "fused blockwise in 512 x 512 tiles, 38% of blocks skipped" in text
    assert "not fused: keeping its scores is faster" in text
    assert "fused" not in explain(fuse=False)


@pytest.mark.slow
def test_fuse_false_is_obeyed_within_sink():
    q, k, v, _, data = arguments(8)
    step = functools.partial(attention.causal_by_where, k=k, v=v.at[:, -1].set(np.nan), extra=data)
    with in_tiles():
        found = ag.sink(ag.compile(lambda c, q: (c, step(q)), fuse=False), 0.0, q[None])[1]
    assert np.isnan(found).all()


@pytest.mark.slow
def test_weights_that_are_returned_to_no_reader():
    @jax.checkpoint
    def layer(q, k, v):
        weights = jax.nn.softmax(attention.scores(q, k))
        return attention.mix(weights, v), weights

    with in_tiles():
        (outcome,) = agree(lambda q, k, v, _: layer(q, k, v)[0], arguments(8))
    assert outcome.startswith("fused")


@pytest.mark.slow
def test_a_narrow_fill_absorbs_the_scores_of_a_row_with_no_key():
    def fn(q, k, v, extra):
        bias = jnp.where(attention.both_real(extra), 0, -1e4).astype(q.dtype)
        return attention.mix(jax.nn.softmax(attention.scores(q, k) + bias), v)

    with in_tiles():
        (outcome,) = agree(fn, arguments(11, jnp.bfloat16), 0.05)
    assert outcome.startswith("fused")


@pytest.mark.slow
def test_empty_heads_are_left_alone():
    def fn(q, k, v, extra):
        scores = jnp.einsum("bqhd,bkhd->bhqk", q[..., :0], k[..., :0])
        return attention.mix(jax.nn.softmax(scores + extra["bias"]), v)

    with in_tiles():
        assert agree(fn, arguments(8)) == ["not fused: its heads are empty"]


@pytest.mark.slow
def test_a_refusal_gives_the_least_budget_though_keeping_scores_seemed_to_fit():
    def step(q, k, v, _, data, wide):
        return attention.causal_by_where(q, k, v, data), jnp.sort(wide).sum()

    args = *arguments(64), jnp.ones(2**21)
    with pytest.raises(ag.MemoryBudgetError) as refusal:
        ag.compile(step, memory_budget=bytes_of(args) + 2**23 - 4096).explain(*args)
    least = ag.compile(step, memory_budget="min").explain(*args).peak_bytes
    assert refusal.value.minimum_bytes == least
    assert ag.compile(step, memory_budget=least).explain(*args).peak_bytes <= least
