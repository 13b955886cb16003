"""Each fact about XLA that `backend_xla/xla_compat/` leans on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from anfgrad.backend_xla import xla_compat
from anfgrad.backend_xla.device import compiler_options
from anfgrad.backend_xla.targets import CPU
from anfgrad.backend_xla.xla_compat import hlo
from tests.support.graphs import graph_of

X = np.ones((8, 8), np.float32)


def opcodes(compiled):
    return [found.opcode for body in hlo.computations(compiled).values() for found in body]


def compiled_as_ours(fn):
    return jax.jit(fn).lower(X).compile(compiler_options(CPU, {}, graph_of(fn, X)))


def test_a_barrier_keeps_a_recomputation_from_being_merged():
    def twice(x):
        y = lax.optimization_barrier(x)
        return x @ x + y @ y

    def merged(x):
        return x @ x + x @ x

    assert opcodes(compiled_as_ours(twice)).count("dot") == 2
    assert opcodes(compiled_as_ours(merged)).count("dot") == 1


def test_the_pass_that_hoists_small_loops_can_be_disabled_by_its_name():
    loop = jax.jit(lambda x: lax.fori_loop(0, 5, lambda _, x: jnp.sin(x), x)).lower(X[0, 0])

    def is_in_the_entry(options):
        entry = hlo.computations(loop.compile(options))[hlo.ENTRY]
        return "while" in [found.opcode for found in entry]

    assert is_in_the_entry(xla_compat.without_passes({}, [xla_compat.SMALL_LOOP_HOISTING]))
    assert not is_in_the_entry(None)


def test_disabled_passes_are_added_to_the_user_s_own(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--other=1 --xla_disable_hlo_passes=a,b")
    options = xla_compat.without_passes({"xla_disable_hlo_passes": "c", "more": 1}, ["d"])
    assert options == {"xla_disable_hlo_passes": "d,a,b,c", "more": 1}


@pytest.mark.parametrize("trips", [3, 11])
def test_hlo_text_gives_a_loop_s_trips_body_operand_and_size(trips):
    big = np.ones((64, 64), np.float32)
    compiled = (
        jax.jit(lambda x: lax.fori_loop(0, trips, lambda _, x: x @ x, x)).lower(big).compile()
    )
    computations = hlo.computations(compiled)
    (loop,) = [found for found in computations[hlo.ENTRY] if found.opcode == "while"]
    assert (loop.trips, hlo.shape_bytes(loop.shape)) == (trips, big.nbytes + 4)
    (operand,), (body,) = loop.operands, loop.callees
    assert operand in [found.name for found in computations[hlo.ENTRY]] and computations[body]
