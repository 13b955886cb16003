"""Everything that converted code calls. The rewrite names no function outside this module."""

import builtins
import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from anfgrad.ir.lengths import UnmaskableError, has_symbolic_lengths, is_symbolic
from anfgrad.ir.source import here, library_of
from anfgrad.tracer.control_flow import aliases, jumps, python_types, recompile
from anfgrad.tracer.control_flow.aliases import iterated
from anfgrad.tracer.control_flow.branches import Block, stage_branch, stage_choice
from anfgrad.tracer.control_flow.checks import check_at_run_time, field, text, text_now
from anfgrad.tracer.control_flow.conditions import negation, truth
from anfgrad.tracer.control_flow.forms import MaybeBound, Unusable
from anfgrad.tracer.control_flow.jumps import Jump, returning
from anfgrad.tracer.control_flow.loops import endless_loop, for_loop, proceed, while_loop
from anfgrad.tracer.control_flow.python_types import Tracer, like_operands, number
from anfgrad.tracer.control_flow.replaced_builtins import formatted, replacement_for
from anfgrad.tracer.control_flow.session import active, opened, refusal, under_traced_condition
from anfgrad.tracer.control_flow.site import Site
from anfgrad.tracer.guards.read_hooks import (
    calling,
    entered,
    handed,
    imported,
    may_rebind,
    outer,
    used,
    watching,
    with_attribute,
    with_item,
)

__all__ = [
    "endless_loop",
    "entered",
    "field",
    "for_loop",
    "formatted",
    "imported",
    "iterated",
    "like_operands",
    "may_rebind",
    "negation",
    "number",
    "outer",
    "proceed",
    "returning",
    "text",
    "text_now",
    "truth",
    "used",
    "while_loop",
    "with_attribute",
    "with_item",
]

Thunk = Callable[[], Any]

_NOT_OF_A_LENGTH = (type(None), KeyError, AttributeError, ImportError, OSError, StopIteration)

# Converted code calls this module, which converts the functions that the code goes on to call.
converter: recompile.Converter = functools.partial(recompile.converted_code, sys.modules[__name__])


def reach(value: Any) -> Any:
    """A value that is passed to a call, which may call it in turn."""
    if active.session:
        active.session.reach.add(value, converter)
    return value


def passed(value: Any, call: int) -> Any:
    """A variable, an attribute or an item that is an argument of the call with this number."""
    return handed(reach(value), call)


def callee(function: Any, call: int) -> Any:
    """What to call where the user's code calls `function`."""
    return _pow if function is pow else watching(replacement_for(calling(reach(function), call)))


def read(value: Any) -> Any:
    """The value of a variable that a traced condition may have left unbound or unusable."""
    kind = type(value)
    if kind is Unusable:
        raise refusal(value.cause, value.next_step, here())
    if kind is MaybeBound:
        message = f"{value.cause} Give it a value before that line."
        check_at_run_time(Site(here() or ""), value.is_bound, lambda: message)
        return value.value
    return value


def updated(name: str, value: Any, adds: bool) -> Any:
    """The variable on the left of `+=` or its like."""
    value = read(value)
    if isinstance(value, Tracer) and np.ndarray in python_types.origins_of(value):
        raise refusal(
            f"`{name}` is a NumPy array, which this line changes in place, and a traced condition"
            " has made it traced.",
            f"Write `{name} = {name} + ...`, or start from a jax.numpy array.",
            here(),
        )
    return number(value) if adds else value


def _nothing() -> None:
    return None


def branch(site: Site, condition: Any, then: Block, otherwise: Block = _nothing) -> Block:
    if isinstance(condition, bool):
        return then if condition else otherwise
    return functools.partial(stage_branch, site, condition, then, otherwise)


def choose(site: Site, condition: Any, then: Thunk, otherwise: Thunk) -> Thunk:
    if isinstance(condition, bool):
        return then if condition else otherwise
    return functools.partial(stage_choice, site, condition, then, otherwise)


def both(site: Site, left: Any, right: Thunk) -> Thunk:
    return choose(site, truth(left), right, lambda: left)


def either(site: Site, left: Any, right: Thunk) -> Thunk:
    return choose(site, truth(left), lambda: left, right)


def breaking() -> Jump:
    return jumps.BROKE


def continuing() -> Jump:
    return jumps.CONTINUED


def result(jump: Jump) -> Any:
    """What the function returns, now that it has reached its end."""
    if jumps.may_run_on(jump) and jump.value is not None:
        raise refusal(
            "The function returns a value on some paths through a traced condition, and None, by"
            " reaching its end, on others.",
            "End it with a return of the same shape and structure.",
            here(),
        )
    return jump.value


def concrete_jump(jump: Jump) -> Jump:
    """A jump out of a `finally`, or out of a `try` with an `else`. It must be on every path."""
    if jumps.may_run_on(jump):
        raise refusal(
            "A return, break or continue on a traced condition cannot leave a `finally`, or a `try`"
            " that has an `else`.",
            "Set a variable here, and jump after the try statement.",
            here(),
        )
    return jump


def holds(site: Site, condition: Any, message: Thunk) -> bool:
    """Whether an assert passes for now. One that depends on traced values is left to run time."""
    if condition is True or (condition is False and not under_traced_condition()):
        return condition
    check_at_run_time(site, condition, message)
    return True


def identical(test: str, left: Any, right: Any) -> bool:
    if left is not right and (_may_be(left, right) or _may_be(right, left)):
        raise python_types.became_traced(f"`{test}`", "Test its truth, or compare it with ==.")
    return left is right


def _may_be(chosen: Any, other: Any) -> bool:
    """Whether, on some path, Python would have had the very object `other` here."""
    if python_types.is_chosen(chosen):
        return isinstance(other, Tracer | jax.Array) or type(other) in python_types.origins_of(
            chosen
        )
    return type(chosen) is type(other) and aliases.may_alias(chosen)


def inspected(what: str, subject: Any) -> Any:
    """The argument of type(), or the subject of a `match` with patterns like `True` or `int()`."""
    parts = subject if isinstance(subject, tuple | list) else [subject]
    if any(isinstance(part, Tracer) and python_types.origins_of(part) for part in parts):
        raise python_types.became_traced(what, "Test its value, with if.")
    if any(map(is_symbolic, parts)):
        raise UnmaskableError("Python tests the type of a length that varies.", here())
    return subject


def power(site: Site, base: Any, exponent: Any) -> Any:
    """Python's 2 ** -1 is a float, which a traced int cannot turn into."""
    if _is_traced_int(exponent) and (type(base) is int or _is_traced_int(base)):
        message = "A traced int is a negative power here. Make the base a float, as in 2.0."
        check_at_run_time(site, exponent >= 0, lambda: message)
        _check_fits(site, operator.pow, base, exponent)
    return base**exponent


def _pow(base: Any, exp: Any, mod: Any = None) -> Any:
    """The builtin, with the checks of `**`."""
    if mod is None:
        return power(Site(here() or ""), number(base), number(exp))
    if any(isinstance(operand, Tracer) for operand in (base, exp, mod)):
        cause = "pow() with a modulus needs Python ints, and has a traced value."
        raise refusal(cause, "Multiply in a loop, and take the remainder each time.", here())
    return pow(base, exp, mod)


def shifted(site: Site, value: Any, bits: Any) -> Any:
    if _is_traced_int(value) or _is_traced_int(bits):
        _check_fits(site, lambda value, bits: value * 2**bits, value, bits)
    return value << bits


def factor(site: Site, left: Any, right: Any) -> Any:
    """The right side of a product that feeds itself, as in `n *= k`, and so may grow fast."""
    if _is_traced_int(left) or _is_traced_int(right):
        _check_fits(site, operator.mul, left, right)
    return right


def _check_fits(site: Site, operation: Callable[[Any, Any], Any], *operands: Any) -> None:
    """Python's ints grow, where a traced one would wrap around."""
    if all(type(x) is int or (_is_traced_int(x) and x.weak_type) for x in operands):
        dtype = jnp.result_type(*operands)
        estimate = operation(*(1.0 * abs(operand) for operand in operands))
        message = f"A traced Python int outgrows {dtype} here. Start from a float, as in 1.0."
        check_at_run_time(site, estimate < (1 - 1e-5) * jnp.iinfo(dtype).max, lambda: message)


def _is_traced_int(value: Any) -> bool:
    return python_types.is_python_number(value) and jnp.issubdtype(value.dtype, jnp.integer)


def text_for(printer: Any, message: Any) -> Any:
    """An f-string for something named `print`. Only Python's and ours format it at run time."""
    waits = printer is builtins.print or library_of(getattr(printer, "__module__", "")) == "anfgrad"
    return message if waits else text_now(message)


def nothing_swallowed() -> None:
    if has_symbolic_lengths() and not isinstance(sys.exception(), _NOT_OF_A_LENGTH):
        raise UnmaskableError("Python catches an error that an exact length may not raise.", here())
    if active.session:
        active.session.check_nothing_swallowed()


@contextlib.contextmanager
def unstaged() -> Iterator[None]:
    """For a `try` that catches JAX's error for a traced condition, and so expects it."""
    with opened() as session:
        session.unstaged_depth += 1
        try:
            yield
        finally:
            session.unstaged_depth -= 1
