"""Run a function with its control flow converted."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from anfgrad.tracer.context import is_converting
from anfgrad.tracer.control_flow import runtime
from anfgrad.tracer.control_flow.diagnosis import NEEDS_A_VALUE, diagnose, diagnose_missing
from anfgrad.tracer.control_flow.session import opened

P = ParamSpec("P")
R = TypeVar("R")


def convert(function: Callable[P, R]) -> Callable[P, R]:
    """A callable with the same meaning, in which control flow on tracers is staged."""

    @functools.wraps(function, updated=())
    def converted(*args: P.args, **kwargs: P.kwargs) -> R:
        if not is_converting():
            return function(*args, **kwargs)
        with opened() as session:
            for value in (function, *args, *kwargs.values()):
                runtime.reach(value)
            try:
                return function(*args, **kwargs)
            except NEEDS_A_VALUE as error:
                if clearer := diagnose(error, session):
                    raise clearer from error
                raise
            except (TypeError, AttributeError) as error:
                if clearer := diagnose_missing(error, session):
                    raise clearer from error
                raise

    return converted
