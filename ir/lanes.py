"""A `while` whose test has effects, or one flag for each `vmap` lane, as one with neither.

A finished lane goes on running the body, and the result is thrown away. Its cotangent is zero, but
zero times a NaN would still reach a weight that the lanes share. So under differentiation, such a
lane runs on a carry that the test has accepted.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from anfgrad.ir.types import is_differentiable

Carry = Sequence[Any]


def plain_loop(
    test: Callable[[Carry], Any], body: Callable[[Carry], Carry], start: Carry, may_borrow: bool
) -> Carry:
    """`may_borrow` lets a lane that takes no trip run on another's carry, which may not suit it."""

    def step(state: tuple[Any, Carry, Carry]) -> tuple[Any, Carry, Carry]:
        lanes, old, accepted = state
        new = _by_lane(lanes, body(_guarded(lanes, old, accepted)), old)
        return test(new), new, _by_lane(lanes, lax.stop_gradient(old), accepted)

    def lone_step(state: tuple[Any, Carry]) -> tuple[Any, Carry]:
        new = body(state[1])
        return test(new), new

    lanes = test(start)
    if not lanes.ndim:
        return lax.while_loop(lambda state: state[0], lone_step, (lanes, start))[1]
    accepted = lax.stop_gradient(start)
    if may_borrow and lanes.size:
        running = jnp.unravel_index(jnp.argmax(lanes), lanes.shape)
        borrowed = [jnp.broadcast_to(x[running], x.shape) for x in accepted]
        accepted = _by_lane(lanes, accepted, borrowed)
    return lax.while_loop(lambda state: jnp.any(state[0]), step, (lanes, start, accepted))[1]


def _by_lane(lanes: Any, running: Carry, finished: Carry) -> Carry:
    return [
        lax.select(lax.broadcast_in_dim(lanes, a.shape, range(lanes.ndim)), a, b)
        for a, b in zip(running, finished, strict=True)
    ]


@jax.custom_jvp
def _guarded(lanes: Any, carry: Carry, accepted: Carry) -> Carry:
    """With no gradient this is inlined, and `accepted` is pruned from the loop."""
    return carry


@_guarded.defjvp
def _guarded_jvp(primals: Any, tangents: Any) -> tuple[Carry, Carry]:
    lanes, carry, accepted = primals
    return _by_lane(lanes, carry, accepted), [
        _by_lane(lanes, [t], [jnp.zeros_like(t)])[0] if is_differentiable(jax.typeof(t)) else t
        for t in tangents[1]
    ]
