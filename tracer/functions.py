"""The names of a function and of its arguments, for messages and options."""

from collections.abc import Callable
from typing import Any

from anfgrad.ir.errors import refuse
from anfgrad.tracer.python_compat import parameters_of


def name_of(fn: Callable[..., Any]) -> str:
    name = getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)
    return name.strip("<>")


def require_function(fn: object, taker: str) -> None:
    """A decorator's option that is passed by position arrives in place of the function."""
    if not callable(fn):
        refuse(f"{taker} takes a function, not a {type(fn).__name__}.", "Pass its options by name.")


def positional_names(fn: Callable[..., Any]) -> list[str]:
    try:
        parameters = parameters_of(fn).values()
    except ValueError:  # A builtin may not say.
        return []
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


def argument_names(fn: Callable[..., Any], count: int) -> list[str]:
    """A name for each positional argument of a call."""
    known = positional_names(fn)
    return [known[i] if i < len(known) else f"args[{i}]" for i in range(count)]
