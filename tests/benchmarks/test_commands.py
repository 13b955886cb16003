"""The benchmarks run, compare like with like, and do their sums right. Nothing here is timed."""

import json
import os
import sys
from concurrent.futures import Future
from contextlib import nullcontext
from functools import cache, partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from benchmarks import all as everything
from benchmarks import (
    control_flow,
    depth,
    measure,
    memory,
    parallel,
    passes,
    recipes,
    sink,
    state,
    steps,
    varying,
)
from benchmarks.command import Case, markdown, same_loss
from benchmarks.measure import MIB, Measurement, fresh_process
from benchmarks.variants import JAX_VARIANTS, JaxTrainer, anfgrad_trainer, jax_step, jax_trainer
from benchmarks.workloads import BATCH_AXIS, REFERENCE_WORKLOADS, gpt, shapes_of

pytestmark = pytest.mark.slow

TINY = {"layers": 2, "width": 16, "heads": 2, "length": 8, "batch": 2, "vocab": 32, "blocks": 1}
SMALL_LSTM = {"length": 128, "width": 32, "batch": 64}
SMALL_LSTM_OPTIONS = " ".join(f"--set {name}={size}" for name, size in SMALL_LSTM.items())
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def at_once(function, *args):
    future = Future()
    try:
        future.set_result(function(*args))
    except Exception as error:
        future.set_exception(error)
    return future


@pytest.fixture(autouse=True)
def no_processes(monkeypatch):
    """Only timings need a process for each contender, and starting one takes seconds."""
    # Workers are configured through the environment, which other tests must not inherit.
    for name in ("JAX_ENABLE_COMPILATION_CACHE", "XLA_PYTHON_CLIENT_PREALLOCATE"):
        monkeypatch.setenv(name, "false")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    here = nullcontext(SimpleNamespace(submit=at_once))
    monkeypatch.setattr(measure, "fresh_process", lambda: here)
    monkeypatch.setattr(depth, "in_fresh_process", lambda fn, *args, deadline=None: fn(*args))
    monkeypatch.setattr(varying, "in_fresh_process", lambda fn, *args: fn(*args))
    monkeypatch.setattr(measure, "SAMPLE_SECONDS", 1e-9)
    # Measuring would leave this process's allocator slow.
    monkeypatch.setattr(JaxTrainer, "peak_bytes", lambda self: self.input_bytes + MIB)


@pytest.fixture(scope="module")
def shared_worker():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", dict(os.environ))
        worker = fresh_process()
    with worker:
        yield worker


@pytest.fixture
def one_worker(shared_worker, no_processes, monkeypatch):
    """For real measurements of memory: every contender goes to the same other process."""
    monkeypatch.setattr(measure, "fresh_process", lambda: nullcontext(shared_worker))


@pytest.fixture
def run(tmp_path):
    """Runs a benchmark's command, and gives its JSON."""

    def run(benchmark, arguments, *paths):
        file = tmp_path / "results.json"
        benchmark.main([*arguments.split(), *map(str, paths), "--json", str(file)])
        return json.loads(file.read_text())

    return run


def assert_same_training(rows):
    losses = [row["third loss"] for row in rows]
    np.testing.assert_allclose(losses, losses[0], rtol=1e-3)


@cache
def gpt_loss(name, attention=None):
    workload = Case(name, TINY | {"attention": attention}).build()
    return float(jax.jit(workload.loss)(workload.params, workload.batch))


def figures(step, first_step=1.0, mib=1):
    return Measurement(first_step, 1.0, 1, 0, [step / 2, step, step * 9], mib * MIB).row()


def test_every_variant_of_mlp_trains_alike(run):
    results = run(steps, "mlp --rounds 2 --set batch=4")
    variants = [row["variant"] for row in results["mlp"]]
    assert variants == ["anfgrad", "plain", "fenced", "checkpoint", "checkpoint_dots", "micro_4"]
    assert_same_training(results["mlp"])
    ours, plain, fenced, *rest = (row["step ms"] for row in results["mlp"])
    assert results["targets"][0]["measured"] == pytest.approx(ours / min(plain, fenced))
    (summary,) = results["step time"]
    assert summary["speed / best"] == pytest.approx(min(plain, fenced, *rest) / ours)


SMALLEST = {
    "mlp": {"sizes": (4, 8, 8, 8, 3), "batch": 8},
    "gpt": TINY | {"batch": 8, "length": 32},
    "lstm": {"layers": 2, "length": 32, "width": 4, "features": 4, "batch": 8},
    "resnet": {"blocks": 2, "widths": (2, 4), "batch": 2},
}


@cache
def loss_and_gradient(name, variant):
    """The gradient's entries are sorted, since stacking moves them. SGD shows their scale too."""
    variant, sgd = JAX_VARIANTS[variant], optax.sgd(1.0)
    loss, params, batch = variant.rewritten(Case(name, SMALLEST[name])).build()
    before = jax.tree.map(np.array, params)
    step = jax_step(loss, variant, sgd, batch_axis=BATCH_AXIS.get(name, 0))
    after, _, value = step(params, sgd.init(params), batch)
    changes = jax.tree.map(lambda old, new: (old - np.asarray(new)).ravel(), before, after)
    return float(value), np.sort(np.concatenate(jax.tree.leaves(changes)))


def rewrites():
    for name, sizes in SMALLEST.items():
        long = Case(name, sizes | {"length": 1024})
        for variant in JAX_VARIANTS:
            if variant != "plain" and JAX_VARIANTS[variant].applies(long):
                yield name, variant


@pytest.mark.parametrize(("name", "variant"), list(rewrites()))
def test_a_step_tuned_by_hand_has_the_plain_loss_and_gradient(name, variant):
    (loss, gradient), expected = loss_and_gradient(name, variant), loss_and_gradient(name, "plain")
    assert loss == pytest.approx(expected[0], rel=1e-5)
    np.testing.assert_allclose(gradient, expected[1], rtol=1e-3, atol=1e-5)


def test_variants_are_left_out_where_they_would_change_the_step_or_nothing():
    always = {"plain", "fenced", "checkpoint", "checkpoint_dots"}

    def tuned(name):
        return set(steps.contenders(Case(name), JAX_VARIANTS)) - always

    scans, chunks = {"scan", "scan_checkpoint"}, {"chunked", "chunked_32", "chunked_checkpoint"}
    microbatches = {"micro_4", "micro_8", "micro_8_checkpoint"}
    assert tuned("resnet") == scans
    assert tuned("gpt") == scans | microbatches
    assert tuned("gpt_long") == scans | chunks | {"chunked_scan_checkpoint"}
    assert tuned("lstm") == microbatches | chunks


@pytest.mark.parametrize(
    "make",
    [
        partial(anfgrad_trainer, Case("mlp", {"sizes": (2, 2)})),
        partial(jax_trainer, Case("mlp", {"sizes": (2, 2)}), "plain"),
        partial(sink.make_trainer, "sink", 2),
        partial(sink.make_trainer, "scan", 2),
    ],
)
def test_weights_and_state_are_donated(make, monkeypatch):
    monkeypatch.setattr(sink, "mlp", partial(sink.mlp, (2, 2)))
    trainer = make()
    trainer.run(1)
    *updated, batch = trainer.args
    trainer.run(1)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(updated))
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(batch))


@pytest.mark.parametrize("spelling", [("gpt_flat_sum",), ("gpt", "xla")])
def test_other_spellings_of_gpt_are_the_same_model(spelling):
    assert gpt_loss(*spelling) == pytest.approx(gpt_loss("gpt"), rel=1e-6)


@pytest.mark.parametrize("name", ["mlp", "gpt", "resnet", "lstm"])
def test_bfloat16_reaches_every_product(name):
    workload = shapes_of(Case(name, TINY, bfloat16=True).build)
    program = str(jax.make_jaxpr(workload.loss)(workload.params, workload.batch))
    products = [line for line in program.splitlines() if "dot_general" in line or "conv_" in line]
    assert products and all(":bf16[" in line for line in products)


def test_targets_are_ratios_of_medians():
    rivals = {"plain": figures(4.0, 20.0), "fenced": figures(2.5, 9), "scan": figures(2.0, 2.0)}
    rivals["torch"] = figures(0.1)  # It is no variant of JAX.
    results = {name: rivals | {"anfgrad": figures(4.0)} for name in REFERENCE_WORKLOADS}
    results["gpt_deep"]["anfgrad"] = figures(2.0, 4.0)
    results["gpt_flat_sum"] = rivals | {"anfgrad": figures(100.0)}  # Not in the mean.
    rows = {row["quantity"]: (row["measured"], row["met"]) for row in steps.targets(results)}
    assert rows["gpt: step time / best of plain, fenced"] == (1.6, False)
    assert rows["gpt: step time / best JAX"] == (2, False)
    assert rows["gpt_deep: step time / best of plain, fenced"] == (0.8, True)
    assert rows["gpt_deep: times sooner to first step"] == (5, False)
    assert rows["gpt_deep: speed / plain"] == (2, True)
    assert rows["geometric mean of speed / plain"] == (pytest.approx(2 ** (1 / 6)), False)
    assert rows["geometric mean of speed / best"] == (pytest.approx(0.5 ** (5 / 6)), False)
    assert not any("torch" in quantity for quantity in rows)
    deep = steps.comparison(results, "first step s")[2]
    assert (deep["best JAX"], deep["speed / plain"], deep["speed / best"]) == ("scan", 5, 0.5)


@pytest.mark.parametrize(("other", "met"), [(1.0001, True), (1.01, False), (np.nan, False)])
def test_contenders_whose_losses_differ_miss_a_target(other, met):
    assert same_loss("gpt", [1.0, other])["met"] is met


def test_each_budget_meets_the_fastest_jax_that_fits_or_else_the_smallest():
    measured = {
        "plain": figures(2.0, mib=600),
        "scan": figures(1.0, mib=500),
        "checkpoint": figures(3.0, mib=110),
        "micro_8": figures(4.0, mib=50),
        "scan_checkpoint": figures(90.0, mib=48),
        "anfgrad": figures(2.0, mib=200),
        "anfgrad 100 MiB": figures(6.0, mib=115) | {"allowance MiB": 100},
        "anfgrad 60 MiB": figures(2.0, mib=80) | {"allowance MiB": 60},
        "anfgrad 10 MiB": {"refused: least MiB": 29.5, "allowance MiB": 10},
    }
    rows = list(memory.comparison("gpt", measured))
    assert [(row["best JAX"], row["its MiB"], row["time / best"]) for row in rows] == [
        ("scan", 500, 2),
        ("checkpoint", 110, 2),
        ("micro_8", 50, 0.5),
        ("micro_8 (does not fit)", 50, None),
    ]
    assert rows[-1]["working MiB"] == "refused: needs 30"
    verdicts = memory.targets("gpt", measured, memory.Goal(10, 1.2))
    assert [row["met"] for row in verdicts] == [True, False, False]


def test_a_table_in_markdown():
    rows = [{"variant": "plain", "ms": 1234.5}, {"variant": "scan", "ms": 0.12, "met": True}]
    assert markdown(rows).splitlines() == [
        "| variant | ms | met |",
        "|---|---|---|",
        "| plain | 1,234 | - |",
        "| scan | 0.120 | yes |",
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("gtp", "no workload gtp"),
        ("mlp --set layers=2", "no chosen workload has a size"),
        ("gpt --attention cudnn", "add --bfloat16"),
        ("--rounds 0", "at least 1"),
        ("--json no/such/folder.json", "folder that exists"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(arguments, cause, capsys):
    with pytest.raises(SystemExit):
        steps.main(arguments.split())
    assert cause in capsys.readouterr().err


@linux_only
def test_measured_memory_agrees_with_xla_s_analysis(run, one_worker):
    """At this size the step's buffer comes from a thread's heap, where it can go unseen."""
    (row,) = run(steps, f"lstm {SMALL_LSTM_OPTIONS} --variants plain --rounds 1")["lstm"]
    trainer = jax_trainer(Case("lstm", SMALL_LSTM), "plain")
    expected = trainer.step.lower(*trainer.args).compile().memory_analysis().temp_size_in_bytes
    assert row["working MiB"] == pytest.approx(expected / MIB, rel=0.25)


@linux_only
def test_memory_sweep_reports_a_refused_budget_and_draws_the_rest(
    run, one_worker, tmp_path, monkeypatch
):
    plot = tmp_path / "memory.svg"
    options = f"lstm {SMALL_LSTM_OPTIONS} --working 8 --sweep 0 1 --rounds 1 --variants checkpoint"
    results = run(memory, f"{options} --plot", plot)
    unbudgeted, plain, checkpoint, refused, budgeted = results["lstm"]
    assert_same_training([plain, checkpoint, unbudgeted, budgeted])
    assert refused["refused: least MiB"] > refused["allowance MiB"]
    assert budgeted["working MiB"] < min(0.75 * plain["working MiB"], 1.1 * 8)
    assert [row["best JAX"] for row in results["budgets"][1:]] == [
        "checkpoint (does not fit)",
        "checkpoint",
    ]
    assert "jax.checkpoint" in plot.read_text()


# A gradient that keeps every trip. It is source, since a worker cannot import this module.
EVERY_TRIP_KEPT = """
import jax
from benchmarks import control_flow

def loss(w, trips):
    return jax.lax.fori_loop(0, trips, lambda _, x: control_flow.relax(x, w), 0 * w).sum()

gradient = jax.jit(jax.grad(loss), static_argnums=1)
control_flow.gradient = lambda _: lambda w, trips: gradient(w, int(trips))
"""


@linux_only
def test_the_memory_of_a_loop_s_gradient_is_flat_and_would_be_seen_to_grow():
    def is_flat():
        mib = worker.submit(control_flow.gradient_mib, 2048, 5000).result()
        return control_flow.memory_target(mib, 2048)["met"]

    with fresh_process() as worker:  # In a heap that others have used, the figures are noisy.
        assert is_flat()
        worker.submit(exec, EVERY_TRIP_KEPT, {}).result()
        assert not is_flat()


def test_varying_lengths_train_as_under_jit_from_fewer_compilations(run):
    sizes = "--set size=16 --set layers=1 --set width=16 --set vocab=32 --set hidden=16"
    found = run(varying, f"--models graph_net --batches 3 --rounds 1 {sizes}")
    ours, jit = found["run"]
    assert ours["compilations"] == 1 < jit["compilations"]
    assert ours["last loss"] == pytest.approx(jit["last loss"], rel=1e-2)
    assert found["steps"][0]["time / best by hand"] > 0


def test_sink_trains_like_the_handwritten_scan(run):
    assert_same_training(run(sink, "--steps 4 --rounds 1")["mlp"])


@pytest.mark.parametrize("name", list(state.VARIANTS))
def test_every_way_to_hold_state_trains_alike_in_place(name):
    x, layers = jnp.ones((2, state.WIDTH)), state.make_layers(1)
    weights = jax.tree.map(np.array, state.weights_of(layers))
    first = state.weights_of(layers)[0][0]
    step = state.VARIANTS[name](layers)
    losses = [step(x), step(x)]
    # Adam's first update is the learning rate times the gradient's sign.
    signs = jax.tree.map(np.sign, jax.grad(state.loss)(weights, x))
    stepped = jax.tree.map(lambda w, sign: w - 1e-3 * sign, weights, signs)
    np.testing.assert_allclose(losses, [state.loss(w, x) for w in (weights, stepped)], rtol=1e-4)
    assert first.is_deleted() or name == "Parameters"  # They copy their first values.
    if name in (*state.ON_OBJECTS, "NNX"):
        assert state.loss(state.weights_of(layers), x) < losses[1]


def test_depth_multiplies_the_graph_and_reports_the_compiler_s_stages(run):
    results = run(depth, f"lstm --times 3 {SMALL_LSTM_OPTIONS} --variants scan")
    shallow, _, deep = results["lstm"]
    assert 3 * shallow["nodes"] <= deep["nodes"] < 4 * shallow["nodes"]
    assert min(deep["XLA s"], deep["tracing s"], deep["passes s"]) > 0
    (row,) = results["the deep models"]
    assert row["best JAX"] == "scan"
    assert row["time / best"] == pytest.approx(deep["compile s"] / row["best s"])


def test_a_baseline_that_was_stopped_gives_no_ratio():
    theirs = {"plain": {"stopped after s": 60}, "scan": {"compile s": 2.0}}
    row = depth.comparison("gpt", {"compile s": 4.0}, theirs)
    assert (row["plain s"], row["time / plain"], row["time / best"]) == ("over 60", None, 2)


def test_passes_builds_graphs_of_the_size_asked_for(run):
    results = run(passes, "--nodes 200 --planned-nodes 1000")
    assert results["passes"][0]["nodes"] == pytest.approx(200, rel=0.15)
    assert results["planning"][0]["nodes"] == pytest.approx(1000, rel=0.15)
    assert results["planning"][0]["planning s"] > 0


@pytest.mark.parametrize("strategy", ["data", "fsdp", "tensor"])
def test_a_step_on_a_mesh_trains_like_the_one_sharded_by_hand(strategy):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("d",))
    build = partial(gpt, layers=1, width=16, heads=2, length=8, batch=2, vocab=32)
    measured = parallel.compare(build, mesh, strategy, rounds=1)
    assert_same_training(measured.values())
    assert all(row["sent MiB"] > 0 for row in measured.values())
    assert (measured["anfgrad"]["share of state"] == 1) == (strategy == "data")


def test_recipes_train_as_under_jit_with_and_without_budgets(run):
    results = run(
        recipes, "accumulate+if_finite --set layers=2 --set length=16 --set vocab=64 --rounds 1"
    )
    verdicts = {row["quantity"]: row["met"] for row in results["targets"]}
    losses = [met for quantity, met in verdicts.items() if "third loss" in quantity]
    assert losses == [True] * 3
    plans = {row["variant"]: row["working MiB"] for row in results["plans"]}
    assert plans["refused"] == plans["min"] <= plans["tight"] <= 1.25 * plans["min"]


def test_one_run_writes_every_table_and_carries_on_after_a_failure(tmp_path, monkeypatch):
    def trainer(case, variant=None):
        if case.name == "mlp" and variant == "fenced":
            raise MemoryError("no room")
        return SimpleNamespace(input_bytes=0, run=lambda steps: 1.0, peak_bytes=lambda: 900 * MIB)

    monkeypatch.setattr(steps, "make_trainer", trainer)
    monkeypatch.setattr(memory, "anfgrad_trainer", trainer)
    monkeypatch.setitem(everything.COMMANDS, "sink", "no_such_benchmark")
    arguments = ["--out", str(tmp_path), "--parts", "mlp", "sink", "lstm"]
    with pytest.raises(SystemExit, match="1"):
        everything.main(arguments)
    outcome = json.loads((tmp_path / "run.json").read_text())
    assert ["failed" in part for part in outcome["parts"]] == [True, True, False]
    assert outcome["machine"]["jax"] == jax.__version__
    missed = [row["quantity"] for row in outcome["missed targets"]]
    assert "lstm in 40 MiB: measured peak MiB" in missed
    assert "| fenced | failed |" in (tmp_path / "steps.md").read_text()
    assert "## budgets" in (tmp_path / "memory.md").read_text()
    assert (tmp_path / "memory.svg").exists()
    with pytest.raises(SystemExit, match="2"):  # A second run would mix with the first.
        everything.main(arguments)


def test_each_contender_has_a_process_of_its_own(run, monkeypatch):
    monkeypatch.setattr(measure, "fresh_process", fresh_process)
    results = run(steps, "mlp --rounds 1 --variants anfgrad plain")
    assert_same_training(results["mlp"])
    assert measure.in_fresh_process(os.getpid) != os.getpid()
