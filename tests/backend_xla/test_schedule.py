"""Schedules that are cut short, many steps in one call, and a second process."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import anfgrad as ag
from tests.support.budgets import layers, rows, stack
from tests.support.layers import assert_close, cheap_launches, launches


def descend(weights, x, system=ag):
    loss, grads = system.value_and_grad(stack)(weights, x)
    return jax.tree.map(lambda w, g: w - 0.1 * g, weights, grads), loss


def test_a_schedule_that_is_cut_short_leaves_its_function_and_arguments_usable():
    step, args = ag.compile(descend), (layers(8), rows())
    with cheap_launches():
        count = len(launches(step.explain(*args)))
    expected, launch = (
        jax.jit(lambda *args: descend(*args, jax))(*args),
        jax.stages.Compiled.__call__,
    )
    assert count > 16
    for fails_at, error in [
        (1, KeyboardInterrupt),
        (count // 2, MemoryError),
        (count - 1, KeyboardInterrupt),
    ]:
        numbers = iter(range(count))

        def failing(*args, numbers=numbers, fails_at=fails_at, error=error):
            if next(numbers) == fails_at:
                raise error
            return launch(*args)

        with mock.patch.object(jax.stages.Compiled, "__call__", failing), pytest.raises(error):
            step(*args)
        assert_close(args, (layers(8), rows()), 0)
        assert_close(step(*args), expected)


def test_a_schedule_frees_what_it_makes_and_reuses_what_is_donated():
    step, weights, x = ag.compile(descend, donate_argnums=0), layers(8), rows()
    with cheap_launches():
        new, loss = step(weights, x)
    assert all(w.is_deleted() for w in jax.tree.leaves(weights)) and not x.is_deleted()
    live = len(jax.live_arrays())
    new, loss = step(new, x)
    assert len(jax.live_arrays()) <= live and jnp.isfinite(loss)


def test_sink_gives_what_a_scan_gives():
    weights, batches = layers(2), rows(5)
    expected = jax.jit(lambda *args: lax.scan(lambda w, x: descend(w, x, jax), *args))
    assert_close(ag.sink(ag.compile(descend), weights, batches), expected(weights, batches))


def test_sink_takes_the_budget_of_a_compiled_step():
    with pytest.raises(ag.MemoryBudgetError):
        ag.sink(ag.compile(lambda c, x: (c + x, c), memory_budget=64), 0.0, jnp.ones(100))


def test_sink_refuses_a_carry_of_another_structure():
    with pytest.raises(ag.CompileError, match="carry"):
        ag.sink(lambda c, x: ((c, c), x), 0.0, jnp.ones(3))


SCRIPT = """
import jax
import anfgrad as ag
from tests.support.budgets import layers, rows, stack
from tests.support.layers import cheap_launches

args, events = (layers(8), rows()), []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("/")[-1]))
with cheap_launches():
    report = ag.compile(ag.grad(stack)).explain(*args)
print(report.executables, events.count("cache_hits"), events.count("cache_misses"))
"""


@pytest.mark.slow
def test_a_second_process_compiles_nothing(tmp_path):
    def run(hash_seed):
        settings = {
            "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "PYTHONHASHSEED": hash_seed,
        }
        printed = subprocess.check_output(
            [sys.executable, "-c", SCRIPT], cwd=Path(__file__).parents[2], env=os.environ | settings
        )
        return list(map(int, printed.split()))

    (executables, _, misses), second = run("1"), run("2")
    assert misses >= executables > 1
    assert second[1] >= executables and second[2] == 0
