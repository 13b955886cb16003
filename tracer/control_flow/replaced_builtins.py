"""What converted code calls in place of the builtins that fail or mislead on a traced value."""

import builtins
import functools
import math
import operator
from collections.abc import Callable
from types import BuiltinMethodType
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import core

from anfgrad.ir.lengths import UnmaskableError, as_in_python, is_symbolic
from anfgrad.ir.source import here
from anfgrad.tracer import printing
from anfgrad.tracer.control_flow import aliases, python_types
from anfgrad.tracer.control_flow.branches import stage_choice
from anfgrad.tracer.control_flow.checks import holds_tracer
from anfgrad.tracer.control_flow.conditions import python_bool, truth
from anfgrad.tracer.control_flow.loops import any_range
from anfgrad.tracer.control_flow.python_types import Tracer
from anfgrad.tracer.control_flow.session import refusal, under_traced_condition
from anfgrad.tracer.control_flow.site import Site
from anfgrad.tracer.leaves import NUMBERS


def _print(*values: Any, **options: Any) -> None:
    if under_traced_condition() or any(map(holds_tracer, values)):
        printing.print(*values, **options)
    else:
        builtins.print(*values, **options)


def _extreme(builtin: Callable, beats: Callable, *values: Any, **options: Any) -> Any:
    """min or max. The first of equal values wins, with the whole gradient."""
    items = values[0] if len(values) == 1 and isinstance(values[0], list | tuple) else values
    are_lengths = len(items) > 1 and all(is_symbolic(x) or type(x) is int for x in items)
    if are_lengths and not options and any(map(is_symbolic, items)):
        return functools.reduce(core.min_dim if builtin is min else core.max_dim, items)
    if options or len(items) < 2 or not any(isinstance(item, Tracer) for item in items):
        return builtin(*values, **options)

    def better(best: Any, item: Any) -> Any:
        wins = truth(beats(item, best))
        if isinstance(wins, bool):
            return item if wins else best
        return stage_choice(Site(here() or ""), wins, lambda: item, lambda: best)

    return functools.reduce(better, items)


def _isinstance(value: Any, kinds: Any) -> bool:
    answer = isinstance(0 if is_symbolic(value) else value, kinds)
    if isinstance(value, Tracer):
        origins = python_types.origins_of(value).intersection(NUMBERS)
        if any(issubclass(origin, kinds) != answer for origin in origins):
            raise python_types.became_traced("isinstance()", "Test it before the traced condition.")
    return answer


def formatted(value: Any) -> Any:
    """A value that is about to become text. A traced Python number would give a tracer's repr."""
    if python_types.is_python_number(value):
        raise python_types.became_traced("Formatting", "Pass it to print, or use it as an array.")
    if is_symbolic(value):
        raise UnmaskableError("Python uses a length that varies as text.", here())
    return value


def _round(number: Any, ndigits: Any = None) -> Any:
    """JAX cannot round an integer to tens. As in Python, a tie goes to the even multiple."""
    number = python_types.number(number)
    is_integer = isinstance(number, Tracer) and jnp.issubdtype(number.dtype, jnp.integer)
    if not is_integer or ndigits is None or operator.index(ndigits) >= 0:
        return round(number, ndigits)
    unit, most = 10 ** -operator.index(ndigits), jnp.iinfo(number.dtype).max
    if unit > 2 * most:
        return number * 0
    if unit > most:
        cause = f"round() to a multiple of {unit} outgrows a traced {number.dtype}."
        raise refusal(cause, "Make the number a float first.", here())
    quotient, rest = divmod(number, unit)
    is_up = (rest > unit // 2) | ((rest == unit // 2) & (quotient % 2 == 1))
    return jnp.where(is_up, quotient + 1, quotient) * unit


def _divmod(left: Any, right: Any, /) -> Any:
    return divmod(python_types.number(left), python_types.number(right))


def _len(value: Any, /) -> Any:
    """Python's own must give an int, and the length of an axis that varies is a symbol."""
    return value.shape[0] if isinstance(value, Tracer) and value.shape else len(value)


def _of_a_length(builtin: Callable, instead: Callable[[Any], Any]) -> Callable:
    def call(*values: Any, **options: Any) -> Any:
        is_length = len(values) == 1 and is_symbolic(values[0])
        return instead(values[0]) if is_length else builtin(*values, **options)

    return call


def _checking(check: Callable[[Any], Any], builtin: Callable) -> Callable:
    def checked(*values: Any, **options: Any) -> Any:
        for value in (*values, *options.values()):
            check(value)
        return builtin(*values, **options)

    return checked


_REPLACEMENTS: dict[int, Callable] = {
    id(range): any_range,
    id(print): _print,
    id(bool): lambda value=False, /: python_bool(value),
    id(isinstance): _isinstance,
    id(len): _len,
    id(int): _of_a_length(int, lambda n: n),
    id(float): _of_a_length(float, lambda n: 1.0 * n),
    id(math.sqrt): _of_a_length(math.sqrt, functools.partial(as_in_python, jnp.sqrt)),
    id(math.log): _of_a_length(math.log, functools.partial(as_in_python, jnp.log)),
    id(np.isscalar): _of_a_length(np.isscalar, lambda _: True),
    id(round): _round,
    id(divmod): _divmod,
    id(min): functools.partial(_extreme, min, operator.lt),
    id(max): functools.partial(_extreme, max, operator.gt),
    **{id(f): _checking(formatted, f) for f in (str, repr, ascii, format)},
    **{id(f): _checking(aliases.iterated, f) for f in (list, tuple, iter, enumerate, zip)},
}


def replacement_for(function: Any) -> Any:
    if isinstance(function, BuiltinMethodType):
        owner = function.__self__
        if type(owner) is dict and function.__name__ in ("keys", "values", "items"):
            aliases.iterated(owner)
        elif type(owner) is str and function.__name__ == "format":
            return _checking(formatted, function)
    return _REPLACEMENTS.get(id(function), function)
