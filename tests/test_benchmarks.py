"""The benchmarks run, compare like with like, and do their sums right. Nothing here is timed."""

import json
import sys

import jax
import numpy as np
import pytest

from benchmarks import command, depth, memory, passes, sink, steps
from benchmarks.command import Case
from benchmarks.measure import MIB, Measurement
from benchmarks.variants import jax_trainer
from benchmarks.workloads import REFERENCE_WORKLOADS

TINY = {"layers": 2, "width": 16, "heads": 2, "length": 8, "batch": 2, "vocab": 32, "blocks": 1}
SMALL_LSTM = {"length": 128, "width": 32, "batch": 64}
SMALL_LSTM_OPTIONS = " ".join(f"--set {name}={size}" for name, size in SMALL_LSTM.items())
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a benchmark's command, and gives its JSON."""
    # Workers are configured through the environment, which other tests must not inherit.
    monkeypatch.setenv("JAX_ENABLE_COMPILATION_CACHE", "false")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    for module in (command, depth, passes):  # Only timings need these processes.
        monkeypatch.setattr(module, "in_fresh_process", lambda fn, *args: fn(*args))

    def run(benchmark, arguments, *paths):
        file = tmp_path / "results.json"
        benchmark.main([*arguments.split(), *map(str, paths), "--json", str(file)])
        return json.loads(file.read_text())

    return run


def assert_same_training(rows):
    losses = [row["third loss"] for row in rows]
    np.testing.assert_allclose(losses, losses[0], rtol=1e-3)


def loss_of(case):
    workload = case.build()
    return float(jax.jit(workload.loss)(workload.params, workload.batch))


def measurement(step, first_step=1.0):
    return Measurement(first_step, 0.0, 1, 0, [step / 2, step, step * 9])


def test_every_variant_of_mlp_trains_alike(run):
    results = run(steps, "mlp --rounds 2")
    variants = [row["variant"] for row in results["mlp"]]
    assert variants == ["anfgrad", "plain", "fenced", "checkpoint"]
    assert_same_training(results["mlp"])
    ours, plain, fenced, _ = (row["step ms"] for row in results["mlp"])
    assert results["targets"][0]["measured"] == pytest.approx(ours / min(plain, fenced))


@pytest.mark.parametrize(
    "case", [Case("gpt_flat_sum", TINY), Case("gpt", TINY | {"attention": "xla"})]
)
def test_other_spellings_of_gpt_are_the_same_model(case):
    assert loss_of(case) == pytest.approx(loss_of(Case("gpt", TINY)), rel=1e-6)


@pytest.mark.parametrize("name", ["mlp", "gpt", "resnet", "lstm"])
def test_bfloat16_reaches_every_product(name):
    workload = Case(name, TINY, bfloat16=True).build()
    program = str(jax.make_jaxpr(workload.loss)(workload.params, workload.batch))
    products = [line for line in program.splitlines() if "dot_general" in line or "conv_" in line]
    assert products and all(":bf16[" in line for line in products)


def test_targets_are_ratios_of_medians():
    rivals = {"plain": measurement(4.0, 20.0), "fenced": measurement(2.5)}
    results = {name: rivals | {"anfgrad": measurement(4.0)} for name in REFERENCE_WORKLOADS}
    results["gpt_deep"]["anfgrad"] = measurement(2.0, 4.0)
    results["gpt_flat_sum"] = rivals | {"anfgrad": measurement(100.0)}  # Not in the mean.
    rows = {row["quantity"]: (row["measured"], row["met"]) for row in steps.targets(results)}
    assert rows["gpt: step time / best of plain, fenced"] == (1.6, False)
    assert rows["gpt_deep: step time / best of plain, fenced"] == (0.8, True)
    assert rows["gpt_deep: times sooner to first step"] == (5, False)
    assert rows["gpt_deep: speed / plain"] == (2, True)
    assert rows["geometric mean of speed / plain"] == (pytest.approx(2 ** (1 / 6)), False)
    assert not any("checkpoint" in quantity for quantity in rows)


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
def test_measured_memory_agrees_with_xla_s_analysis(run):
    """At this size the step's buffer comes from a thread's heap, where it can go unseen."""
    (row,) = run(steps, f"lstm {SMALL_LSTM_OPTIONS} --variants plain --rounds 1")["lstm"]
    trainer = jax_trainer(Case("lstm", SMALL_LSTM), "plain")
    expected = trainer.step.lower(*trainer.args).compile().memory_analysis().temp_size_in_bytes
    assert row["working MiB"] == pytest.approx(expected / MIB, rel=0.25)


def test_sink_trains_like_the_handwritten_scan(run):
    assert_same_training(run(sink, "--steps 4 --rounds 1")["mlp"])


def test_depth_multiplies_the_graph_and_reports_the_compiler_s_stages(run):
    results = run(depth, f"lstm --times 3 {SMALL_LSTM_OPTIONS}")
    shallow, _, deep = results["lstm"]
    assert 3 * shallow["nodes"] <= deep["nodes"] < 4 * shallow["nodes"]
    assert min(deep["XLA s"], deep["tracing s"], deep["passes s"]) > 0


def test_passes_builds_graphs_of_the_size_asked_for(run):
    results = run(passes, "--nodes 200 --planned-nodes 1000")
    assert results["passes"][0]["nodes"] == pytest.approx(200, rel=0.15)
    assert results["planning"][0]["nodes"] == pytest.approx(1000, rel=0.15)
    assert results["planning"][0]["planning s"] > 0


@linux_only
def test_memory_sweep_reports_a_refused_budget_and_draws_the_rest(run, tmp_path):
    plot = tmp_path / "memory.svg"
    options = f"lstm {SMALL_LSTM_OPTIONS} --working 8 --sweep 0 1 --rounds 1 --plot"
    results = run(memory, options, plot)
    plain, checkpoint, unbudgeted, refused, budgeted = results["lstm"]
    assert_same_training([plain, checkpoint, unbudgeted, budgeted])
    assert refused["refused: least budget MiB"] > refused["budget MiB"]
    assert budgeted["budget MiB"] == pytest.approx(refused["budget MiB"] + 8)
    assert budgeted["working MiB"] < 0.75 * plain["working MiB"]
    assert "jax.checkpoint" in plot.read_text()
