"""What `compile` takes and gives, and when it traces again."""

import collections
import enum
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import anfgrad as ag
from anfgrad.dispatch import traces as signatures
from tests.support.api import counted

X = jnp.array([1.0, 2.0, 3.0])
Point = collections.namedtuple("Point", "x y")


def test_pytrees_and_keywords():
    @ag.compile
    def f(tree, *rest, scale=1, shift=0):
        return {"sum": tree["p"].x + tree["p"].y[0] + rest[0], "rest": [None, (scale - shift,)]}

    found = f({"p": Point(np.ones(3), [X]), "none": None}, np.float32(2), shift=1, scale=5)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(found))
    assert (found["sum"].tolist(), found["rest"]) == ([4, 5, 6], [None, (4,)])


@pytest.mark.parametrize(
    "option", [{"static_argnums": 1}, {"static_argnums": [-1]}, {"static_argnames": "shape"}]
)
def test_static_argument_by_position_or_by_name(option):
    f = ag.compile(lambda x, shape: x.reshape(shape), **option)
    assert (f(X, (3, 1)).shape, f(X, shape=(1, 3)).shape) == ((3, 1), (1, 3))


def test_static_values_that_python_calls_equal_are_told_apart():
    f = ag.compile(lambda value: repr(value), static_argnums=0)
    values = [1, 1.0, True, 0.0, -0.0, (1,), (1.0,), np.float32(0.0), np.float32(-0.0)]
    assert [f(value) for value in values] == list(map(repr, values))


def test_strings_functions_and_enums_are_static():
    Mode = enum.IntEnum("Mode", "ADD SUB")
    f = ag.compile(lambda x, fn, mode, name: (fn(x) + [0, 1, -1][mode], name))
    assert f(4.0, jnp.sqrt, Mode.ADD, "a") == (3, "a")
    assert f(4.0, jnp.square, Mode.SUB, "b") == (15, "b")


def test_method():
    class Scaler:
        def __init__(self, scale):
            self.scale = scale

        @ag.compile
        def apply(self, x):
            """Scales."""
            return self.scale * x

    assert [Scaler(scale).apply(2.0) for scale in (3, 4, 5)] == [6, 8, 10]
    assert (Scaler.apply.__name__, Scaler.apply.__doc__) == ("apply", "Scales.")


@pytest.mark.parametrize("key", [jax.random.key(1), jax.random.PRNGKey(1)], ids=["typed", "raw"])
def test_prng_keys(key):
    def f(key):
        key, used = jax.random.split(key)
        return key, jax.random.bits(used, (2,)), jax.random.bits(jax.random.fold_in(captured, 1))

    captured = key
    for found, expected in zip(ag.compile(f)(key), jax.jit(f)(key)):
        assert found.dtype == expected.dtype and (found == expected).all()


def test_weak_types_are_jits():
    def f(x, k):
        return x * k, k * 1, k, k * np.float32(1), jnp.asarray(k, jnp.float32), 2.0, 3

    ours, theirs, half = ag.compile(f), jax.jit(f), X.astype(jnp.bfloat16)
    for k in (2.0, np.float32(2), 2, True, jnp.asarray(2.0), jnp.float32(2)):
        assert list(map(jax.typeof, ours(half, k))) == list(map(jax.typeof, theirs(half, k)))


DTYPES = "bool int4 int8 uint8 int32 uint32 int64 float8_e4m3fn float8_e5m2 bfloat16 float16"


@pytest.mark.parametrize("name", [*DTYPES.split(), "float32", "float64", "complex64", "complex128"])
def test_dtype(name):
    dtype = jnp.dtype(name)

    def f(system, x):
        g = lambda x: x * (x + jnp.ones((), dtype) * jnp.ones((), dtype))
        if not jnp.issubdtype(dtype, jnp.inexact):
            return [g(x)]
        return g(x), system.grad(lambda x: g(x).real.astype(jnp.float32).sum())(x)

    with jax.enable_x64(name in ("int64", "float64", "complex128")):
        x = np.array([0, 1, 2]).astype(dtype)
        for found, expected in zip(ag.compile(f)(ag, x), jax.jit(lambda x: f(jax, x))(x)):
            assert found.dtype == dtype
            assert found.tolist() == expected.tolist()


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray], ids=["numpy", "jax"])
def test_captured_arrays_are_inputs_of_the_executable(place, monkeypatch):
    table, lowered = place(np.arange(1, 4097, dtype=np.float32)), []
    lookup = jax.jit(lambda y: y * table)
    scaled = jax.custom_jvp(lambda y: y * table)
    scaled.defjvps(lambda t, out, y: t * table)

    def loss(x):
        looped = lax.scan(lambda y, _: (ag.cell(lookup)(y) / table, None), x * table, length=2)[0]
        return scaled(looped)[2]

    real = jax.stages.Lowered.compile
    spy = lambda self, *args: lowered.append(self.as_text()) or real(self, *args)
    monkeypatch.setattr(jax.stages.Lowered, "compile", spy)
    assert ag.compile(ag.value_and_grad(loss))(2.0) == (18, 9)
    assert lowered and all(len(text) < table.nbytes for text in lowered)


def test_captured_numpy_array_is_read_once_as_under_jit():
    table = np.ones(3, np.float32)
    f = ag.compile(lambda x: (x * table, table))
    f(X)
    table[:] = 7
    assert [y.tolist() for y in f(X)] == [[1, 2, 3], [1, 1, 1]]


def test_one_trace_for_each_signature():
    f, traces = counted(lambda x, k=1.0: x * k)
    calls = [(X,), (X[:2],), (X.astype(int),), (X, 2.0), (X, 2), ([X][0], np.float32(2))]
    for args in calls * 2 + [(X + 1, 3.0), (X * 2,)]:
        f(*args)
    assert len(traces) == len(calls)


def test_settings_are_part_of_the_signature():
    f = ag.compile(lambda x: x * jnp.arange(3).sum().astype(float))
    assert f(X).dtype == np.float32
    with jax.enable_x64(True):
        assert f(X).dtype == np.float64


def test_cache_forgets_the_least_recently_used(monkeypatch):
    monkeypatch.setattr(signatures, "CACHED_SIGNATURES", 2)
    f, traces = counted(lambda name: name)
    counts = [(f(name), len(traces))[1] for name in "abacab"]
    assert counts == [1, 2, 2, 3, 3, 4]


def test_threads_share_one_trace_for_each_signature():
    f, traces = counted(lambda x, k: x * k, static_argnums=1)
    start = threading.Barrier(6)

    def work(i):
        start.wait()
        return [float(f(float(i), k)) for k in (2, 3) * 20]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(6))) == [[2 * i, 3 * i] * 20 for i in range(6)]
    assert len(traces) == 2


def test_leaf_returned_unchanged_is_the_same_array():
    frozen = jnp.ones(4)
    found = ag.compile(lambda tree: {**tree, "w": tree["w"] + 1})({"w": X, "frozen": frozen})
    assert found["frozen"] is frozen


def test_empty_arrays_and_no_arguments():
    assert ag.compile(lambda: None)() is None
    assert ag.compile(lambda: jnp.arange(2))().tolist() == [0, 1]
    assert ag.compile(ag.grad(lambda x: jnp.sin(x).sum()))(X[:0]).shape == (0,)


def test_interpreter_agrees_and_compiles_no_step(monkeypatch):
    def f(x, n):
        y = lax.fori_loop(0, n, lambda i, y: lax.cond(i > 0, jnp.square, jnp.abs, y), x)
        return lax.scan(lambda total, row: (total + ag.cell(jnp.square)(row), row), 0.0, y)[0]

    expected = ag.compile(ag.value_and_grad(f))(X, 2)
    monkeypatch.delattr(jax.stages.Lowered, "compile")
    found = ag.compile(ag.value_and_grad(f), interpret=True)(X, 2)
    for pair in zip(found, expected):
        assert_array_equal(*pair, strict=True)
    assert (found[0], found[1].tolist()) == (98, [4, 32, 108])


def test_static_argnums_on_a_builtin_with_no_signature():
    x = jnp.arange(2.0).reshape(1, 2)
    found, expected = (jit(getattr, static_argnums=1)(x, "T") for jit in (ag.compile, jax.jit))
    assert found.tolist() == expected.tolist()


def test_a_ref_is_returned_only_where_jax_jit_returns_one():
    ref = jax.new_ref(jnp.ones(2))
    with pytest.raises(ValueError, match="cannot be returned"):
        jax.jit(lambda ref: ref)(ref)
    with pytest.raises(ag.CompileError, match=r"returns a ref.*`ref\[\.\.\.\]`"):
        ag.compile(lambda ref: ref)(ref)
    jax.config.update("jax_mutable_array_checks", False)
    try:
        found, expected = (jit(lambda ref: ref)(ref) for jit in (ag.compile, jax.jit))
    finally:
        jax.config.update("jax_mutable_array_checks", True)
    assert type(found) is type(expected) and found.tolist() == expected.tolist()
