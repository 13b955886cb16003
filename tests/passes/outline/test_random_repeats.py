"""ANFGRAD_PROGRAMS sets how many programs are tried; ANFGRAD_FIRST_SEED, which."""

import functools
import os

import jax
import jax.numpy as jnp
import pytest

import anfgrad as ag
from tests.support.layer_programs import RepeatedProgram
from tests.support.layers import accelerator, assert_close, device

FIRST = int(os.environ.get("ANFGRAD_FIRST_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("ANFGRAD_PROGRAMS", "4")))
# Cheap launches make a schedule of cells. Dear ones roll the layers into a loop.
# An accelerator's short cells are bundled.
TARGETS = [
    functools.partial(device, launch_seconds=1e-12),
    functools.partial(accelerator, launch_seconds=1e-12),
    functools.partial(device, launch_seconds=1e-3),
    functools.partial(accelerator, launch_seconds=2e-5),
    functools.partial(device, launch_seconds=1e-12),
]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_repeated_program_with_near_misses_gives_what_jax_gives(seed):
    program = RepeatedProgram(seed)
    expected = jax.jit(program.step(jax))(*program.arguments)
    budget = "min" if seed % 7 == 6 else None
    step = ag.compile(program.step(ag), donate_argnums=(0, 1)[: seed % 4], memory_budget=budget)
    with TARGETS[seed % len(TARGETS)]():
        found = step(*jax.tree.map(jnp.copy, program.arguments))
    assert_close(found, expected, 5e-3 if program.is_mixed else 2e-4)
