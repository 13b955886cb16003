"""Each strategy against one device under jax.jit, and what it stores and sends."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import anfgrad as ag
from benchmarks import workloads
from benchmarks.parallel import LARGE_GPT
from tests.support.api import xla_compilations
from tests.support.meshes import (
    OPTIMIZER,
    assert_close,
    bytes_on_one_device,
    mesh_of,
    model_and_reference,
    on_mesh,
    train,
)

pytestmark = pytest.mark.slow


@functools.cache
def shared_step(name, shape, *roles):
    parallel = {
        "batch_axis": int(name == "lstm"),
        "bucket_bytes": 2**10 if name == "mlp" else 2**14,
    }
    loss = model_and_reference(name)[0].loss
    return on_mesh(loss, mesh_of(*shape), dict(zip("ab", roles)), parallel=parallel)


def explained(step, model, optimizer=OPTIMIZER):
    return step.explain(model.params, optimizer.init(model.params), model.batch)


@pytest.mark.parametrize(
    ("name", "shape", "roles"),
    [
        ("gpt", (4,), "data"),
        ("gpt", (8,), "fsdp"),
        ("gpt", (2, 4), "fsdp tensor"),
        ("resnet", (4,), "data"),
        ("lstm", (4,), "fsdp"),
        ("mlp", (4,), "tensor"),
        ("mlp", (8,), "auto"),
        ("mlp", (2, 4), "data fsdp"),
        ("mlp", (2, 2), "tensor data"),
    ],
)
def test_ten_steps_match_one_device(name, shape, roles):
    model, reference = model_and_reference(name)
    assert_close(train(shared_step(name, shape, *roles.split()), model), reference)


def test_fsdp_holds_an_eighth_and_its_next_call_neither_moves_nor_compiles():
    model, adam = workloads.mlp((16, 32, 8)), optax.adam(1e-3)
    step = on_mesh(model.loss, mesh_of(8), "fsdp", adam, donate_argnums=(0, 1))
    first = model.params, adam.init(model.params)
    whole = bytes_on_one_device(first)
    shardings = step.explain(*first, model.batch).in_shardings
    batch = jax.device_put(model.batch, shardings[2])
    *state, _ = step(*first, batch)
    assert bytes_on_one_device(state) <= whole / 6
    assert jax.tree.map(lambda x: x.sharding, state) == list(shardings[:2])
    with xla_compilations() as compiled, jax.transfer_guard("disallow_explicit"):
        step(*state, batch)
    assert not compiled
    assert state[0][0]["w"].is_deleted()


def test_weight_that_does_not_divide_stays_replicated():
    weights = [np.ones(shape, np.float32) for shape in itertools.pairwise((7, 16, 9, 3))]
    step = ag.compile(
        lambda weights, x: functools.reduce(jnp.matmul, weights, x),
        parallel=ag.Parallel(mesh_of(4), "fsdp", batch_argnums=1),
    )
    report = step.explain(weights, np.ones((8, 7), np.float32))
    specs = [sharding.spec for sharding in report.in_shardings[0]]
    assert specs == [P(None, "a"), P("a"), P()]


def test_tensor_splits_heads_and_hidden_units_and_not_the_residual_stream():
    step, (model, _) = shared_step("gpt", (2, 4), "fsdp", "tensor"), model_and_reference("gpt")
    block = explained(step, model).in_shardings[0]["blocks"][1]
    specs = {name: block[name]["w"].spec for name in ("qkv", "out", "up", "down")}
    assert specs == {"qkv": P("a", "b"), "out": P("b", "a"), "up": P("a", "b"), "down": P("b", "a")}


def test_auto_replicates_what_fits_and_shards_what_does_not():
    model, adam = workloads.mlp(sizes=(256, 256, 256, 8), batch=2048), optax.adam(1e-3)

    def report(budget):
        step = on_mesh(model.loss, mesh_of(8), "auto", adam, memory_budget=budget)
        return explained(step, model, adam)

    assert report(None).distribution.strategy == {"a": "data"}
    tight = report("3MiB")
    assert tight.distribution.strategy == {"a": "fsdp"}
    assert tight.peak_bytes <= 3 * 2**20
    assert re.search(r"fsdp over 'a'.*each device holds.*communicates", str(tight), re.DOTALL)


def test_users_sharding_is_kept_and_the_optimizer_state_follows_it():
    (model, reference), mesh = model_and_reference("mlp"), mesh_of(4)
    step = shared_step("mlp", (4,), "data")
    assert explained(step, model).in_shardings[0][1]["w"].is_fully_replicated
    theirs = NamedSharding(mesh, P(None, "a"))
    params = jax.tree.map(lambda x: x, model.params)
    params[1]["w"] = jax.device_put(params[1]["w"], theirs)
    new, state, _ = step(params, OPTIMIZER.init(model.params), model.batch)
    assert new[1]["w"].sharding == state[1][0].trace[1]["w"].sharding == theirs
    assert_close(train(step, model._replace(params=params)), reference)


def test_data_parallelism_sends_each_gradient_once():
    model, _ = model_and_reference("mlp")
    report = explained(shared_step("mlp", (4,), "data"), model)
    weights = bytes_on_one_device(model.params)
    assert report.distribution.communicated_bytes == pytest.approx(2 * weights, rel=0.01)


def test_accumulated_gradients_are_sent_once_and_not_for_each_microbatch():
    def step(w, xs):
        def add(total, x):
            return total + ag.grad(lambda w: jnp.tanh(x @ w).sum())(w), None

        return w - 0.01 * jax.lax.scan(add, jnp.zeros_like(w), xs)[0]

    w, xs = jnp.eye(32), jax.random.normal(jax.random.key(0), (5, 8, 32))
    sharded = ag.compile(
        step, parallel=ag.Parallel(mesh_of(4), "data", batch_argnums=1, batch_axis=1)
    )
    assert_close(sharded(w, xs), w - 0.01 * jax.grad(lambda w: jnp.tanh(xs @ w).sum())(w))
    assert sharded.explain(w, xs).distribution.communicated_bytes == 2 * w.nbytes


def reductions(lowered):
    """The elements of each explicit all-reduce, and "dot" for each matmul, in program order."""
    (text,) = [call.args[0].as_text() for call in lowered]
    found = re.findall(
        r"stablehlo\.(?:(dot)_general|all_reduce.*?\}\) : \(tensor<(\d+)x)", text, re.S
    )
    return [dot or int(size) for dot, size in found]


def test_buckets_follow_the_backward_pass_and_start_before_it_ends():
    sizes = (8, 16, 32, 64, 4)
    model = workloads.mlp(sizes)
    parallel = ag.Parallel(mesh_of(4), "data", batch_argnums=1, bucket_bytes=4 * 2500)
    with xla_compilations() as lowered:
        ag.compile(ag.value_and_grad(model.loss), parallel=parallel).explain(
            model.params, model.batch
        )
    order = reductions(lowered)
    layers = [a * b + b for a, b in itertools.pairwise(sizes)]
    buckets = [entry for entry in order if entry != "dot"]
    assert sum(buckets) == sum(layers) + 1  # And the loss.
    assert len(buckets) == 2
    assert layers[3] + layers[2] <= buckets[0] <= 2500
    assert "dot" in order[order.index(buckets[0]) :]


def test_model_larger_than_a_device_is_planned_from_shapes():
    loss, params, batch = workloads.shapes_of(functools.partial(LARGE_GPT, layers=1))
    adam = optax.adam(1e-3)
    step = on_mesh(loss, mesh_of(8), "auto", adam, memory_budget="4 GB", donate_argnums=(0, 1))
    report = step.explain(params, jax.eval_shape(adam.init, params), batch)
    assert report.peak_bytes <= 4e9
    assert not report.in_shardings[0]["tokens"].is_fully_replicated


def test_fsdp_splits_the_first_long_axis_and_a_cpu_takes_small_buckets():
    shapes = [(512, 1024), (1024, 512), (4, 512, 512)]
    params = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    loss = lambda w, x: jnp.tanh(jnp.tanh(x @ w[0]) @ w[1] @ w[2][0] @ w[2][3]).sum()
    step = ag.compile(ag.grad(loss), parallel=ag.Parallel(mesh_of(4), "fsdp", batch_argnums=1))
    report = step.explain(params, jax.ShapeDtypeStruct((8, 512), np.float32))
    assert [s.spec for s in report.in_shardings[0]] == [P("a"), P("a"), P(None, "a")]
    assert len(report.distribution.buckets) > 1 and max(report.distribution.buckets) <= 2**22
