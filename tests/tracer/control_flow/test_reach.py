"""The conversion reaches the user's code wherever it is, and leaves no mark on it."""

import ast
import functools
import gc
import linecache
import weakref

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

from anfgrad.ir.errors import CompileError
from anfgrad.tracer.control_flow.conversion import convert
from tests.support.control_flow import agrees, load, refused, staged


def fold(x, slope=-2.0):
    return x if x > 0 else slope * x


def passing_on(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


class Plain:
    def __init__(self, x=1.0):
        self.x = x if x > 0 else -2 * x

    def __call__(self, x):
        return x if x > 0 else -2 * x

    @property
    def folded(self):
        return self.x if self.x > 0 else 0.0

    @staticmethod
    def static(x):
        return fold(x)


class EquinoxFold(eqx.Module):
    def __call__(self, x, key=None):
        return x if x > 0 else -2 * x


class LinenFold(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x if x > 0 else -2 * x


class LinenOuter(nn.Module):
    def setup(self):
        self.inner = nn.remat(LinenFold)()

    def encode(self, x):
        return self.inner(x) if x < 100 else x


class NnxFold(nnx.Module):
    def __call__(self, x):
        return x if x > 0 else -2 * x


jitted = jax.jit(lambda x, slope: x if x > 0 else slope * x, static_argnums=1)
custom = jax.custom_jvp(lambda x: x if x > 0 else -2 * x)
custom.defjvps(lambda t, _, x: t)
scheduled = optax.scale_by_schedule(lambda count: 1.0 if count > 0 else -2.0)

ROUTES = {
    "partial": functools.partial(fold, slope=-2.0),
    "decorated": passing_on(fold),
    "callable object": Plain(),
    "constructor and property": lambda x: Plain(x).folded,
    "static method": lambda x: Plain.static(x),
    "vmap": lambda x: jax.vmap(fold)(x[None])[0],
    "scan": lambda x: jax.lax.scan(lambda c, _: (fold(c), None), x, length=1)[0],
    "switch": lambda x: jax.lax.switch(0, [fold, jnp.sin], x),
    "checkpoint": jax.checkpoint(fold),
    "jit": lambda x: jitted(x, -2.0),
    "custom_jvp": custom,
    "tree.map": lambda x: jax.tree.map(fold, [x])[0],
    "map": lambda x: sum(map(fold, [x])),
    "optax": lambda x: scheduled.update(x, optax.ScaleByScheduleState((x > 0) * 1))[0],
    "equinox": eqx.nn.Sequential([EquinoxFold()]),
    "equinox filter_jit": eqx.filter_jit(EquinoxFold()),
    "linen": lambda x: LinenFold().apply({}, x),
    "linen method": lambda x: LinenOuter().apply({}, x, method="encode"),
    "nnx": nnx.Sequential(NnxFold()),
}


@pytest.mark.parametrize("route", ROUTES)
def test_reached(route):
    compiled = staged(ROUTES[route])
    assert (compiled(3.0), compiled(-3.0)) == (3.0, 6.0)


def test_a_linen_layer_runs_under_a_traced_condition():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            dense = nn.Dense(2)
            if self.is_initializing() or x.sum() > 0:
                x = dense(x)
            return x

    variables = Model().init(jax.random.key(0), jnp.ones(2))
    agrees(lambda x: Model().apply(variables, x), jnp.ones(2), -jnp.ones(2))


def test_a_linen_variable_changed_under_a_traced_condition_is_refused():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            count = self.variable("stats", "count", lambda: 0)
            if x > 0:  # here
                count.value += 1
            return x

    def f(x):
        return Model().apply({"stats": {"count": 0}}, x, mutable="stats")

    with pytest.raises(CompileError, match=r"\['stats'\]\['count'\]` is changed"):
        jax.make_jaxpr(convert(f))(1.0)


def test_nnx_layers_run_under_a_traced_condition_but_cannot_change():
    def reads(x):
        linear = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        return linear(x) if x.sum() > 0 else x

    def writes(x):
        norm = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
        return norm(x) if x.sum() > 0 else x  # here

    agrees(reads, jnp.ones(2), -jnp.ones(2))
    refused(writes, jnp.ones((3, 2)), match="`norm.mean` is changed")


def test_a_jitted_helper_keeps_its_cache():
    traces = []

    @jax.jit
    def helper(x):
        traces.append(1)
        return 2 * x

    helper(1.0)
    for _ in range(2):
        assert staged(lambda x: helper(x) + helper(x))(1.0) == 4.0
    assert len(traces) == 1


def test_a_function_gets_its_own_code_back_even_after_an_error():
    code = fold.__code__
    with pytest.raises(TypeError):
        staged(fold)(jnp.ones(3))
    assert fold.__code__ is code


def test_closures_and_defaults_never_go_stale():
    scale = 1.0

    def f(x, shift=0.0):
        return x * scale + shift if x > 0 else x

    assert staged(f)(1.0) == 1.0
    scale, f.__defaults__ = 2.0, (5.0,)
    assert staged(f)(1.0) == 7.0


def test_no_function_is_kept_alive():
    def f(x):
        return fold(x)

    convert(f)(1.0)
    reference = weakref.ref(f)
    del f
    gc.collect()
    assert reference() is None


def test_an_edited_file_is_never_run(tmp_path):
    path = tmp_path / "model.py"
    f = load(path, "def f(x, n):\n    return 2 * x if n > 0 else x\n")["f"]
    path.write_text("def f(x, n):\n    return 3 * x if n > 0 else x\n")
    assert staged(functools.partial(f, n=1))(1.0) == 2.0
    with pytest.raises(CompileError, match="model.py:2: .* has changed since it was imported"):
        staged(f)(1.0, 1)
    reloaded = load(path, "def f(x, n):\n    return 40 * x if n > 0 else x\n")["f"]
    assert staged(reloaded)(1.0, 1) == 40.0


def test_a_notebook_cell(monkeypatch):
    """IPython keeps a cell in linecache, and compiles it one statement at a time."""
    name = "<cell 1>"
    cell = "import jax.numpy as jnp\ndef f(x):\n    return jnp.sin(x) if x > 0 else -x\n"
    monkeypatch.setitem(linecache.cache, name, (len(cell), None, cell.splitlines(True), name))
    namespace = {"__name__": "__main__"}
    for statement in ast.parse(cell).body:
        exec(compile(ast.Module([statement], []), name, "exec"), namespace)
    agrees(namespace["f"], 1.0, -1.0)
