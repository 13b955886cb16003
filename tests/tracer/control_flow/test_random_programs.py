"""Generated control flow, compiled, against un-jitted jax.grad.

ANFGRAD_PROGRAMS sets how many programs run, and ANFGRAD_FIRST_SEED where they start.
"""

import os

import jax
import numpy as np
import pytest

import anfgrad as ag
from tests.support.control_flow import load
from tests.support.control_flow_programs import program

FIRST = int(os.environ.get("ANFGRAD_FIRST_SEED", "0"))
COUNT = int(os.environ.get("ANFGRAD_PROGRAMS", "25"))


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_values_and_gradients_agree_with_python(seed, tmp_path):
    source = program(seed)
    f = load(tmp_path / "program.py", source)["f"]
    compiled = ag.compile(ag.value_and_grad(f, argnums=(0, 1)))
    random = np.random.default_rng(seed)
    for n in (0, 1, 3):
        x, y = random.uniform(-1.5, 1.5, 2).astype(np.float32)
        expected = jax.value_and_grad(f, argnums=(0, 1))(x, y, n)
        np.testing.assert_allclose(
            jax.tree.leaves(compiled(x, y, n)),
            jax.tree.leaves(expected),
            rtol=1e-3,
            atol=1e-4,
            err_msg=f"f({x}, {y}, {n}) of\n{source}",
        )
    if seed % 100 == 99:
        jax.clear_caches()  # A long run would otherwise keep every executable.


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT // 8))
def test_the_gradient_of_a_vmap_agrees_with_each_lane_alone(seed, tmp_path):
    source = program(seed)
    f = load(tmp_path / "program.py", source)["f"]
    shared, *lanes = np.random.default_rng(seed).uniform(-1.5, 1.5, 4).astype(np.float32)
    lanes, counts = np.array(lanes), np.array([0, 1, 3], np.int32)
    together = lambda x, ys: jax.vmap(f, (None, 0, 0))(x, ys, counts).sum()
    apart = lambda x, ys: sum(f(x, y, int(n)) for y, n in zip(ys, counts))
    found = ag.compile(ag.value_and_grad(together, (0, 1)))(shared, lanes)
    expected = jax.value_and_grad(apart, (0, 1))(shared, lanes)
    for pair in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-3, atol=1e-4, err_msg=source)
