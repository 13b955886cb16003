"""An operand that JAX gives no cotangent gets none, since a real zero could meet an infinity."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.custom_derivatives import SymbolicZero

import anfgrad as ag

X = np.array([0.0, 1.0, 3.0], np.float32)

scaled = jax.custom_vjp(lambda x, scale: x * scale)
scaled.defvjp(lambda x, scale: (x * scale, scale), lambda scale, ct: (ct * scale, None))
shifted = jax.custom_jvp(lambda x, shift: x + shift)
shifted.defjvps(lambda t, *_: t, None)
frozen = jax.custom_jvp(lambda x: x)
frozen.defjvp(lambda xs, _: (xs[0], SymbolicZero(jax.typeof(xs[0]))), symbolic_zeros=True)


def root(x, guess):
    return lax.custom_root(
        lambda y: 2 * y - x, guess, lambda f, y: y - f(y) / 2, lambda g, y: y / 2
    )


# Each takes `x`, and a value whose slope is infinite and which gets no cotangent.
USES = {
    "sort key": lambda x, steep: lax.sort_key_val(steep, x)[1][:2],
    "custom_vjp": scaled,
    "custom_jvp": shifted,
    "symbolic zero": lambda x, steep: x * frozen(steep),
    "first guess of a root": root,
    "first guess of cg": lambda x, steep: jax.scipy.sparse.linalg.cg(lambda v: 2 * v, x, steep)[0],
    "error_if": lambda x, steep: eqx.error_if((x, steep), x[0] > 5, "large")[0],
    "barrier": lambda x, steep: lax.optimization_barrier((x, steep))[0],
    "zeroth power": lambda x, steep: x * steep**0,
    "rounding": lambda x, steep: x * jnp.floor(steep) + jnp.sign(steep),
    "refused after rounding": lambda x, steep: x * eqx.internal.nondifferentiable(jnp.floor(steep)),
}
AROUND = {
    "plain": lambda use: use,
    "checkpoint": jax.checkpoint,
    "branch": lambda use: lambda *args: lax.cond(args[0][1] > 0, use, lambda *a: -use(*a), *args),
    "loop": lambda use: lambda *args: lax.map(lambda scale: scale * use(*args), X),
}


@pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_the_gradient_is_finite_where_jax_s_is(use, around):
    def loss(x):
        return jnp.sin(around(use)(x, jnp.sqrt(x))).sum()

    expected = jax.jit(jax.grad(loss))(X)
    found = ag.compile(ag.grad(loss))(X)
    is_finite = np.isfinite(expected)
    assert is_finite[1:].all()
    np.testing.assert_allclose(found[is_finite], expected[is_finite], 1e-5)
