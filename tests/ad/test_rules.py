"""Every rule, at smooth points, against JAX and finite differences to second order."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core.primitives import add_jaxvals_p

from anfgrad.ad.rules import RULES
from anfgrad.ir.memory_spaces import DEVICE, HOST
from tests.support.gradient_check import check_gradients
from tests.support.gradient_check import random_array as array

X, Y = array(3), array(3, seed=1)
POSITIVE = array(3, low=0.5, high=2.0)
MATRIX, CUBE = array(3, 4), array(2, 3, 4)
Z, W = array(3, dtype=complex), array(3, dtype=complex, seed=1)


def each(names, *args):
    """Leaves out the functions that this version of JAX lacks."""
    return {name: (getattr(lax, name), *args) for name in names.split() if hasattr(lax, name)}


def dot(contracted, batch=((), ()), **options):
    return partial(lax.dot_general, dimension_numbers=(contracted, batch), **options)


def conv(strides, padding, **options):
    return partial(lax.conv_general_dilated, window_strides=strides, padding=padding, **options)


def pool(start, combine, *window):
    return lambda x: lax.reduce_window(x, start, combine, *window)


ARITHMETIC = {
    **each("neg square abs one_minus_square", X),
    **each("add sub mul div", array(2, 1), array(1, 3)),
    "add_any": (add_jaxvals_p.bind, X, Y),
    "scalar operands": (lambda x, s: s / x - x * s, X, array()),
    "rem": (lax.rem, 7 * X, POSITIVE),
    "pow": (lax.pow, POSITIVE, Y),
    "pow with exponent 0": (lax.pow, POSITIVE, np.zeros(())),
    "pow with integer exponents": (lambda x: lax.pow(x, np.array([-2, 0, 3])), X),
    "integer_pow": (lambda x: [lax.integer_pow_p.bind(x, y=n) for n in (-2, 0, 1, 2, 3)], X),
    "steps": (lambda x: x * lax.sign(x) * lax.floor(x) + lax.ceil(x) + lax.round(x), 5 * X),
}

TRANSCENDENTAL = {
    **each("exp exp2 expm1 log1p logistic cbrt erf erfc erf_inv", X),
    **each("sin cos tan asin acos atan sinh cosh tanh asinh atanh", X),
    **each("log log2 sqrt rsqrt", POSITIVE),
    "acosh": (lax.acosh, 1 + POSITIVE),
    "atan2": (lax.atan2, X, Y),
}

SELECTION = {
    **each("max min", MATRIX, array(1, 4)),
    "where": (lambda x, y: lax.select(np.array([True, False, True]), x, y), X, Y),
    "scalar predicate": (lambda x, y: lax.select(x[0] > 0, x, y), X, Y),
    "three cases": (partial(lax.select_n, np.array([2, 0, 1])), X, Y, POSITIVE),
    "clamp": (lax.clamp, -POSITIVE, np.array([-3.0, 0.1, 3.0]), POSITIVE),
    "clamp between scalars": (lambda x: lax.clamp(-0.4, x, 0.3), MATRIX),
}

COMPLEX = {
    **each("real imag conj abs", Z),
    "complex": (lax.complex, X, Y),
    "conj of a real": (lax.conj, X),
    "real to complex": (lambda x: x.astype(complex), X),
    "copy": (jnp.copy, Z),
    "arithmetic": (lambda z, w: z * w + z / w - z**w + z**3, Z, W),
    "exponentials": (lambda z: lax.exp(z) + lax.log(z) + lax.sqrt(z) + lax.rsqrt(z), Z),
    "inverses": (lambda z: lax.asin(z) + 2 * lax.acos(z) + lax.asinh(z) + lax.atanh(z), Z),
    "reductions": (lambda z: jnp.cumsum(z) * jnp.prod(z), Z),
    "dot with a real": (jnp.matmul, Z, MATRIX),
    "conv": (conv((1,), "SAME"), array(1, 2, 4, dtype=complex), array(1, 2, 2, dtype=complex)),
}

SHAPES = {
    "reshape": (lambda x: lax.reshape(x, (4, 6)), CUBE),
    "reshape in another order": (lambda x: lax.reshape(x, (4, 6), (1, 2, 0)), CUBE),
    "squeeze": (lambda x: lax.squeeze(x, (0, 2)), array(1, 3, 1)),
    "transpose": (lambda x: lax.transpose(x, (1, 2, 0)), CUBE),
    "rev": (lambda x: lax.rev(x, (0, 2)), CUBE),
    "broadcast": (lambda x: lax.broadcast_in_dim(x, (2, 3, 1, 4), (1, 3)), array(3, 1)),
    "tile": (lambda x: lax.tile(x, (2, 3)), MATRIX),
    "concatenate": (lambda *xs: lax.concatenate(xs, 1), MATRIX, array(3, 1), array(3, 2)),
    "split": (lambda x: lax.split(x, (1, 2, 1), 1)[:2], MATRIX),
    "stack": (lambda *xs: lax.stack(xs, 1), X, Y),
    "unstack": (lambda x: lax.unstack(x, 1)[1:], CUBE),
    "pad": (lambda x, v: lax.pad(x, v, [(1, 2, 1), (0, 1, 0)]), MATRIX, array()),
    "pad that crops": (lambda x, v: lax.pad(x, v, [(-1, 2, 2), (1, -2, 0)]), MATRIX, array()),
}

REDUCTIONS = {
    **each("cumsum", MATRIX),
    "cumsum in reverse": (lambda x: lax.cumsum(x, 1, reverse=True), MATRIX),
    "sum": (lambda x: lax.reduce_sum(x, (2, 0)), CUBE),
    "max": (lambda x: lax.reduce_max(x, (1,)), CUBE),
    "min": (lambda x: lax.reduce_min(x, (0, 2)), CUBE),
    "prod": (lambda x: lax.reduce_prod(x, (1, 0)), array(2, 2, 3)),
    "prod with zeros": (lambda x: jnp.prod(x, 1), np.array([[2.0, 0, 3], [0, 5, 0]])),
}

DOTS = {
    "inner": (jnp.dot, X, Y),
    "outer": (dot(((), ())), X, MATRIX),
    "dense layer": (jnp.matmul, CUBE, array(4, 2)),
    "crossed contraction": (dot(((2, 0), (0, 1))), CUBE, array(4, 2, 5)),
    "crossed batch": (dot(((1,), (3,)), ((2, 0), (1, 2))), CUBE, array(5, 4, 2, 3)),
    "precision": (dot(((0,), (0,)), precision=("highest", "default")), MATRIX, X),
    "integer operand": (lambda x: lax.dot(x, np.arange(6).reshape(3, 2)), X),
}

WINDOWS = {
    "strided conv": (
        conv((2, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")),
        array(2, 5, 4, 2),
        array(3, 2, 2, 3),
    ),
    "dilated conv": (
        conv((3,), [(-1, 4)], lhs_dilation=(2,), rhs_dilation=(3,)),
        array(2, 2, 6),
        array(3, 2, 2),
    ),
    "feature groups": (
        conv((1,), "VALID", feature_group_count=2, dimension_numbers=("CWN", "IWO", "WNC")),
        array(4, 5, 3),
        array(2, 2, 6),
    ),
    "batch groups": (conv((2,), "SAME", batch_group_count=2), array(6, 2, 5), array(4, 2, 2)),
    "sum pool": (pool(0.0, lax.add, (2, 3), (1, 2), "SAME"), MATRIX),
    "abutting sum pool": (pool(0.0, lax.add, (2, 3), (2, 3), [(1, 0), (0, 0)]), MATRIX),
    "dilated sum pool": (pool(0.0, lax.add, (2,), (3,), [(1, 2)], (2,), (3,)), array(6)),
    "max pool": (pool(-np.inf, lax.max, (2, 3), (1, 2), "SAME"), MATRIX),
    "min pool": (pool(np.inf, lax.min, (2, 2), (2, 2), "VALID"), MATRIX),
}

REPEATED, OUT_OF_BOUNDS = np.array([2, 0, 2]), np.array([1, 7, -9, 1])
PER_ROW = np.array([[0, 3], [1, 1], [2, 0]])
INDEXING = {
    "slice": (lambda x: x[1:, :2], MATRIX),
    "strided slice": (lambda x: lax.slice(x, (0, 1), (3, 4), (2, 3)), MATRIX),
    "clamped dynamic slice": (lambda x: lax.dynamic_slice(x, (2, -5), (2, 2)), MATRIX),
    "clamped update": (lambda x, u: lax.dynamic_update_slice(x, u, (-4, 3)), MATRIX, array(2, 2)),
    "gather": (lambda x: x[:, REPEATED], CUBE),
    "gather that clips": (lambda x: x.at[OUT_OF_BOUNDS].get(mode="clip"), MATRIX),
    "gather that fills": (lambda x: x.at[OUT_OF_BOUNDS].get(mode="fill", fill_value=2), MATRIX),
    "batched gather": (lambda x: jax.vmap(lambda row, i: row[i])(x, PER_ROW), MATRIX),
    "scatter-add": (lambda x, u: x.at[REPEATED, 1:3].add(u), MATRIX, array(3, 2)),
    "scatter-add that drops": (lambda x, u: x.at[OUT_OF_BOUNDS].add(u), X, array(4)),
    "scatter-add that clips": (lambda x, u: x.at[OUT_OF_BOUNDS].add(u, mode="clip"), X, array(4)),
    "batched scatter-sub": (
        lambda x, u: jax.vmap(lambda row, i, u: row.at[i].subtract(u))(x, PER_ROW, u),
        MATRIX,
        array(3, 2),
    ),
}

DERIVED = {
    "cholesky": (jnp.linalg.cholesky, MATRIX @ MATRIX.T + np.eye(3)),
    "fft": (jnp.fft.rfft, array(4)),
    "sort": (jnp.sort, X),
    "cumprod": (lax.cumprod, X),
    "lgamma": (lax.lgamma, POSITIVE),
    "scatter": (lambda x, u: x.at[1].set(u), X, array()),
    "tanh at a given accuracy": (partial(lax.tanh, accuracy=lax.AccuracyMode.HIGHEST), X),
}

FAMILIES = {
    "arithmetic": ARITHMETIC,
    "transcendental": TRANSCENDENTAL,
    "selection": SELECTION,
    "complex": COMPLEX,
    "shapes": SHAPES,
    "reductions": REDUCTIONS,
    "dots": DOTS,
    "windows": WINDOWS,
    "indexing": INDEXING,
    "derived": DERIVED,
}

# Rounding makes finite differences meaningless here.
ROUNDED = {
    "reduce_precision": (lambda x: lax.reduce_precision(x, 8, 10), X),
    "narrowing cast": (lambda x: x.astype(np.float32), X.astype(np.float64)),
}

# JAX 0.10 raises on the first three, and has the wrong sign for the last.
BEYOND_JAX = {
    "to the host and back": (lambda x: jax.device_put(jax.device_put(x**2, HOST), DEVICE), X),
    "scalar bounds": (lax.clamp, -0.4, MATRIX, 0.3),
    "broadcast that reorders": (lambda x: lax.broadcast_in_dim(x, (4, 5, 2, 3), (2, 3, 0)), CUBE),
    "acosh in the left half plane": (lax.acosh, Z - 2),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_rules_agree_with_jax_and_finite_differences(family):
    check_gradients(FAMILIES[family])


def test_rounding_rules_agree_with_jax():
    check_gradients(ROUNDED, finite_differences=False)


def test_rules_are_right_where_jax_is_not():
    check_gradients(BEYOND_JAX, against_jax=False)


def covered_primitives(jaxpr):
    for equation in jaxpr.eqns:
        rule = RULES.get(equation.primitive)
        if equation.primitive.name == "jit":
            yield from covered_primitives(equation.params["jaxpr"].jaxpr)
        elif (
            rule
            and jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.inexact)
            and rule.covers(*(operand.aval for operand in equation.invars), **equation.params)
        ):
            yield equation.primitive


def test_every_rule_has_a_case():
    exercised = set()
    with jax.enable_x64(True):
        for family in (*FAMILIES.values(), ROUNDED, BEYOND_JAX):
            for fn, *args in family.values():
                exercised.update(covered_primitives(jax.make_jaxpr(fn)(*args).jaxpr))
    assert set(RULES) - exercised == set()
