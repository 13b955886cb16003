"""A budget is read, met with the same gradients, or refused with one that works."""

import functools
import logging
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import anfgrad as ag
from anfgrad.backend_xla import heap
from anfgrad.compiler import room
from anfgrad.compiler.budget import read_budget
from tests.support.budgets import assert_fits, layer, layers, observed_peak, rows, stack
from tests.support.layers import cheap_launches, launches


@pytest.mark.parametrize(
    ("given", "expected"),
    [("2GiB", 2**31), ("2 gb", 2 * 10**9), (2e9, 2 * 10**9), ("1.5 KiB", 1536), (" MIN", "min")],
)
def test_amounts_are_read(given, expected):
    assert read_budget(given) == expected


@pytest.mark.parametrize("given", [-1, 0, "-2GiB", "lots", "2 GiBs", "", float("nan"), True, [1]])
def test_a_bad_budget_is_refused_by_name(given):
    with pytest.raises(ValueError, match="memory_budget="):
        ag.compile(jnp.sin, memory_budget=given)


def test_an_impossible_budget_names_one_that_works_before_anything_runs():
    calls, args = ag.Parameter(0), (layers(2), rows())

    def step(weights, x):
        calls.assign_add(1)
        return ag.grad(stack)(weights, x)

    with pytest.raises(ag.MemoryBudgetError, match=r"f32\[.*budgets\.py:\d+") as raised:
        ag.compile(step, memory_budget="1KiB")(*args)
    least = raised.value.minimum_bytes
    assert calls.value == 0 and f"{least} bytes" in str(raised.value)
    assert observed_peak(ag.compile(step, memory_budget=least), *args)[1] <= least


def with_skips(system, weights, x):
    skips = []
    for w in weights[:4]:
        skips.append(x := layer(w, x))
    for w in weights[4:]:
        x = layer(w, x) + skips.pop()
    return (x**2).mean()


def tied_and_frozen(system, weights, x):
    return stack([weights[0], lax.stop_gradient(weights[1])] * 4, x)


def with_branches(system, weights, x):
    return stack(weights, x, lambda w, x: lax.cond(x[0, 0] > 0, layer, lambda w, x: -x, w, x))


def with_dropout(system, weights, x):
    keys = iter(jax.random.split(jax.random.key(1), len(weights)))
    return stack(
        weights, x, lambda w, x: layer(w, x) * jax.random.bernoulli(next(keys), 0.9, x.shape)
    )


def with_a_gradient_penalty(system, weights, x):
    return (system.grad(stack, 1)(weights[:4], x) ** 2).sum()


@pytest.mark.parametrize(
    "loss", [with_skips, tied_and_frozen, with_branches, with_dropout, with_a_gradient_penalty]
)
def test_a_budget_holds_and_gradients_agree(loss):
    assert_fits(lambda s: s.value_and_grad(functools.partial(loss, s)), (layers(8), rows()), 0.6)


def test_bfloat16():
    def loss(*args):
        return stack(*jax.tree.map(lambda x: x.astype(jnp.bfloat16), args))

    assert_fits(lambda system: system.grad(loss), (layers(8), rows()), 0.6, tolerance=0.05)


def test_per_example_gradients():
    assert_fits(lambda system: jax.vmap(system.grad(stack), (None, 0)), (layers(8), rows(3)), 0.5)


@pytest.mark.parametrize("budget", [None, "min"])
def test_the_reported_peak_of_a_schedule_is_what_a_call_holds(budget):
    args, step = (layers(8), rows()), ag.compile(ag.grad(stack), memory_budget=budget)
    with cheap_launches():
        report = step.explain(*args)
    assert len(report.launches) > 8
    assert observed_peak(step, *args)[1] == pytest.approx(report.peak_bytes, rel=0.01)


def test_a_deep_schedule_keeps_less_than_each_layers_input():
    weights, x = layers(1) * 48, rows()
    with cheap_launches():
        report = assert_fits(lambda system: system.grad(stack, 1), (weights, x), 0.1)
    # A run of layers that is recomputed together is one launch.
    assert len(launches(report)) > 48 // 4
    assert report.memory["activations"] < 48 * x.nbytes


def test_with_no_budget_a_step_is_planned_to_fit_the_device(caplog):
    args = (layers(8), rows())
    fastest = ag.compile(ag.grad(stack)).explain(*args).peak_bytes
    with mock.patch.object(room, "free_bytes", lambda _: 0.7 * fastest):
        with caplog.at_level(logging.WARNING, "anfgrad"):
            peak = ag.compile(ag.grad(stack)).explain(*args).peak_bytes
    assert peak - sum(x.nbytes for x in jax.tree.leaves(args)) <= 0.7 * fastest
    assert "free memory" in caplog.text


def test_heap_is_trimmed_only_where_idle_memory_would_break_the_budget():
    peaks, entering = (np.array(x) * 2**20 for x in ([30, 60, 58, 50, 20], [0, 25, 57, 15, 10]))
    assert heap.launches_to_trim_before(peaks, entering, 62 * 2**20) == {3}
    assert heap.launches_to_trim_before(peaks, entering, 100 * 2**20) == set()


@pytest.mark.parametrize(("budget", "trims"), [("min", True), (None, False)])
def test_only_a_budgeted_step_trims_the_heap(monkeypatch, budget, trims):
    calls = []
    monkeypatch.setattr(heap, "_SLACK_BYTES", 0)
    monkeypatch.setattr(heap, "trim", lambda: calls.append(1))
    with cheap_launches():
        ag.compile(ag.grad(stack), memory_budget=budget)(layers(8), rows())
    assert bool(calls) == trims
