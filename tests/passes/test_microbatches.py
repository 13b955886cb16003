"""A batch that is split gives the unsplit step's numbers, whatever the loss does with it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import anfgrad as ag
from anfgrad.ir import ops
from anfgrad.ir.target import MatmulRates
from anfgrad.passes.recompute import problem
from benchmarks import workloads
from tests.support import attention
from tests.support.budgets import assert_fits, bytes_of, layer, layers
from tests.support.layers import (
    accelerator,
    assert_close,
    cheap_launches,
    device,
    executed,
    final_graph,
    normal,
)
from tests.support.meshes import mesh_of, on_mesh, train, train_with_jax

LENGTH = 32


def batch_of(count):
    real = np.arange(LENGTH) < np.arange(count)[:, None] * 5 % LENGTH
    return {"x": normal(1, 1, count, LENGTH, 8)[0], "real": jnp.asarray(real)}


def through(weights, x, layer=layer):
    for w in weights:
        x = layer(w, x)
    return x


def over_real_tokens(y, batch):
    return ((y**2).sum(-1) * batch["real"]).sum() / batch["real"].sum()


def contrastive(y, _):
    pooled = y.mean(1)
    return -jnp.diag(jax.nn.log_softmax(pooled @ pooled.T)).mean()


LOSSES = {
    "mean": lambda y, _: (y**2).mean(),
    "over real tokens": over_real_tokens,
    "root of a mean": lambda y, _: jnp.sqrt((y**2).mean()),
    "contrastive": contrastive,
    "worst example": lambda y, _: (y**2).mean((1, 2)).max(),
    "weighted by position": lambda y, _: ((y**2).mean((1, 2)) * jnp.arange(len(y))).sum(),
    "shifted examples": lambda y, _: (y * jnp.roll(y, 1, 0)).mean(),
}


def splits(report):
    return report._program.optimised.splits


def smallest(fn, *args, **options):
    step = ag.compile(fn, memory_budget="min", **options)
    return step(*args), step.explain(*args)


def agree(loss, *args, system=ag, tolerance=1e-4, **options):
    """The smallest plan is split, and gives JAX's value and gradient."""
    found, report = smallest(system.value_and_grad(loss, **options), *args)
    assert_close(found, jax.jit(jax.value_and_grad(loss, **options))(*args), tolerance)
    assert splits(report)
    return report


@pytest.mark.slow
@pytest.mark.parametrize("system", [ag, jax])
@pytest.mark.parametrize("name", LOSSES)
def test_any_loss_is_exact(name, system, monkeypatch):
    monkeypatch.setattr(problem, "_WORTH_SPLITTING", 0)  # Split even where little is gained.

    def loss(weights, batch):
        return LOSSES[name](through(weights, batch["x"]), batch)

    agree(loss, layers(3), batch_of(8), system=system)


@pytest.mark.parametrize("system", [ag, jax])
def test_a_loss_over_real_tokens_is_split_whole_and_repeats_no_products(system):
    def loss(weights, batch):
        return over_real_tokens(through(weights, batch["x"]), batch)

    args = layers(4), batch_of(64)
    with device(launch_seconds=1e-12, matmul_rates=MatmulRates(1e9, 1e9, 1e9)):
        plain = ag.compile(system.grad(loss)).explain(*args)
        step = lambda own: (system if own is ag else jax).grad(loss)
        report = assert_fits(step, args, share=0.15)
    (split,) = splits(report)
    count = split.window.length // split.window.size
    products = lambda report: executed(final_graph(report))["dot_general"]
    assert count > 1 and products(report) == count * products(plain)
    assert f"{count} slices of {64 // count} out of 64" in str(report)


def test_slices_need_not_divide_evenly():
    def loss(weights, x):
        return (through(weights, x) ** 2).mean()

    report = agree(loss, layers(3), normal(1, 1, 67, 3, 8)[0] * jnp.ones((1, 1, 1)))
    assert any(x.window.length % x.window.size for x in splits(report))


@pytest.mark.slow
@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_dropout_draws_the_masks_of_the_whole_batch(impl):
    def loss(weights, x, key):
        for w, own in zip(weights, jax.random.split(key, len(weights))):
            x = layer(w, x) * jax.random.bernoulli(own, 0.7, x.shape)
        return (x**2).mean()

    args = layers(3), batch_of(8)["x"], jax.random.key(0, impl=impl)
    if impl == "rbg":  # Its bits cannot be drawn in parts, so slices may not pay.
        assert_close(smallest(ag.grad(loss), *args)[0], jax.jit(jax.grad(loss))(*args), 1e-4)
    else:
        agree(loss, *args)


@pytest.mark.slow
def test_attention_s_dropout_follows_each_example_s_position():
    def loss(weights, x, key):
        for w, own in zip(weights, jax.random.split(key, len(weights))):
            scores = jnp.einsum("bqd,bkd->bqk", layer(w, x), x)
            kept = jax.nn.softmax(scores) * jax.random.bernoulli(own, 0.7, scores.shape)
            x = x + jnp.einsum("bqk,bkd->bqd", kept, x)
        return (x**2).mean()

    with attention.in_tiles():
        report = agree(loss, layers(2), batch_of(8)["x"], jax.random.key(0))
    assert executed(final_graph(report))["attention"]


@pytest.mark.slow
def test_batch_statistics_are_split_around_and_not_through():
    def loss(weights, x):
        x = through(weights[:3], x)
        x = (x - x.mean((0, 1))) * lax.rsqrt(x.var((0, 1)) + 1e-5)
        return (through(weights[3:], x) ** 3).mean()

    assert len(splits(agree(loss, layers(6), batch_of(16)["x"]))) > 1


def test_effects_happen_once():
    seen = []

    def loss(weights, x):
        x = through(weights[:3], x)
        jax.debug.callback(lambda rows: seen.append(rows.shape), x[:, 0, 0])
        value = (through(weights[3:], x) ** 2).mean()
        jax.debug.callback(lambda value: seen.append(float(value)), value)
        return value

    (value, _), report = smallest(ag.value_and_grad(loss), layers(6), batch_of(16)["x"])
    jax.effects_barrier()
    assert splits(report) and seen == [(16,), float(value)]


@pytest.mark.slow
def test_results_for_each_example_and_a_penalty_on_the_weights_come_whole():
    def loss(weights, x):
        y = through(weights, x, lambda w, x: layer(w, x * jnp.exp(w["up"][:, 0])))
        penalty = sum((w["up"] ** 2).sum() for w in weights)
        return (y**2).mean() + 0.1 * penalty, (y.mean((1, 2)), y[:, 0, 0].max())

    agree(loss, layers(3), batch_of(8)["x"], has_aux=True, argnums=(0, 1))


@pytest.mark.slow
def test_narrow_gradients_are_summed_in_float32():
    """In bfloat16, a sum of 32 equal terms of this size would be far off."""

    def loss(weights, x):
        return through(weights, x).astype(jnp.float32).sum()

    narrow = lambda tree: jax.tree.map(lambda x: x.astype(jnp.bfloat16), tree)
    args = narrow((layers(2), jnp.tile(batch_of(1)["x"], (32, 1, 1))))
    report = agree(loss, *args, tolerance=2e-2)
    loops = [n for n in final_graph(report).nodes if isinstance(n.op, ops.Scan)]
    totals = [v.type for node in loops for v in node.outputs if v.type.ndim == 2]
    assert totals and all(type.dtype == jnp.float32 for type in totals)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float16])
def test_a_gradient_is_rounded_once_and_not_for_each_slice(dtype):
    """Each slice's term would round to zero."""
    scale = 2 * float(jnp.finfo(dtype).smallest_subnormal) / 64

    def loss(weights, x):
        for w in weights:
            x = x + jnp.tanh(x @ w.astype(dtype).astype(jnp.float32))
        return scale * x.sum()

    args = [jnp.zeros((8, 8))] * 3, jnp.ones((32, 4, 8))
    found, report = smallest(ag.grad(loss), *args)
    assert splits(report) and np.all(found)
    np.testing.assert_array_equal(found, jax.grad(loss)(*args))


@pytest.mark.slow
def test_a_transformer_in_mixed_precision():
    model = workloads.gpt(layers=3, width=16, heads=2, length=32, batch=8, vocab=20)
    with attention.in_tiles():
        agree(*workloads.in_bfloat16(model), tolerance=5e-2)


@pytest.mark.slow
def test_a_float16_gradient_that_overflows_only_as_a_whole_is_still_infinite():
    def loss(weights, x):
        for w in weights:
            x = x + jnp.tanh(x @ w.astype(jnp.float16))
        return 300 * x.astype(jnp.float32).sum()

    args = [jnp.zeros((8, 8))] * 3, jnp.ones((32, 16, 8), jnp.float16)
    found, report = smallest(ag.grad(loss), *args)
    assert splits(report) and np.isinf(jax.grad(loss)(*args)[0]).all()
    assert np.isinf(found).all()


@pytest.mark.slow
def test_a_scan_over_time_is_split_along_its_examples():
    model = workloads.lstm(length=16, width=32, batch=16, features=4)
    report = agree(model.loss, model.params, model.batch)
    assert {x.window.length for x in splits(report)} == {16}


@pytest.mark.slow
def test_convolutions_run_as_launches_and_not_in_a_loop_of_xla_s():
    model = workloads.unet(widths=(8, 8), blocks=1, size=16, batch=4)
    with device(launch_seconds=1e-7):
        report = agree(model.loss, model.params, model.batch)
    graphs = {x.part.graph for x in report._program.schedule.launches()}
    loops = [n.op for g in graphs for inner in g.walk() for n in inner.nodes if n.op.name == "Scan"]
    assert not any(op.graph.name == ops.MICROBATCH for op in loops)


@pytest.mark.slow
@pytest.mark.parametrize("where", [cheap_launches, accelerator])
def test_it_composes_with_the_user_s_own_accumulation(where):
    def step(system, weights, halves):
        def add(total, x):
            grads = system.grad(lambda w: (through(w, x) ** 2).mean())(weights)
            return jax.tree.map(jnp.add, total, grads), None

        return lax.scan(add, jax.tree.map(jnp.zeros_like, weights), halves)[0]

    args = layers(3), batch_of(32)["x"].reshape(2, 16, LENGTH, 8)
    with where():
        found, report = smallest(lambda *args: step(ag, *args), *args)
    assert_close(found, step(jax, *args), 1e-4)
    assert splits(report)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["data", "fsdp"])
def test_on_a_mesh_each_device_works_on_every_slice(strategy):
    model = workloads.gpt(layers=3, width=16, heads=2, length=24, batch=32, vocab=20)
    step = on_mesh(model.loss, mesh_of(4), strategy, memory_budget="min")
    assert_close(train(step, model, 2), train_with_jax(model, 2), 1e-4)
    args = (
        model.params,
        optax.chain(optax.identity(), optax.sgd(0.1, 0.9)).init(model.params),
        model.batch,
    )
    report = step.explain(*args)
    assert splits(report) and all(x.window.groups == 4 for x in splits(report))
    unsplit = on_mesh(model.loss, mesh_of(4), strategy).explain(*args)
    assert report.peak_bytes < unsplit.peak_bytes - bytes_of(model.batch)
