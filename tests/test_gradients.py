"""The options of `grad` and `value_and_grad`, against JAX's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import anfgrad as ag

RUNNERS = pytest.mark.parametrize("run", [lambda f: f, ag.compile], ids=["eager", "compiled"])
X, ROWS = np.float32([1, 2, 3]), np.int32([2, 0])


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected)):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if a.dtype != jax.dtypes.float0:
            np.testing.assert_allclose(a, b, rtol=1e-5)


@RUNNERS
@pytest.mark.parametrize("argnums", [(0, 1), 1], ids=["mixed", "only integers"])
def test_allow_int(run, argnums):
    def loss(tree, n):
        return (tree["x"][tree["rows"]] ** 2).sum() * n

    args = {"x": X, "rows": ROWS, "flag": True, "key": jax.random.key(0)}, 3
    expected = jax.jit(jax.value_and_grad(loss, argnums, allow_int=True))(*args)
    assert_same(run(ag.value_and_grad(loss, argnums, allow_int=True))(*args), expected)


def test_allow_int_covers_weights():
    weights = [ag.Parameter(2), ag.Parameter(3.0)]
    found = ag.grad(lambda: weights[0] * weights[1].value, None, allow_int=True, weights=weights)()
    assert found[0].dtype == jax.dtypes.float0 and found[1] == 2


@RUNNERS
def test_holomorphic_to_second_order(run):
    def both(system):
        slope = system.grad(lambda z: jnp.sin(z) * z**2, 0, False, True)
        return system.value_and_grad(slope, holomorphic=True)

    assert_same(run(both(ag))(1 + 2j), jax.jit(both(jax))(1 + 2j))


@pytest.mark.parametrize(
    ("fn", "x", "holomorphic", "message"),
    [
        (lambda x: x * 1j, 1.0, True, "must be complex, not f32.*astype"),
        (jnp.abs, 1j, True, "needs a complex scalar.*Leave it out"),
        (jnp.sin, 1j, False, "needs a real scalar.*holomorphic=True"),
    ],
)
def test_what_jax_refuses_of_complex_numbers_is_refused(fn, x, holomorphic, message):
    with pytest.raises(TypeError):
        jax.eval_shape(jax.grad(fn, holomorphic=holomorphic), x)
    with pytest.raises(ag.CompileError, match=message):
        ag.grad(fn, holomorphic=holomorphic)(x)


def test_decorators_take_options():
    @ag.grad(argnums=1, has_aux=True)
    def slope(a, x):
        return a * x, "aux"

    assert slope(2.0, 3.0) == (2, "aux") and slope.__name__ == "slope"
    assert ag.value_and_grad(argnums=1)(lambda a, x: a * x)(2.0, 3.0) == (6, 2)
    with pytest.raises(ag.CompileError, match="not a int. Pass its options by name"):
        ag.grad(1)
