"""Choices between operands. Ties and kinks follow JAX."""

from jax import Array, lax

from anfgrad.ad.rules.common import all_real, keep_where, zeros_like
from anfgrad.ad.rules.registry import Pullback, define_elementwise, define_variadic


def _select_n(operand: int) -> Pullback | None:
    case = operand - 1

    def pullback(ct: Array, out: Array, which: Array, *cases: Array) -> Array:
        if which.dtype != bool:
            return keep_where(which == case, ct)
        return keep_where(which, ct) if case else lax.select(which, zeros_like(ct), ct)

    return pullback if operand else None


def _if_greater(ct: Array, a: Array, b: Array) -> Array:
    """All of `ct` where `a > b`, and half of it in a tie."""
    return lax.select(a > b, ct, keep_where(a == b, 0.5 * ct))


define_variadic(lax.select_n_p, _select_n, elementwise=True)
define_elementwise(
    lax.max_p,
    lambda ct, out, x, y: _if_greater(ct, x, y),
    lambda ct, out, x, y: _if_greater(ct, y, x),
    covers=all_real,
)
define_elementwise(
    lax.min_p,
    lambda ct, out, x, y: _if_greater(ct, y, x),
    lambda ct, out, x, y: _if_greater(ct, x, y),
    covers=all_real,
)
# As in JAX, no operand gets anything on a bound, or below both of two crossed bounds.
define_elementwise(
    lax.clamp_p,
    lambda ct, out, low, x, high: keep_where((x < low) & (low < high), ct),
    lambda ct, out, low, x, high: keep_where((low < x) & (x < high), ct),
    lambda ct, out, low, x, high: keep_where(high < x, ct),
    covers=all_real,
)
