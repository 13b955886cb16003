"""Optimizer and Rng, and the manual's page, the example and the benchmark that use state."""

import json
import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest
from numpy.testing import assert_allclose

import anfgrad as ag
from benchmarks import state
from examples import nnx_digits


@pytest.mark.parametrize("runner", [lambda fn: fn, ag.compile])
def test_optimizer_matches_optax_and_updates_a_tied_weight_once(runner):
    transform, value = optax.adamw(0.1), jnp.array([1.0, -2.0])
    w, expected_state = ag.Parameter(value), transform.init(value)
    weights = {"a": w, "tied": w, "count": ag.Parameter(3)}
    optimizer = ag.Optimizer(transform, weights)
    gradient = ag.grad(lambda: (w * w).sum(), None, weights=weights)
    step = runner(lambda: optimizer.update(gradient()))
    for _ in range(3):
        step()
        updates, expected_state = transform.update(2 * value, expected_state, value)
        value = optax.apply_updates(value, updates)
    assert_allclose(w.value, value, rtol=1e-5)


@pytest.mark.parametrize("grads", [[jnp.ones(3)], [None], {"w": jnp.ones(2)}])
def test_optimizer_refuses_gradients_of_something_else(grads):
    with pytest.raises(ag.CompileError, match="do not match"):
        ag.Optimizer(optax.sgd(0.1), [ag.Parameter(jnp.ones(2))]).update(grads)


def test_the_backward_pass_sees_the_forward_passs_keys():
    rng, twin = ag.Rng(3), ag.Rng(3)
    step = ag.compile(ag.grad(ag.recompute(lambda x: x * jax.random.normal(rng.next()))))
    drawn = [float(step(1.0)) for _ in range(3)]
    assert_allclose(drawn, [jax.random.normal(twin.next()) for _ in range(3)], rtol=1e-5)
    assert len(set(drawn)) == 3


def test_the_manuals_snippets_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[1] / "docs/state.md").read_text()
    monkeypatch.chdir(tmp_path)
    Path("snippets.py").write_text("\n".join(re.findall(r"(?s)```python\n(.*?)```", page)))
    runpy.run_path(str(tmp_path / "snippets.py"))
    assert Path("run.safetensors").exists()


@pytest.mark.slow
def test_digits_reach_97_percent_held_out(optimised_machine_code):
    assert nnx_digits.main() >= 0.97


@pytest.mark.slow
def test_the_benchmark_reports_both_targets(tmp_path, monkeypatch):
    # Its worker is configured through the environment, which other tests must not inherit.
    monkeypatch.setenv("JAX_ENABLE_COMPILATION_CACHE", "false")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    file = tmp_path / "results.json"
    state.main(["--layers", "1", "--rounds", "1", "--json", str(file)])
    targets = [row["target"] for row in json.loads(file.read_text())["targets"]]
    assert targets == ["at most 1.25", "at most 0.5"]


def test_rebinding_an_optimizers_transform_or_a_streams_state_is_seen():
    w, rng = ag.Parameter(1.0), ag.Rng(0)
    optimizer = ag.Optimizer(optax.sgd(0.25), w)

    @ag.compile(interpret=True)
    def step():
        optimizer.update(jnp.float32(1))
        return rng.next()

    first = step()
    optimizer.transform = optax.sgd(0.5)
    step()
    rng.state = ag.Rng(0).state
    assert step() == first
    assert w.value == -0.25


def test_state_that_starts_as_an_int_is_not_truncated():
    transform = optax.GradientTransformation(lambda _: 0, lambda g, s, _: (-g * s, s + 0.5))
    optimizer = ag.Optimizer(transform, ag.Parameter(0.0))
    with pytest.raises(ag.CompileError, match="gives float32 for Parameter.i32.*final dtype"):
        ag.compile(optimizer.update)(1.0)
