"""`ag.Pad(..., mask=None)`: unchanged code, any length, and the unpadded results."""

import logging
import pickle
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import anfgrad as ag
from anfgrad.dispatch import padded
from benchmarks.varying import pads
from benchmarks.varying_models import MODELS
from tests.support import meshes, varying
from tests.support.api import counted, xla_compilations
from tests.support.budgets import layer, layers

RANDOM = np.random.default_rng(0)
ROWS = ag.Pad({"x": 0}, 8, mask=None)


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def centred(x):
    return x - x.mean(0), x[-1] * x.shape[0], x[1:] - x[:-1]


def test_one_trace_serves_every_bucket_and_results_are_cut_back():
    step, traces = counted(centred, pad=ROWS)
    with xla_compilations() as compilations:
        for rows in (3, 8, 1, 13, 16, 20, 5):
            varying.check(step, centred, floats(rows, 2))
    assert (len(traces), len(compilations)) == (1, 3)


@pytest.mark.parametrize("place", [np.asarray, jax.device_put])
def test_a_new_length_compiles_nothing(place, caplog):
    step = ag.compile(centred, pad=ROWS)
    step(place(floats(3, 2)))
    with jax.log_compiles():
        assert step(place(floats(6, 2)))[2].shape == (5, 2)
    assert "Compiling" not in caplog.text


def test_two_axes_one_of_them_twice():
    def f(batch, weights):
        return batch["edges"] @ batch["nodes"] / weights.sum() * weights

    axes = {"batch": {"edges": (0, 1), "nodes": 0}}, {"batch": {"edges": None, "nodes": -1}}
    pad = [ag.Pad(axes[0], 8, mask=None), ag.Pad(axes[1] | {"weights": 0}, 4, mask=None)]
    step = ag.compile(f, pad=pad, max_compilations=1)
    for n, m in [(5, 3), (8, 1), (2, 4)]:
        varying.check(step, f, {"edges": floats(n, n), "nodes": floats(n, m)}, floats(m) + 4)


def test_beside_an_axis_with_a_mask():
    pad = [ROWS, ag.Pad({"x": 1}, 4, results=1)]
    step = ag.compile(lambda x, mask: x - x.mean(where=mask), pad=pad)
    varying.check(step, lambda x: x - x.mean(), floats(5, 3))


@pytest.mark.parametrize(
    ("pad", "message"),
    [
        (lambda: ag.Pad({"x": 0, "y": 0}, mask=None), "length 3 in `x` and 4 in `y`"),
        (lambda: [ROWS, ag.Pad({"x": -1}, mask=None)], "two ag.Pads name axis 0 of `x`"),
        (lambda: ag.Pad({"x": 0}, mask=None, results=0), "Leave it out"),
        (lambda: ag.Pad({"x": 0}, [2], mask=None), "largest size is 2"),
    ],
)
def test_misuse_names_its_cause(pad, message):
    with pytest.raises(ag.CompileError, match=message):
        ag.compile(lambda x, y: x.sum() + y.sum(), pad=pad())(floats(3), floats(4))


def test_a_mesh_that_spans_processes_is_refused(monkeypatch):
    monkeypatch.setattr(padded, "process_count", lambda _: 2)
    parallel = ag.Parallel(meshes.mesh_of(4), "data", batch_argnums=0)
    with pytest.raises(ag.CompileError, match="spans processes"):
        ag.compile(centred, pad=ROWS, parallel=parallel)


def test_the_user_s_own_error_is_raised_as_it_would_be(caplog):
    with pytest.raises(TypeError, match=r"\(3,\) and \(2,\)"):
        ag.compile(lambda x: x @ jnp.ones(2), pad=ROWS)(floats(3))
    assert not caplog.records


def branches(x):
    return x.sum() if x.shape[0] > 5 else x.max()


def is_six(x):
    return x.sum() if x.shape == (6,) else x.max()


def is_odd(x):
    return x.sum() if x.shape[0] % 2 else x.max()


def looks_up(x):
    return {6: 2.0}.get(x.shape[0], 1.0) * x


def writes(x):
    return x * {"6": 2.0}.get(f"{x.shape[0]}", 1.0)


def loops(x):
    return sum(x[i] * i for i in range(x.shape[0]))


def transforms(x):
    return jnp.fft.fft(x)


def calls_back(x):
    return jax.pure_callback(np.sum, jax.ShapeDtypeStruct((), x.dtype), x)


def draws_otherwise(x):
    return x + jax.random.normal(jax.random.key(0, impl="rbg"), x.shape)


def compares_arrays(x):
    return jnp.array_equal(0 * x, jnp.zeros(6))


def asks_its_type(x):
    return x * (2 if type(x.shape[0]) is int else 3)


def test_an_error_that_only_a_symbol_raises_is_not_swallowed():
    def pairs(x):
        try:
            return x.reshape(-1, 2).sum(0)
        except Exception:
            return x.sum()

    varying.check(ag.compile(pairs, pad=ROWS), pairs, floats(6))


def test_a_fraction_of_a_length_rounds_as_python_s_does():
    def counts(x):
        n = len(x)
        return jnp.ceil(n / 7), (jnp.arange(n) < 0.6 * n).sum(), jnp.floor(n * 0.7), 7 / n

    step = ag.compile(counts, pad=ag.Pad({"x": 0}, 64, mask=None), max_compilations=1)
    for n in (10, 21, 25, 30, 49):
        found = step(floats(n))
        varying.assert_same(found, jax.jit(counts)(floats(n)), tolerance=1e-7)
        assert found[3].weak_type


def test_a_length_that_is_stored_outside_is_refused():
    model = SimpleNamespace(first=None)

    def f(x):
        if model.first is None:
            model.first = x.shape[0]
        return x.sum() / model.first

    with pytest.raises(ag.CompileError, match="stores a length that varies in `model.first`"):
        ag.compile(f, pad=ROWS)(floats(3))


@pytest.mark.parametrize("mask", [None, "mask"])
def test_an_nnx_object_beside_the_padded_arrays_is_updated(mask):
    def count(batch, mask=None):
        batch["steps"][...] += 1

    step = ag.compile(count, pad=ag.Pad({"batch": 0}, 8, mask=mask))
    steps = nnx.Variable(jnp.zeros((), int))
    for rows in (3, 8):
        step({"x": floats(rows), "steps": steps})
    assert steps[...] == 2


def test_an_optional_argument_and_an_axis_within_an_object():
    step = ag.compile(lambda w, x=None: w if x is None else w * x[...].mean(), pad=ROWS)
    assert (step(2.0), step(2.0, np.full(3, 4.0))) == (2, 8)
    with pytest.raises(ag.CompileError, match="within an NNX object"):
        step(2.0, nnx.Variable(jnp.ones(3)))


@pytest.mark.parametrize(("axis", "sizes"), [(1, 8), (0, [6, 10])])
def test_shardings_are_kept(axis, sizes):
    rows, pad = (
        jax.NamedSharding(meshes.mesh_of(4), jax.P("a")),
        ag.Pad({"x": axis}, sizes, mask=None),
    )
    step = ag.compile(lambda x: x - x.mean(), pad=pad, in_shardings=rows, out_shardings=rows)
    found = step(x := floats(4, 5))
    varying.assert_same(found, x - x.mean())
    assert found.sharding == rows


@pytest.mark.parametrize(
    "fn",
    [
        compares_arrays,
        asks_its_type,
        branches,
        is_six,
        is_odd,
        looks_up,
        writes,
        loops,
        transforms,
        calls_back,
        draws_otherwise,
    ],
)
def test_what_cannot_be_masked_takes_exact_shapes_and_is_logged_once(fn, caplog):
    step = ag.compile(fn, pad=ROWS)
    for rows in (5, 6, 5, 6):
        varying.check(step, fn, floats(rows))
    (record,) = [record for record in caplog.records if record.levelno == logging.WARNING]
    line = f"test_padded.py:{fn.__code__.co_firstlineno + 1}"
    assert line in record.getMessage() and "exact shapes" in record.getMessage()
    assert re.search(f"exact shapes\n.*{line}", str(step.explain(floats(6))))


def test_a_length_that_would_overflow_or_leak_takes_exact_shapes():
    scaled = ag.compile(lambda x: x * (x.shape[0] * 10**9 / 7), pad=ROWS)
    varying.check(scaled, lambda x: x * (5e9 / 7), floats(5))
    named = ag.compile(lambda x: SimpleNamespace(shape=x.shape), pad=ROWS)
    assert repr(named(floats(5)).shape) == "(5,)"


def test_a_search_for_nans_is_not_led_to_the_padding():
    def f(w, x):
        return jnp.log(x @ w).sum()

    args = np.ones(2, np.float32), np.ones((3, 2), np.float32)
    with jax.debug_nans():
        varying.check(ag.compile(ag.grad(f), pad=ROWS), jax.grad(f), *args)
    varying.check(ag.compile(ag.grad(f), pad=ROWS, find_nans=True), jax.grad(f), *args)


def test_marks_static_arguments_and_donation():
    def loss(system, w, x, depth):
        block = lambda x: jnp.tanh(x @ w) - x.mean(0)
        for mark in [ag.cell, ag.recompute, ag.no_recompute][:depth]:
            x = (mark(block) if system is ag else block)(x)
        return (x**2).sum()

    def step(w, x, depth, system=ag):
        return w - system.grad(loss, 1)(system, w, x, depth), x + 1

    compiled = ag.compile(step, pad=ROWS, static_argnames="depth", donate_argnums=(0, 1))
    for rows, depth in [(5, 3), (8, 3), (5, 1)]:
        w, x = floats(2, 2), floats(rows, 2)
        found = compiled(given := jnp.asarray(w.copy()), jnp.asarray(x.copy()), depth)
        varying.assert_same(found, step(w, x, depth, jax))
        assert given.is_deleted() and varying.is_masked(compiled, w, x, depth)


def test_a_branch_that_a_bucket_settles_is_traced_for_that_bucket(caplog):
    step = ag.compile(branches, pad=ag.Pad({"x": 0}, [5, 10], mask=None), max_compilations=2)
    for rows in (2, 5, 6, 9):
        varying.check(step, branches, floats(rows))
    assert caplog.text.count("traced again for each size") == 1


def test_only_the_lengths_too_short_for_a_trace_are_exact():
    def ramp(x):
        return x * jnp.linspace(0, 1, x.shape[0])

    step = ag.compile(ramp, pad=ROWS)
    for rows in (1, 2, 7, 0):
        varying.check(step, ramp, floats(rows))
    assert [varying.is_masked(step, floats(rows)) for rows in (1, 2, 7)] == [False, True, True]


def test_state_and_prints_see_only_real_entries(capsys):
    total = ag.Parameter(jnp.zeros(()))

    @ag.compile(pad=ROWS)
    def step(x, seen):
        total.value += x.sum()
        seen.value += len(x)
        ag.print(x, x.shape)
        lax.scan(lambda _, row: (None, ag.print(row)), None, x)

    seen = ag.Parameter(jnp.zeros((), int))
    with varying.poisoned():
        step(np.array([1.0, 2.0]), seen)
        step(np.array([4.0]), seen)
    jax.effects_barrier()
    assert (total.value, seen.value) == (7, 3)
    assert capsys.readouterr().out == "[1. 2.] (2,)\n1.0\n2.0\n[4.] (1,)\n4.0\n"


def test_python_control_flow_and_a_closure_that_changes():
    limit = [10.0]

    def grow(x):
        while (x**2).mean() < limit[0]:
            x = 2 * x if x.max() > 1 else 3 * x
        return x.sum()

    step = ag.compile(ag.grad(grow), pad=ROWS)
    for rows, limit[0] in [(3, 10.0), (11, 10.0), (3, 500.0), (11, 500.0)]:
        varying.check(step, jax.grad(grow), floats(rows))


def test_nnx_statistics_dropout_and_a_new_variable():
    class Net(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.linear, self.norm = nnx.Linear(3, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
            self.dropout = nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x):
            return self.dropout(self.norm(self.linear(x)))

    def step_by(system):
        def step(net, optimizer, x):
            optimizer.update(net, system.grad(lambda net: jnp.sin(net(x)).mean())(net))
            return nnx.Variable(x * 2)

        return step

    ours, theirs = ((net := Net(), nnx.Optimizer(net, optax.sgd(0.1), wrt=nnx.Param)) for _ in "ab")
    step = ag.compile(step_by(ag), pad=ROWS, max_compilations=1)
    for x in (floats(5, 3), floats(7, 3)):
        with varying.poisoned():
            varying.assert_same(step(*ours, x)[...], nnx.jit(step_by(nnx))(*theirs, x)[...])
    varying.assert_same(
        *(nnx.state(net, nnx.Any(nnx.Param, nnx.BatchStat)) for net, _ in (ours, theirs))
    )


def test_explain_lists_the_axes_and_the_masks():
    text = str(ag.compile(centred, pad=ROWS).explain(jax.ShapeDtypeStruct((11, 2), "float32")))
    assert re.search(r"axis 0 of `x` +length 11 +padded to 16 +serves 9 to 16", text)
    assert re.search(
        rf"Masked.*\n +sum +test_padded.py:{centred.__code__.co_firstlineno + 1}", text
    )


def test_ahead_of_time_under_transforms_and_pickled():
    step, x = ag.compile(centred, pad=ROWS), floats(5, 2)
    lowered = step.lower(x)
    assert lowered.out_info[2].shape == step.eval_shape(x)[2].shape == (4, 2)
    varying.check(lowered.compile(), centred, floats(7, 2))
    varying.assert_same(jax.jit(step)(x), centred(x))
    varying.check(pickle.loads(pickle.dumps(step)), centred, x)


def test_the_warning_gives_the_pad_to_write(caplog):
    def f(w, batch, tokens):
        return w * batch["x"].sum() * batch["y"].sum() + tokens.sum()

    def call(step, n):
        return step(1.0, {"x": np.ones((2, n)), "y": np.ones(2)}, np.ones((n, 20 - n)))

    step = ag.compile(f)
    for n in range(1, 10):
        call(step, n)
    written = re.search(r"ag.compile\(pad=(.*)\)\.", caplog.text)[1]
    assert written == (
        '[ag.Pad({"batch": {"x": 1, "y": None}, "tokens": 0}, mask=None), '
        'ag.Pad({"tokens": 1}, mask=None)]'
    )
    assert call(ag.compile(f, pad=eval(written)), 7) == 14 * 2 + 7 * 13


@pytest.mark.slow
@pytest.mark.parametrize("system", [ag, jax])
def test_a_budget_holds_for_every_bucket(system):
    def loss(weights, x):
        for w in weights:
            x = layer(w, x)
        return (x**2).mean()

    gradient, weights, pad = system.grad(loss), layers(6), ag.Pad({"x": 0}, mask=None)
    budget = ag.compile(gradient, pad=pad).explain(weights, floats(1000, 8)).peak_bytes // 2
    step = ag.compile(gradient, pad=pad, memory_budget=budget)
    for x in (floats(1000, 8), floats(1500, 8)):
        varying.check(step, jax.grad(loss), weights, x)
        assert step.explain(weights, x).peak_bytes <= budget and varying.is_masked(step, weights, x)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 4])
def test_dropout_is_drawn_in_slices_as_it_is_at_a_fixed_shape(devices):
    def loss(weights, x):
        for i, w in enumerate(weights):
            x = layer(w, x) * jax.random.bernoulli(jax.random.key(i), 0.9, x.shape)
        return (x**2).mean()

    parallel = ag.Parallel(meshes.mesh_of(4), "data", batch_argnums=1) if devices > 1 else None
    fixed, step = (
        ag.compile(ag.grad(loss), pad=pad, memory_budget="min", parallel=parallel)
        for pad in (None, ag.Pad({"x": 1}, mask=None))
    )
    weights, x = layers(3), floats(8, 400, 8)
    varying.check(step, jax.grad(loss), weights, x)
    assert varying.is_masked(step, weights, x)
    if devices == 1:  # On a mesh of CPUs, JAX's own hash is a loop with much scratch space.
        least = fixed.explain(weights, floats(8, 512, 8)).peak_bytes
        assert step.explain(weights, x).peak_bytes < 1.3 * least


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["data", "fsdp", "tensor"])
@pytest.mark.parametrize("name", ["gpt", "resnet"])
def test_a_ragged_batch_on_a_mesh(name, strategy):
    workload, pad = meshes.MODELS[name](), ag.Pad({"batch": 0}, [2, 7, 8], mask=None)
    step = meshes.on_mesh(workload.loss, meshes.mesh_of(4), strategy, pad=pad)
    reference = jax.jit(meshes.training_step(workload.loss, grad=jax.value_and_grad))
    state = meshes.OPTIMIZER.init(workload.params)
    for rows in (7, 5, 2):
        batch = jax.tree.map(lambda x: np.asarray(x)[:rows], workload.batch)
        varying.check(step, reference, workload.params, state, batch)
        assert varying.is_masked(step, workload.params, state, batch)


TINY_LLAMA = {"vocab": 32, "width": 16, "layers": 2, "heads": 2, "kv_heads": 1, "hidden": 24}
SMALL = [
    ("llama", {"recipe": "float32+attention_dropout", **TINY_LLAMA}),
    ("llama", {"recipe": "float32+scan+remat+accumulate+library_attention", **TINY_LLAMA}),
    ("convnet", {"width": 4, "image": 8}),
    ("lstm", {"width": 8, "batch": 3, "features": 4}),
    ("graph_net", {"width": 8}),
]


@pytest.mark.slow
@pytest.mark.parametrize("system", [ag, jax])
@pytest.mark.parametrize(("name", "sizes"), SMALL)
def test_models_train_as_they_do_unpadded(name, sizes, system):
    model, rng = MODELS[name](**sizes), np.random.default_rng(0)
    step, traces = counted(model.step_with(system.value_and_grad), pad=pads(model))
    reference, ours = jax.jit(model.step_with(jax.value_and_grad)), model.state
    theirs = ours
    for batch in (model.batch(rng, size) for size in (11, 14, 6)):
        with varying.poisoned():
            ours, loss = step(ours, batch)
        theirs, expected = reference(theirs, batch)
        varying.assert_same((ours, loss), (theirs, expected))
    assert len(traces) == 1 and varying.is_masked(step, ours, batch)
