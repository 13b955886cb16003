"""Code that runs under `eqx.filter_jit`, and needs the value of a number that is traced here."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest

import anfgrad as ag

X = np.float32([1, 2, 3])


def sliced(x, seed, n):
    return x[:n] + seed


def sliced_in_a_gradient(x, seed, n):
    return ag.grad(lambda x: x[: n + 1].sum())(x) + seed


def dropped(x, seed, n):
    return eqx.nn.Dropout()(x + seed, inference=n)


def branched(x, seed, n):
    return x if n else x[:1]


@pytest.mark.parametrize(
    ("fn", "n", "kind"),
    [
        (sliced, 2, IndexError),
        (sliced_in_a_gradient, 1, IndexError),
        (dropped, True, ag.CompileError),
        (branched, False, ag.CompileError),
    ],
)
def test_the_error_names_the_one_argument_and_its_advice_works(fn, n, kind):
    with pytest.raises(kind, match=f"`n` is a Python {type(n).__name__}") as caught:
        ag.compile(fn)(X, 7, n=n)
    message = str(caught.value)
    assert message.startswith(__file__) and "`seed`" not in message
    assert "static_argnames='n'" in message
    found = ag.compile(fn, static_argnames="n")(X, 7, n=n)
    np.testing.assert_array_equal(found, eqx.filter_jit(fn)(X, 7, n=n))


def earlier(x, n, m):
    size = n + m
    return jnp.zeros(size)


@pytest.mark.parametrize(
    ("fn", "args", "advice"),
    [
        (earlier, (X, 1, 2), r"static_argnames=\('n', 'm'\)"),
        (lambda *args: args[0][: args[1]], (X, 1), r"static_argnums=\(1,\)"),
        (lambda x, c: x[: c["n"]], (X, {"n": 1}), r"`c\['n'\]`.*an argument of its own"),
        (lambda x, n: ag.compile(sliced)(x, 0.0, n), (X, 1), "static_argnames='n'"),
    ],
)
def test_advice_fits_how_the_number_is_passed(fn, args, advice):
    with pytest.raises((TypeError, IndexError), match=advice):
        ag.compile(fn)(*args)


@pytest.mark.parametrize(("fn", "n"), [(sliced, np.int32(1)), (lambda x, seed, n: x @ n, 1)])
def test_other_errors_blame_no_number(fn, n):
    with pytest.raises((ValueError, IndexError)) as caught:
        ag.compile(fn)(X, 7, n)
    assert "static_argnames" not in str(caught.value)
