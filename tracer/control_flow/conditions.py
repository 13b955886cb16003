"""The truth of a value, as a bool or as a traced bool."""

from typing import Any

import jax
import jax.numpy as jnp

from anfgrad.ir.source import here
from anfgrad.tracer.control_flow.python_types import Tracer, mark
from anfgrad.tracer.control_flow.session import active, refusal

Condition = bool | jax.Array

_BOOL: frozenset[type] = frozenset([bool])


def truth(value: Any) -> Condition:
    if not isinstance(value, Tracer) or (active.session and active.session.unstaged_depth):
        return bool(value)
    if value.size != 1:
        raise refusal(
            f"This condition is an array of shape {value.shape}, which is neither true nor false.",
            "Reduce it with .any() or .all(), or choose for each element with jnp.where.",
            here(),
        )
    scalar: Any = jnp.reshape(value, ()) if value.shape else value
    return scalar if scalar.dtype == bool else scalar != 0


def negation(condition: Condition) -> Condition:
    return mark(~condition, _BOOL) if isinstance(condition, Tracer) else not condition


def python_bool(value: Any) -> Condition:
    """`bool(value)`. If that is traced, it is a new tracer, marked as a Python bool."""
    return negation(negation(truth(value)))
