"""Each mistake is reported with the user's line and its cause, and does no lasting harm."""

import contextlib
import inspect
import pathlib
import pickle
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive

import anfgrad as ag

X = jnp.array([1.0, 2.0])
LINES = pathlib.Path(__file__).read_text().splitlines()
RUNNERS = pytest.mark.parametrize("run", [lambda f: f, ag.compile], ids=["eager", "compiled"])


@contextlib.contextmanager
def refused(cause, kind=ag.CompileError):
    """The message must start at a line of the calling test that is marked as the culprit."""
    source, start = inspect.getsourcelines(inspect.stack(0)[2].frame)
    with pytest.raises(kind, match=cause) as caught:
        yield
    line = int(re.match(rf"{re.escape(__file__)}:(\d+): ", str(caught.value))[1])
    assert start <= line < start + len(source)
    assert LINES[line - 1].endswith("# culprit")


@RUNNERS
def test_loss_that_is_not_a_real_scalar(run):
    f = run(lambda x: ag.grad(lambda x: x * x)(x))  # culprit
    for x, shown in [(X, r"f32\[2\]"), (1j, r"c64\[\]")]:
        with refused(f"real scalar.*{shown}"):
            f(x)
    assert f(3.0) == 6


@RUNNERS
def test_integer_to_differentiate(run):
    f = run(ag.grad(lambda x: 1.5 * x))
    with refused("argument 0.*int"):
        f(3)  # culprit
    assert f(3.0) == 1.5


@pytest.mark.parametrize("bad", [[2, 1], np.array([2, 1]), {"rows": 2}])
def test_unhashable_static_argument(bad):
    f = ag.compile(lambda x, shape: x.reshape(shape), static_argnames="shape")
    for _ in range(2):
        with refused(f"`shape` is an unhashable {type(bad).__name__}"):
            f(X, bad)  # culprit
        assert f(X, (2, 1)).shape == (2, 1)


@RUNNERS
def test_shape_mismatch(run):
    def loss(x, y):
        return (x + y).sum()  # culprit

    f = run(ag.grad(loss))
    with refused(r"incompatible shapes.*\(2,\), \(3,\)", TypeError):
        f(X, jnp.ones(3))
    assert f(X, X).tolist() == [1, 1]


@pytest.mark.parametrize("how", ["passed", "captured"])
def test_leaked_tracer(how):
    box = []
    ag.compile(lambda x: box.append(x * 2))(X)
    f = ag.compile(lambda x: x + (box[0] if how == "captured" else 1))
    with refused("leak"):
        f(box[0] if how == "passed" else X)  # culprit
    box[0] = 1
    assert f(X).tolist() == [2, 3]


def test_leaked_tracer_after_a_good_call():
    box, f = [], ag.compile(lambda x: box.append(x) or x + 1)
    f(X)
    with refused("leak"):
        f(box[0])  # culprit
    assert f(X).tolist() == [2, 3]


def test_leaked_tracer_in_an_eager_gradient():
    box = []
    ag.compile(box.append)(1.0)
    f = ag.grad(lambda x: x * box[0])
    with refused("leak"):
        f(1.0)  # culprit
    box[0] = 3.0
    assert f(1.0) == 3


@RUNNERS
def test_primitive_with_no_derivative(run):
    def loss(x, y):
        return x * jax.pure_callback(np.square, jax.ShapeDtypeStruct((), X.dtype), y)  # culprit

    f = run(lambda x, y, by: ag.grad(loss, len(by))(x, y))
    with refused("cannot differentiate `pure_callback`"):
        f(2.0, 3.0, "y")
    assert f(2.0, 3.0, "") == 9


def test_unknown_primitive_is_named():
    mystery = Primitive("mystery")
    mystery.def_abstract_eval(lambda x: x)
    with refused("cannot differentiate `mystery`"):
        ag.grad(lambda x: mystery.bind(x))(1.0)  # culprit


def test_misuse_of_grad_and_vjp():
    with refused("argnums"):
        ag.grad(jnp.sin, 1)(1.0)  # culprit
    with refused("must return a pair"):
        ag.grad(jnp.sin, has_aux=True)(1.0)  # culprit
    _, pullback = ag.vjp(jnp.square, X)
    with refused(r"cotangent is f32\[3\]"):
        pullback(jnp.ones(3))  # culprit
    assert pullback(X)[0].tolist() == [2, 8]


def test_misuse_of_compile():
    with refused("jax.device_put"):
        ag.compile(jnp.sin, device=None)  # culprit
    with refused("no such argument"):
        ag.compile(lambda x: x, static_argnames="mode")  # culprit
    with refused("no such argument"):
        ag.compile(lambda x: x, donate_argnums=1)  # culprit
    with refused("not a tree prefix"):
        ag.compile(lambda x: (x, x), out_shardings=(None,) * 3)(X)  # culprit


def test_error_survives_pickling():
    error = ag.CompileError("cause.", "Next step.", "train.py:3")
    assert str(pickle.loads(pickle.dumps(error))) == "train.py:3: cause. Next step."


def test_result_that_hides_arrays_in_a_plain_object():
    def f(x):
        return x, types.SimpleNamespace(doubled=2 * x)

    for transformed in (ag.compile(f), ag.grad(f, has_aux=True)):
        with pytest.raises(ag.CompileError, match="SimpleNamespace that holds traced values"):
            transformed(1.0)


@pytest.mark.parametrize("use", [lambda x: float(x), lambda x: np.asarray(x), lambda x: x[3]])
def test_jax_s_own_error_is_headed_by_the_user_s_line(use):
    where = f"{__file__}:{use.__code__.co_firstlineno}: "
    with pytest.raises((TypeError, IndexError), match=f"^{re.escape(where)}"):
        ag.compile(use)(1.0)
