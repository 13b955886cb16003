"""Wrappers of one function share their work, and the switches that limit tracing."""

import copy
import functools
import gc
import inspect
import linecache
import sys
import weakref
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import anfgrad as ag
from anfgrad.ir import source
from tests.support.api import xla_compilations
from tests.support.layers import assert_close


def test_a_new_wrapper_reuses_the_trace_and_still_checks_closures():
    traces, scale = [], 2

    def fn(x):
        traces.append(None)
        return x * scale

    with xla_compilations() as compilations:
        assert [ag.compile(fn)(1.0) for _ in range(3)] == [2] * 3
        assert [ag.compile(jnp.cos)(0.0) for _ in range(3)] == [1] * 3
    assert (len(traces), len(compilations)) == (1, 2)
    scale = 3
    assert ag.compile(fn)(1.0) == 3
    assert ag.compile(fn, static_argnums=0)(1.0) == 3 and len(traces) == 3


def test_a_function_that_wraps_another_has_traces_of_its_own():
    def inner(x):
        return x + 1

    assert ag.compile(inner)(1) == 2
    outer = functools.wraps(inner)(lambda x: inner(x) * 10)
    assert (ag.compile(outer)(1), ag.compile(inner)(1)) == (20, 2)
    partial = functools.partial(jnp.add, 1)
    assert ag.compile(partial)(1) == ag.compile(copy.deepcopy(partial))(1) == 2


def test_the_work_goes_with_the_function():
    def make(table):
        return lambda x: x + table

    table = jnp.ones(3)
    fn = make(table)
    ag.compile(fn)(1.0)
    references = weakref.ref(fn), weakref.ref(table)
    del fn, table
    gc.collect()
    assert [each() for each in references] == [None, None]


def test_clearing_the_cache_reaches_every_wrapper():
    table = np.ones(2, np.float32)
    fn = lambda x: x + table
    first, second = ag.compile(fn), ag.compile(fn)
    assert first(1.0)[0] == second(1.0)[0] == 2
    table[:] = 5  # The check cannot see this.
    first.clear_cache()
    assert second(1.0)[0] == 6


class Scaled(eqx.Module):
    weight: jax.Array
    power: int

    def __call__(self, x):
        return (self.weight * x) ** self.power

    def head(self, x):
        return x[: int(self.weight)]


def test_updates_of_an_equinox_module_share_one_trace_that_holds_none_of_them():
    models = [Scaled(jnp.float32(n), 2) for n in (1, 2, 3)]
    with xla_compilations() as compilations:
        assert [ag.compile(model)(2.0) for model in models] == [4, 16, 36]
    assert len(compilations) == 1
    assert ag.compile(Scaled(jnp.float32(2), 3))(2.0) == 64
    assert ag.compile(models[0]).lower(1.0).compile()(3.0) == 9
    assert ag.compile(models[1].head)(jnp.ones(4)).shape == (2,)
    assert ag.compile(models[2].head).eval_shape(jnp.ones(4)).shape == (3,)
    weight = weakref.ref(models[0].weight)
    del models
    gc.collect()
    assert weight() is None


def test_one_compilation_too_many_says_what_changed():
    step = ag.compile(lambda tokens: tokens.sum(), max_compilations=2)
    for length in (1, 2, 1):
        step(jnp.ones(length))
    for _ in range(2):
        with pytest.raises(ag.CompileError, match=r"test_sharing.py.*max_compilations=2.*`tokens`"):
            step(jnp.ones(3))
    assert step(jnp.ones(2)) == step(np.ones(2, np.float32)) == 2
    with pytest.raises(ag.CompileError, match="max_compilations"):
        step.lower(jnp.ones(4)).compile()
    with pytest.raises(ag.CompileError, match="at least 1"):
        ag.compile(jnp.sin, max_compilations=0)


def test_with_no_conversion_no_source_is_read_and_no_code_is_swapped():
    codes, scale = [], 2

    def loss(x):
        codes.append(loss.__code__)
        return x * scale

    own, step = (
        loss.__code__,
        ag.compile(ag.grad(loss), convert=False, inline=True, keep_unused=True),
    )
    with (
        mock.patch.object(linecache, "getlines", side_effect=AssertionError),
        mock.patch.object(inspect, "findsource", side_effect=AssertionError),
    ):
        assert step(1.0) == 2
        scale = 3
        assert step(1.0) == 3
    assert codes == [own, own]
    with pytest.raises(jax.errors.TracerBoolConversionError):
        ag.compile(lambda x: x if x > 0 else -x, convert=False)(1.0)


def test_an_exempt_package_is_left_as_it_is(tmp_path, monkeypatch):
    (tmp_path / "theirs.py").write_text("def clip(x):\n    return x if x > 0 else 0 * x\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(source, "LIBRARIES", set(source.LIBRARIES))
    import theirs

    try:
        assert_close(ag.compile(lambda x: theirs.clip(x))(-1.0), jnp.float32(0))
        ag.never_convert("theirs")
        with pytest.raises(TypeError, match="test_sharing.py"):
            ag.compile(lambda x: theirs.clip(x))(-1.0)
    finally:
        del sys.modules["theirs"]
        source.library_of.cache_clear()
    with pytest.raises(ag.CompileError, match="top-level"):
        ag.never_convert("haiku.nets")
