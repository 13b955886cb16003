"""Exponentials, logarithms, roots, trigonometry and error functions.

Where the result gives the slope as accurately as the operand does, a rule reads the result, which
the next operation tends to keep anyway.
"""

import math
from collections.abc import Callable

from jax import Array, lax
from jax.extend.core import Primitive

from anfgrad.ad.rules.registry import define_elementwise

_LOG_2 = math.log(2)
_ERF_SLOPE_AT_0 = 2 / math.sqrt(math.pi)


def _define(primitive: Primitive, pullback: Callable[[Array, Array, Array], Array]) -> None:
    """A request for a given accuracy holds for the derivative too, so JAX derives that one."""
    define_elementwise(
        primitive,
        lambda ct, out, x, **_: pullback(ct, out, x),
        covers=lambda x, accuracy=None: accuracy is None,
    )


def _one_minus_square(x: Array) -> Array:
    """Factored, so that nothing cancels near 1."""
    return (1 - x) * (1 + x)


_define(lax.exp_p, lambda ct, out, x: ct * out)
_define(lax.exp2_p, lambda ct, out, x: ct * _LOG_2 * out)
_define(lax.expm1_p, lambda ct, out, x: ct * (out + 1))
_define(lax.log_p, lambda ct, out, x: ct / x)
_define(lax.log1p_p, lambda ct, out, x: ct / (x + 1))
_define(lax.logistic_p, lambda ct, out, x: ct * (out * (1 - out)))
if hasattr(lax, "log2_p"):  # New in JAX 0.11.
    _define(lax.log2_p, lambda ct, out, x: ct / (x * _LOG_2))

_define(lax.sqrt_p, lambda ct, out, x: ct * (0.5 / out))
_define(lax.rsqrt_p, lambda ct, out, x: ct * (-0.5 * out * out * out))
_define(lax.cbrt_p, lambda ct, out, x: ct * ((1 / 3) / (out * out)))

_define(lax.sin_p, lambda ct, out, x: ct * lax.cos(x))
_define(lax.cos_p, lambda ct, out, x: ct * -lax.sin(x))
_define(lax.tan_p, lambda ct, out, x: ct * (1 + out * out))
_define(lax.asin_p, lambda ct, out, x: ct * lax.rsqrt(_one_minus_square(x)))
_define(lax.acos_p, lambda ct, out, x: ct * -lax.rsqrt(_one_minus_square(x)))
_define(lax.atan_p, lambda ct, out, x: ct / (1 + x * x))
define_elementwise(
    lax.atan2_p,
    lambda ct, out, y, x: ct * (x / (x * x + y * y)),
    lambda ct, out, y, x: ct * (-y / (x * x + y * y)),
)

_define(lax.sinh_p, lambda ct, out, x: ct * lax.cosh(x))
_define(lax.cosh_p, lambda ct, out, x: ct * lax.sinh(x))
_define(lax.tanh_p, lambda ct, out, x: ct * _one_minus_square(out))
_define(lax.asinh_p, lambda ct, out, x: ct * lax.rsqrt(x * x + 1))
# One root of the product would have the wrong sign in the left half of the complex plane.
_define(lax.acosh_p, lambda ct, out, x: ct * (lax.rsqrt(x - 1) * lax.rsqrt(x + 1)))
_define(lax.atanh_p, lambda ct, out, x: ct / _one_minus_square(x))

_define(lax.erf_p, lambda ct, out, x: ct * (_ERF_SLOPE_AT_0 * lax.exp(-(x * x))))
_define(lax.erfc_p, lambda ct, out, x: ct * (-_ERF_SLOPE_AT_0 * lax.exp(-(x * x))))
_define(lax.erf_inv_p, lambda ct, out, x: ct * (1 / _ERF_SLOPE_AT_0) * lax.exp(out * out))
