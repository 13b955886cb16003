"""Programs that mix gradients, marks, budgets, state and control flow, against plain Python.

ANFGRAD_PROGRAMS sets how many programs run, and ANFGRAD_FIRST_SEED where they start.
"""

import io
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import anfgrad as ag
from tests.support.control_flow import load
from tests.support.mixed_programs import LAYERS, ROWS, WIDTH, Compiled, Plain, program

pytestmark = pytest.mark.slow

FIRST = int(os.environ.get("ANFGRAD_FIRST_SEED", "0"))
COUNT = int(os.environ.get("ANFGRAD_PROGRAMS", "20"))


def compiled(step, seed, args):
    """With no budget, the smallest, or one that is a little under what the step would take."""
    within = lambda budget: ag.compile(step, memory_budget=budget)
    if seed % 8 != 7:
        return within("min" if seed % 4 == 1 else None)
    budget = int(0.85 * within(None).explain(*args).peak_bytes)
    fitted = within(budget)
    try:
        assert fitted.explain(*args).peak_bytes <= budget
    except ag.MemoryBudgetError as error:
        return within(error.minimum_bytes)
    return fitted


def observed(lib, build, seed):
    """The results, the Parameters and the printed numbers of two steps."""
    random, out = np.random.default_rng(seed), io.StringIO()
    uniform = lambda *shape: jnp.asarray(random.uniform(-1, 1, shape))
    p, q = lib.Parameter(uniform(WIDTH)), lib.Parameter(uniform())
    ws = [uniform(WIDTH, WIDTH) for _ in range(LAYERS)]
    calls = [(uniform(ROWS, WIDTH), uniform(ROWS, WIDTH), ws, n) for n in (3, seed % 3)]
    step = build(lib, p, q, out)
    if isinstance(lib, Compiled):
        step = compiled(step, seed, calls[0])
    results = [(step(*args), p.value, q.value) for args in calls]
    jax.effects_barrier()
    return jax.tree.leaves(results), [float(word) for word in out.getvalue().split()]


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_results_state_and_prints_agree_with_python(seed, tmp_path):
    source = program(seed)
    build = load(tmp_path / "program.py", source)["build"]
    with jax.enable_x64(True):
        expected, expected_prints = observed(Plain(), build, seed)
        found, prints = observed(Compiled(), build, seed)
    for ours, theirs in zip(found, map(np.asarray, expected), strict=True):
        assert np.isfinite(theirs).all()
        tolerance = 1e-8 * max(1, np.abs(theirs).max())
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, err_msg=source)
    np.testing.assert_allclose(prints, expected_prints, rtol=1e-5, atol=1e-6, err_msg=source)
    if seed % 200 == 199:
        jax.clear_caches()  # A long run would otherwise keep every executable.
