"""A `while` whose test has effects, or one flag for each `vmap` lane, as one with neither.

A finished lane goes on running the body, and the result is thrown away. Its cotangent is zero, but
zero times a NaN would still reach a weight. So going backward, such a lane runs on the last carry
that the test accepted. Where no gradient is taken, that second carry is unread, and is pruned.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from anfgrad.ir import ops
from anfgrad.ir.builder import Builder, rewrite
from anfgrad.ir.graph import Atom, Const, Graph, Node
from anfgrad.ir.types import is_differentiable, is_distributed

Carry = Sequence[Array]

# Names a constant that is false, until `for_backward_pass` makes it true.
_IS_BACKWARD = "anfgrad_is_backward"


def plain_loop(
    test: Callable[[Carry], Array], body: Callable[[Carry], Carry], start: Carry, may_borrow: bool
) -> Carry:
    """`may_borrow` lets a lane that takes no trip run on another's carry."""

    def lone_step(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        new = body(state[1])
        return test(new), new

    def step(state: tuple[Array, Carry, Carry]) -> tuple[Array, Carry, Carry]:
        lanes, old, accepted = state
        accepted = _by_lane(lanes, old, accepted)
        is_backward = checkpoint_name(np.False_, _IS_BACKWARD)
        given = [lax.select(is_backward, *pair) for pair in zip(accepted, old, strict=True)]
        new = _by_lane(lanes, body(given), old)
        return test(new), new, lax.stop_gradient(accepted)

    lanes = test(start)
    if not lanes.ndim:
        return lax.while_loop(lambda state: state[0], lone_step, (lanes, start))[1]
    accepted = lax.stop_gradient(start)
    if may_borrow and lanes.size and not is_distributed(jax.typeof(lanes)):
        accepted = _with_borrowed(lanes, accepted, body)
    return lax.while_loop(lambda state: jnp.any(state[0]), step, (lanes, start, accepted))[1]


def for_backward_pass(body: Graph) -> Graph:
    def set_flag(builder: Builder, node: Node) -> Sequence[Atom] | None:
        assert isinstance(node.op, ops.Prim)
        return [Const.number(True, bool)] if node.op.params["name"] == _IS_BACKWARD else None

    return rewrite(body, {"name": [set_flag]}, share=False)


def _with_borrowed(lanes: Array, start: Carry, body: Callable[[Carry], Carry]) -> Carry:
    """A running lane's carry for each of the others, unless it does not suit their constants."""
    running = jnp.unravel_index(jnp.argmax(lanes), lanes.shape)
    borrowed = [jnp.broadcast_to(x[running], x.shape) for x in start]
    for x in body(borrowed):
        if is_differentiable(jax.typeof(x)):
            lanes |= ~jnp.isfinite(x).all(range(lanes.ndim, x.ndim))
    return _by_lane(lanes, start, borrowed)


def _by_lane(lanes: Array, if_true: Carry, if_false: Carry) -> Carry:
    return [
        lax.select(lax.broadcast_in_dim(lanes, a.shape, range(lanes.ndim)), a, b)
        for a, b in zip(if_true, if_false, strict=True)
    ]
