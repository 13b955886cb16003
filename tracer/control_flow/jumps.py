"""How a block ended, when it did not simply run to its end."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

NEXT, BREAK, CONTINUE, RETURN = range(4)


@dataclasses.dataclass(frozen=True)
class Jump:
    kinds: frozenset[int]  # Those of NEXT, BREAK, CONTINUE and RETURN that may have ended it.
    kind: int | jax.Array  # The one that did. It is traced if there is more than one.
    value: Any = None  # What it returns, if it does.


BROKE = Jump(frozenset([BREAK]), BREAK)
CONTINUED = Jump(frozenset([CONTINUE]), CONTINUE)
RAN_ON = Jump(frozenset([NEXT]), NEXT)
_RETURNED = frozenset([RETURN])


def returning(value: Any) -> Jump:
    return Jump(_RETURNED, RETURN, value)


def jump_of(kinds: frozenset[int], kind: int | jax.Array, value: Any) -> Jump | None:
    if kinds == RAN_ON.kinds:
        return None
    return Jump(kinds, kind if len(kinds) > 1 else min(kinds), value)


def may_run_on(jump: Jump | None) -> bool:
    """Whether, on some path, the statement after the block runs."""
    return jump is None or NEXT in jump.kinds


def taken(jump: Jump) -> Jump | None:
    """The jump, on the paths where it is known to happen."""
    return jump_of(jump.kinds - {NEXT}, jump.kind, jump.value)


def landed(jump: Jump | None, kind: int) -> Jump | None:
    """The jump with `kind` turned into NEXT, as a BREAK is at the end of its loop."""
    if jump is None or kind not in jump.kinds:
        return jump
    kinds = jump.kinds - {kind} | {NEXT}
    arrived = jnp.where(jump.kind == kind, NEXT, jump.kind) if len(kinds) > 1 else NEXT
    return jump_of(kinds, arrived, jump.value)
