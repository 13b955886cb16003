"""ANFGRAD_PROGRAMS sets how many programs are tried; ANFGRAD_FIRST_SEED, which."""

import os

import jax
import jax.numpy as jnp
import pytest

import anfgrad as ag
from tests.sharing.programs import RepeatedProgram
from tests.sharing.support import assert_close, device

FIRST = int(os.environ.get("ANFGRAD_FIRST_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("ANFGRAD_PROGRAMS", "4")))
# Cheap launches make a schedule of cells. Dear ones roll the layers into a loop.
DISPATCH_SECONDS = [1e-12, 1e-12, 1e-3]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_repeated_program_with_near_misses_gives_what_jax_gives(seed):
    program = RepeatedProgram(seed)
    expected = jax.jit(program.step(jax))(*program.arguments)
    step = ag.compile(program.step(ag), donate_argnums=(0, 1)[: seed % 4])
    with device(launch_seconds=DISPATCH_SECONDS[seed % 3]):
        found = step(*jax.tree.map(jnp.copy, program.arguments))
    assert_close(found, expected, 2e-4)
