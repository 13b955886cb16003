"""The truth of a value, as a bool or as a traced bool."""

from typing import Any

import jax.numpy as jnp

from anfgrad.ir.source import here
from anfgrad.tracer.control_flow.python_types import Tracer, mark
from anfgrad.tracer.control_flow.session import active, refusal

_BOOL: frozenset[type] = frozenset([bool])


def truth(value: Any) -> Any:
    if not isinstance(value, Tracer) or (active.session and active.session.unstaged_depth):
        return bool(value)
    if value.size != 1:
        raise refusal(
            f"This condition is an array of shape {value.shape}, which is neither true nor false.",
            "Reduce it with .any() or .all(), or choose for each element with jnp.where.",
            here(),
        )
    scalar = jnp.reshape(value, ()) if value.shape else value
    return scalar if scalar.dtype == bool else scalar != 0


def negation(condition: Any) -> Any:
    return mark(~condition, _BOOL) if isinstance(condition, Tracer) else not condition


def python_bool(value: Any) -> Any:
    return negation(negation(truth(value)))
