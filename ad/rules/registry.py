"""The one table of our own derivative rules.

A rule has one pullback for each operand, written in ordinary array code:

    define_elementwise(
        lax.mul_p, lambda ct, out, x, y, **_: ct * y, lambda ct, out, x, y, **_: ct * x
    )

A pullback is called as `pullback(ct, out, *operands, **params)`, on strongly typed tracers. `ct`
and `out` are lists if the primitive has several results. Whatever it reads of `out` and the
operands, beyond their shapes and dtypes, is a residual, so it decides what the forward pass keeps.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jax.extend.core import Primitive

Pullback = Callable[..., Any]


@dataclass(frozen=True)
class Rule:
    # `pullback_for(i)` serves operand `i`. None means that its cotangent is zero.
    pullback_for: Callable[[int], Pullback | None]
    elementwise: bool
    # Called as `covers(*operand_types, **params)`. Where it is false, the rule is derived instead.
    covers: Callable[..., bool]


RULES: dict[Primitive, Rule] = {}


def _always(*types: Any, **params: Any) -> bool:
    return True


def define(
    primitive: Primitive, *pullbacks: Pullback | None, covers: Callable[..., bool] = _always
) -> None:
    """Each pullback returns its operand's shape and dtype. Operands past the last have none."""
    RULES[primitive] = Rule(dict(enumerate(pullbacks)).get, False, covers)


def define_elementwise(
    primitive: Primitive, *pullbacks: Pullback | None, covers: Callable[..., bool] = _always
) -> None:
    """Each pullback returns the *result's* shape, in its operand's dtype.

    The sweep applies any selection mask, and then sums over the axes that were broadcast.
    """
    RULES[primitive] = Rule(dict(enumerate(pullbacks)).get, True, covers)


def define_variadic(
    primitive: Primitive,
    pullback_for: Callable[[int], Pullback | None],
    *,
    elementwise: bool = False,
    covers: Callable[..., bool] = _always,
) -> None:
    """For a primitive with any number of operands: `pullback_for(i)` serves operand `i`."""
    RULES[primitive] = Rule(pullback_for, elementwise, covers)
