"""Tracers that stand where Python would have had a bool, a number or a NumPy array.

They come out of traced conditions. Where such a tracer would act unlike the Python value, as in
`True + True` or `isinstance`, converted code corrects it or refuses.
"""

import weakref
from typing import Any

import jax
import numpy as np

from anfgrad.ir.errors import CompileError
from anfgrad.ir.source import here
from anfgrad.tracer.control_flow.session import active, refusal
from anfgrad.tracer.leaves import NUMBERS

Tracer = jax.core.Tracer

_origins: dict[int, frozenset[type]] = {}  # By a tracer's id: the Python types that it stands for.


def mark(value: Any, origins: frozenset[type]) -> Any:
    """Record that a traced condition chose `value`, among values of these Python types."""
    if isinstance(value, Tracer):
        if id(value) not in _origins:
            weakref.finalize(value, _origins.pop, id(value))
        _origins[id(value)] = origins
    return value


def is_chosen(value: object) -> bool:
    """Whether the value is a tracer that `mark` was given."""
    return id(value) in _origins


def origins_of(value: object) -> frozenset[type]:
    """The types, other than JAX's arrays, that the value has on some path."""
    if isinstance(value, Tracer):
        return _origins.get(id(value), frozenset())
    return frozenset([type(value)] if isinstance(value, (*NUMBERS, np.ndarray)) else [])


def is_python_number(value: object) -> bool:
    """Whether this tracer stands for a Python number, or may have been computed from one."""
    if not isinstance(value, Tracer):
        return False
    if not origins_of(value).isdisjoint(NUMBERS):
        return True
    aval = jax.typeof(value)
    return bool(active.session and active.session.has_staged and aval.weak_type and not aval.shape)


def like_operands(result: Any, *operands: Any) -> Any:
    """Mark the result of a comparison, or of & | ^, as a Python bool if no operand is an array."""
    if isinstance(result, Tracer) and result.dtype == bool and not is_chosen(result):
        pythons = (type(side) in NUMBERS or is_python_number(side) for side in operands)
        return mark(result, frozenset([bool])) if all(pythons) else result
    return result


def number(value: Any) -> Any:
    """An operand of arithmetic. Python's True + True is 2, where JAX's is True."""
    return value * 1 if bool in _origins.get(id(value), ()) and value.dtype == bool else value


def became_traced(what: str, next_step: str) -> CompileError:
    return refusal(
        f"{what} needs a Python value, and a traced condition has made this one traced.",
        next_step,
        here(),
    )
