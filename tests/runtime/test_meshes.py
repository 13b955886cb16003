"""The rest of the compiler, on a mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import anfgrad as ag
from benchmarks import workloads
from tests.support.meshes import (
    OPTIMIZER,
    assert_close,
    mesh_of,
    model_and_reference,
    on_mesh,
    train,
    train_with_jax,
    training_step,
)

X = np.random.default_rng(0).normal(size=(8, 16)).astype(np.float32)
W = jnp.asarray(np.random.default_rng(1).normal(size=(16, 16)) / 4, jnp.float32)


def sharded(fn, strategy, batch_argnums=0, **options):
    parallel = ag.Parallel(mesh_of(4), strategy, batch_argnums=batch_argnums)
    return ag.compile(fn, parallel=parallel, **options)


def test_budget_holds_on_each_device_with_shared_executables():
    def loss(weights, x):
        for up, down in weights:
            x = x + jnp.tanh(jnp.tanh(x @ up) @ down)
        return (x**2).mean()

    weights, x = np.split(np.random.default_rng(0).normal(size=(16 + 32, 64, 64)) / 8, [16])
    weights = [tuple(pair) for pair in weights.astype(np.float32).reshape(8, 2, 64, 64)]
    model = workloads.Workload(loss, weights, x.astype(np.float32).reshape(-1, 64))
    args = model.params, OPTIMIZER.init(model.params), model.batch
    free = on_mesh(model.loss, mesh_of(4), "fsdp").explain(*args)
    budget = int(0.8 * free.peak_bytes)
    step = on_mesh(model.loss, mesh_of(4), "fsdp", memory_budget=budget)
    assert step.explain(*args).peak_bytes <= budget
    assert free.executables > 1
    assert_close(train(step, model, 2), train_with_jax(model, 2))


@pytest.mark.parametrize("strategy", ["data", "fsdp", "tensor"])
def test_parameters_branches_loops_and_one_print(strategy, capsys):
    def make(printer):
        w, steps = ag.Parameter(W), ag.Parameter(0)
        optimizer = ag.Optimizer(optax.sgd(0.1, momentum=0.9), [w])

        def loss(x):
            y = jnp.tanh(x @ w.value)
            while jnp.abs(y).mean() > 0.2:
                y = 0.5 * y @ w.value
            return y.sum() if steps.value % 2 else (y**2).sum()

        def step(x):
            value, grads = ag.value_and_grad(loss, None, weights=[w])(x)
            optimizer.update(grads)
            steps.assign_add(1)
            printer("step", steps.value)
            return value

        return step, w

    (step, w), (plain, expected) = make(ag.print), make(lambda *_: None)
    step, plain = sharded(step, strategy), ag.compile(plain)
    peek = ag.compile(lambda: w.value.sum())
    peek()
    assert_close([step(X) for _ in range(3)], [plain(X) for _ in range(3)])
    jax.effects_barrier()
    assert capsys.readouterr().out == "step 1\nstep 2\nstep 3\n"
    assert_close([w.value, peek()], [expected.value, expected.value.sum()])
    assert w.value.sharding.is_fully_replicated == (strategy != "fsdp")


def test_nnx_batch_statistics_are_global_and_dropout_matches():
    def run(compile, grad):
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(16, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        model = nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs))
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

        @compile
        def step(model, optimizer, x):
            optimizer.update(model, grad(lambda model: jnp.sin(model(x)).sum())(model))

        for _ in range(2):
            step(model, optimizer, X)
        return nnx.state(model, (nnx.Param, nnx.BatchStat))

    assert_close(run(lambda step: sharded(step, "fsdp", 2), ag.grad), run(nnx.jit, nnx.grad))


def test_captured_arrays_static_arguments_and_padding():
    def mean(x, power, mask):
        return jnp.where(mask[:, None], (x @ W) ** power, 0).sum() / mask.sum()

    f = sharded(mean, "fsdp", static_argnums=1, pad=ag.Pad({"x": 0}, sizes=[8]))
    assert_close(f(X[:5], 2), ((X[:5] @ W) ** 2).sum() / 5)


def test_sink_runs_on_the_steps_mesh():
    def step(w, x):
        value, grad = ag.value_and_grad(lambda w: jnp.tanh(x @ w).sum())(w)
        return w - 0.01 * grad, value

    xs = np.stack([X, 2 * X, 3 * X])
    found = ag.sink(sharded(step, "fsdp", 1), W, xs)
    assert_close(found, lax.scan(step, W, xs))
    assert len(found[0].devices()) == 4


def test_explicit_mesh_gives_results_on_itself_where_the_caller_uses_it():
    (model, reference), mesh = model_and_reference("mlp"), mesh_of(4, explicit=True)
    step, loss = on_mesh(model.loss, mesh, "fsdp"), jax.jit(model.loss)
    params, _ = train(step, model)
    assert_close(loss(params, model.batch), loss(reference[0], model.batch))
    with jax.set_mesh(mesh):
        found = train(step, model)
        assert_close(found[1][1] + 1, np.asarray(reference[1][1]) + 1)
    assert found[0][0]["w"].sharding.mesh == mesh
    assert_close(found, reference)


def test_shardings_given_as_options_and_within_the_step():
    def f(w, x):
        return lax.with_sharding_constraint(x @ w, P(None, "a")), 2 * w

    step = sharded(f, "data", 1, in_shardings=(P("a"), None), out_shardings=(P(), None))
    y, doubled = step(W, X)
    assert_close((y, doubled), (X @ W, 2 * W))
    assert y.sharding.is_fully_replicated
    assert doubled.sharding.spec == P("a")


@pytest.mark.parametrize("explicit", [False, True])
def test_without_parallel_shard_map_and_its_collectives_are_differentiated(explicit):
    mesh = mesh_of(4, explicit=explicit)

    def local(w, x):
        y = jnp.tanh(x @ lax.all_gather(w, "a", tiled=True))
        y = y * lax.ppermute(y, "a", [(i, (i + 1) % 4) for i in range(4)])
        return lax.psum((y**2).sum(), "a")

    outer = jax.shard_map(local, mesh=mesh, in_specs=P("a"), out_specs=P())

    def inner(grad):
        return jax.shard_map(grad(local), mesh=mesh, in_specs=P("a"), out_specs=P("a"))

    w, x = jax.device_put((W, X), NamedSharding(mesh, P("a")))
    with jax.set_mesh(mesh):
        expected = jax.jit(jax.grad(outer))(w, x)
        for found in (ag.compile(ag.grad(outer))(w, x), ag.compile(inner(ag.grad))(w, x)):
            assert_close(found, expected)
            assert found.sharding.is_equivalent_to(w.sharding, 2)


@pytest.mark.parametrize("explicit", [False, True])
def test_without_parallel_sharded_arguments_train(explicit):
    (model, reference), mesh = model_and_reference("mlp"), mesh_of(4, explicit=explicit)
    model = model._replace(
        params=jax.device_put(model.params, NamedSharding(mesh, P())),
        batch=jax.device_put(model.batch, NamedSharding(mesh, P("a"))),
    )

    with jax.set_mesh(mesh):
        assert_close(train(ag.compile(training_step(model.loss)), model), reference)


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        ("zero3", "no strategy 'zero3'.*fsdp"),
        ({"model": "data"}, "no axis 'model'. Its axes are 'a', 'b'"),
        ({"a": "data"}, "axis 'b' has no strategy"),
    ],
)
def test_unknown_strategy_or_axis_is_refused(strategy, message):
    with pytest.raises(ag.CompileError, match=f"test_meshes.py:.*{message}"):
        ag.Parallel(mesh_of(2, 2), strategy, batch_argnums=0)


@pytest.mark.parametrize("option", ["in_shardings", "out_shardings"])
def test_a_sharding_over_an_unknown_axis_is_refused(option):
    with pytest.raises(ag.CompileError, match="test_meshes.py:.*no axis 'z'.*Its axes are 'a'"):
        sharded(lambda x: 2 * x, "data", 0, **{option: P(None, ("a", "z"))})(X)


@pytest.mark.parametrize(
    "option", [{"batch_argnums": None}, {"batch_argnums": "x"}, {"batch_axis": (0, 1)}]
)
def test_batch_that_is_not_given_by_numbers_is_refused(option):
    with pytest.raises(ag.CompileError, match=f"test_meshes.py:.*`{next(iter(option))}` is"):
        ag.Parallel(mesh_of(4), **{"batch_argnums": 0, **option})


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"in_shardings": (P(None, "a"), None)}, r"`w` has shape \(16, 3\).* \(1, 4\) parts"),
        ({"in_shardings": (P(None, None, "a"), None)}, r"`w` has shape \(16, 3\)"),
        ({"out_shardings": P(None, "a")}, r"a result has shape \(8, 3\)"),
    ],
)
def test_users_sharding_that_does_not_fit_is_refused(option, message):
    with pytest.raises(ag.CompileError, match=f"test_meshes.py:.*{message}"):
        sharded(lambda w, x: x @ w, "fsdp", 1, **option)(X.T[:, :3], X)


def test_empty_weight_has_an_empty_gradient():
    gradient = ag.grad(lambda w, x: jnp.sin(x[:, :0] @ w).sum())
    assert sharded(gradient, "fsdp", 1)(X[:0], X).shape == (0, 16)


@pytest.mark.parametrize("strategy", ["data", "auto"])
def test_batch_that_does_not_divide_is_refused_and_the_step_still_works(strategy):
    f = sharded(lambda batch: (batch["x"] @ W).sum(), strategy)
    with pytest.raises(ag.CompileError, match=r"`batch\['x'\]` has 6 examples.* 4 devices"):
        f({"x": X[:6]})
    assert_close(f({"x": X}), (X @ W).sum())


def test_mesh_with_no_room_for_the_weights_is_refused_with_a_budget_that_works():
    model, reference = model_and_reference("mlp")
    with pytest.raises(ag.MemoryBudgetError, match='no room for the weights.*"fsdp"') as refusal:
        train(on_mesh(model.loss, mesh_of(4), "data", memory_budget="4KiB"), model)
    step = on_mesh(model.loss, mesh_of(4), "data", memory_budget=refusal.value.minimum_bytes)
    assert_close(train(step, model), reference)


def test_cpu_devices_never_run_ahead_of_each_other():
    """Launches that queue up can take all of XLA's threads, and then deadlock in a collective."""
    model = workloads.gpt(layers=3, width=64, heads=4, length=64, batch=8, vocab=40)
    step = on_mesh(model.loss, mesh_of(4), "fsdp")
    args = model.params, OPTIMIZER.init(model.params), model.batch
    report = step.explain(*args)
    assert report.executables > 1
    args = jax.block_until_ready(jax.device_put(args, report.in_shardings))
    for _ in range(3):
        assert all(result.is_ready() for result in jax.tree.leaves(step(*args)))
