"""Sums, products, powers and rounding."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core.primitives import add_jaxvals_p

from anfgrad.ad.rules.common import cast, is_complex, one_where_zero, unchanged
from anfgrad.ad.rules.registry import define_elementwise


def _negated(ct: Array, *_: Any, **__: Any) -> Array:
    return lax.neg(ct)


def _divisor(ct: Array, out: Array, x: Array, y: Array) -> Array:
    # Squaring the reciprocal first, or using `out`, overflows sooner.
    reciprocal = lax.reciprocal(y)
    return ct * -reciprocal * reciprocal * x


def _modulus(ct: Array, out: Array, x: Array, y: Array) -> Array:
    quotient = x / y
    return -ct * (lax.sign(quotient) * lax.floor(lax.abs(quotient)))


def _base(ct: Array, out: Array, x: Array, y: Array) -> Array:
    # x ** 0 is flat, but y * x ** (y - 1) is 0 * inf at x = 0. A real exponent is only held back at
    # that point: anywhere else, the mixed second derivative needs the true x ** -1.
    is_flat = y == 0
    if jnp.issubdtype(y.dtype, jnp.inexact):
        is_flat &= x == 0
    y = cast(y, x.dtype)
    return ct * (y * lax.pow(x, y - cast(~is_flat, x.dtype)))


def _exponent(ct: Array, out: Array, x: Array, y: Array) -> Array:
    return ct * (lax.log(one_where_zero(x)) * out)


def _integer_pow(ct: Array, out: Array, x: Array, *, y: int) -> Array:
    if y == 1:
        return ct
    return ct * (y * lax.integer_pow(x, y - 1))


def _abs(ct: Array, out: Array, x: Array) -> Array:
    if is_complex(x.dtype):
        return cast(ct / one_where_zero(out), x.dtype) * lax.conj(x)
    return lax.select(x >= 0, ct, -ct)


define_elementwise(lax.add_p, unchanged, unchanged)
define_elementwise(add_jaxvals_p, unchanged, unchanged)
define_elementwise(lax.sub_p, unchanged, _negated)
define_elementwise(lax.neg_p, _negated)
define_elementwise(
    lax.mul_p,
    lambda ct, out, x, y, **_: lax.mul(ct, y),
    lambda ct, out, x, y, **_: lax.mul(ct, x),
    covers=lambda x, y, out_dtype=None: out_dtype is None,
)
define_elementwise(lax.div_p, lambda ct, out, x, y: lax.div(ct, y), _divisor)
define_elementwise(lax.rem_p, unchanged, _modulus)
define_elementwise(lax.pow_p, _base, _exponent)
define_elementwise(lax.integer_pow_p, _integer_pow, covers=lambda x, *, y: y != 0)
define_elementwise(lax.square_p, lambda ct, out, x: ct * (2 * x))
define_elementwise(lax.abs_p, _abs)

for _step_function in (lax.sign_p, lax.floor_p, lax.ceil_p, lax.round_p):
    define_elementwise(_step_function)

if hasattr(lax, "one_minus_square_p"):  # New in JAX 0.11.
    define_elementwise(lax.one_minus_square_p, lambda ct, out, x: ct * (-2 * x))
