"""Checks our derivatives of any function, to second order, against JAX and finite differences.

    check_gradient(lambda x, y: jnp.tanh(x @ y), random_array(2, 3), random_array(3, 4))

Arguments are pytrees of floating or complex arrays, all differentiated. Close over the rest.
"""

import zlib

import jax
import jax.numpy as jnp
import numpy as np

import anfgrad as ag

STEP = 1e-6
TOLERANCE_BY_BITS = {16: 4e-2, 32: 2e-4, 64: 1e-9}
FINITE_DIFFERENCE_TOLERANCE = 1e-6


def random_array(*shape, low=-1.0, high=1.0, dtype=np.float64, seed=0):
    """The same array for the same arguments. Bounds hold for real and imaginary parts alike."""
    rng = np.random.default_rng(zlib.crc32(repr((shape, low, high, seed)).encode()))
    real, imaginary = rng.uniform(low, high, (2, *shape))
    is_complex = jnp.issubdtype(dtype, jnp.complexfloating)
    return np.asarray(real + 1j * imaginary if is_complex else real).astype(dtype)


def check_gradient(fn, *args, **options):
    check_gradients({getattr(fn, "__name__", "fn"): (fn, *args)}, **options)


def check_gradients(cases, *, order=2, against_jax=True, finite_differences=True):
    """Checks `{name: (fn, *args)}`. The cases share one compilation, which is most of the cost.

    JAX is matched wherever its answer is finite. Finite differences need 64-bit arguments away
    from any kink.
    """
    assert against_jax or finite_differences, "nothing to check against"
    points = {name: jax.tree.map(np.asarray, tuple(case[1:])) for name, case in cases.items()}
    directions = _random_like(points, seed=1)

    def derivatives_by(system):
        return lambda points: {
            name: _derivatives(system, case[0], points[name], directions[name], order)
            for name, case in cases.items()
        }

    with jax.enable_x64(True):
        ours = ag.compile(derivatives_by(ag))
        found = jax.device_get(ours(points))
        if against_jax:
            theirs = jax.jit(derivatives_by(jax))
            expected = jax.device_get(theirs(points))
            for name in cases:
                _compare_with_jax(name, found[name], expected[name], points[name])
        if finite_differences:
            ahead, behind = (
                jax.device_get(ours(jax.tree.map(lambda x, d: x + step * d, points, directions)))
                for step in (STEP, -STEP)
            )
            slopes = jax.tree.map(lambda a, b: (a - b) / (2 * STEP), ahead, behind)
            for name in cases:
                _compare_with_slopes(name, found[name], slopes[name], directions[name])


def _random_like(tree, seed):
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(
        random_array(*x.shape, low=0.5, high=1.5, dtype=x.dtype, seed=(seed, i))
        for i, x in enumerate(leaves)
    )


def _pair(cotangents, tangents):
    """JAX's pairing of the two, which takes no conjugate."""
    pairs = zip(jax.tree.leaves(cotangents), jax.tree.leaves(tangents), strict=True)
    return sum((cotangent * tangent).real.sum() for cotangent, tangent in pairs)


def _derivatives(system, fn, point, direction, order):
    """A scalar made from `fn`, its gradient, and its Hessian times `direction`."""

    def loss(point):
        results = [y for y in jax.tree.leaves(fn(*point)) if jnp.issubdtype(y.dtype, jnp.inexact)]
        # Curved, so that the second order differentiates the pullback of a linear rule too.
        weights = [w + 0.25 * y for w, y in zip(_random_like(results, seed=2), results)]
        return _pair(results, weights)

    def slope(point):
        value, gradient = system.value_and_grad(loss)(point)
        return _pair(gradient, direction), (value, gradient)

    if order == 1:
        return system.value_and_grad(loss)(point)
    curvature, (value, gradient) = system.grad(slope, has_aux=True)(point)
    return value, gradient, curvature


def _assert_close(found, expected, tolerance, message):
    found, expected = (np.asarray(x).astype(np.complex128) for x in (found, expected))
    finite = np.isfinite(expected)
    scale = max(1.0, np.abs(expected[finite]).max(initial=0.0))
    np.testing.assert_allclose(
        found[finite], expected[finite], rtol=0, atol=tolerance * scale, err_msg=message
    )


def _compare_with_jax(name, found, expected, point):
    tolerance = max(TOLERANCE_BY_BITS[jnp.finfo(x.dtype).bits] for x in jax.tree.leaves(point))
    assert jax.tree.structure(found) == jax.tree.structure(expected), name
    for order, trees in enumerate(zip(found, expected)):
        message = f"{name}: derivative {order} differs from JAX's"
        for ours, theirs in zip(*map(jax.tree.leaves, trees)):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), message
            _assert_close(ours, theirs, tolerance, message)


def _compare_with_slopes(name, found, slopes, direction):
    """Along `direction`, the slope of each derivative is the next derivative."""
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(slopes)), f"{name} is not finite"
    for order, trees in enumerate(zip([_pair(found[1], direction), *found[2:]], slopes), 1):
        message = f"{name}: derivative {order} differs from finite differences"
        for ours, measured in zip(*map(jax.tree.leaves, trees)):
            _assert_close(ours, measured, FINITE_DIFFERENCE_TOLERANCE, message)
