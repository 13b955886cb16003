"""Names the Python numbers among a call's arguments, when its trace fails for want of a value.

`jax.jit` traces them and `eqx.filter_jit` does not, so code that comes from Equinox slices by them.
"""

import contextlib
import itertools
import linecache
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from anfgrad.ir.errors import CompileError
from anfgrad.ir.source import is_users_frame
from anfgrad.tracer.functions import argument_names
from anfgrad.tracer.leaves import NUMBERS
from anfgrad.tracer.nnx.heap import is_patch
from anfgrad.tracer.objects import instance_fields
from anfgrad.tracer.signature import Arguments

_NEEDS_A_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
# Many of JAX's errors are plain ones that print the tracer.
_SHOWS_A_TRACER = re.compile(r"Tracer[(<']")
_AS_UNDER_JIT = "traced as under jax.jit, where eqx.filter_jit would hold it static"
_DEEPEST_CONTAINER = 3


class _Number(NamedTuple):
    argument: str
    position: int | None  # None for a keyword.
    path: str  # Within the argument.
    kind: type
    tracer: Any


@contextlib.contextmanager
def naming_traced_numbers(
    fn: Callable[..., Any], arguments: Arguments, tracers: Sequence[Any]
) -> Iterator[None]:
    """An error keeps its class, for code that catches what `jax.jit` would raise."""
    try:
        yield
    except (TypeError, ValueError, IndexError) as error:
        if suspects := _suspects(error, _numbers(fn, arguments, tracers), tracers):
            advice = _advice(suspects)
            if isinstance(error, CompileError):
                error.next_step = f"{advice} Otherwise: {error.next_step}"
                error.args = CompileError(error.cause, error.next_step, error.where).args
            elif len(error.args) == 1 and isinstance(error.args[0], str):
                first, *rest = error.args[0].split("\n")
                error.args = ("\n".join([first, advice, *rest]),)
        raise


def _numbers(fn: Callable[..., Any], arguments: Arguments, tracers: Sequence[Any]) -> list[_Number]:
    positions = list(range(len(arguments.leaves)))
    tracer_at = dict(zip(arguments.of_arrays(positions), tracers, strict=True))
    args, kwargs = arguments.structure.unflatten(positions)
    named: list[tuple[str, int | None, Any]] = [
        *zip(argument_names(fn, len(args)), itertools.count(), args),
        *((name, None, tree) for name, tree in kwargs.items()),
    ]
    return [
        _Number(name, position, jax.tree_util.keystr(path), type(arguments.leaves[i]), tracer_at[i])
        for name, position, tree in named
        for path, i in jax.tree.leaves_with_path(tree, is_patch)
        if not is_patch(i) and i in tracer_at and type(arguments.leaves[i]) in NUMBERS
    ]


def _suspects(
    error: BaseException, numbers: list[_Number], tracers: Sequence[Any]
) -> list[_Number]:
    """Those nearest to the failure: in a library's frame, or else named on a line of the user's."""
    if not numbers or _AS_UNDER_JIT in str(error):
        return []
    is_ours = isinstance(error, CompileError)
    origin = error.__cause__ if is_ours and error.__cause__ else error
    needs_value = isinstance(origin, _NEEDS_A_VALUE) or _SHOWS_A_TRACER.search(str(origin))
    if not (needs_value or (isinstance(error, CompileError) and "traced" in error.cause)):
        return []
    is_within_library = bool(needs_value)
    for frame, line in reversed(list(traceback.walk_tb(origin.__traceback__))):
        values = dict(frame.f_locals)
        if is_users_frame(frame):
            is_within_library = False
            words = set(re.findall(r"\w+", linecache.getline(frame.f_code.co_filename, line)))
            values = {name: value for name, value in values.items() if name in words}
        elif not is_within_library:
            continue
        held = {id(x) for value in values.values() for x in _parts(value, _DEEPEST_CONTAINER)}
        if found := [number for number in numbers if id(number.tracer) in held]:
            return found
        if is_within_library and any(id(x) in held and not x.shape for x in tracers):
            return []  # The library wanted the value of a scalar that was passed as an array.
    # The value was computed on an earlier line, from any of them or from none.
    return [number for number in numbers if needs_value and number.kind in (int, bool)]


def _parts(value: Any, depth: int) -> Iterator[Any]:
    yield value
    if depth and not isinstance(value, jax.core.Tracer):
        parts: Any = value
        if isinstance(value, slice):
            parts = value.start, value.stop, value.step
        elif not isinstance(value, tuple | list):
            parts = (value if isinstance(value, dict) else instance_fields(value)).values()
        for part in parts:
            yield from _parts(part, depth - 1)


def _advice(numbers: list[_Number]) -> str:
    shown = ", ".join(f"`{n.argument}{n.path}` is a Python {n.kind.__name__}" for n in numbers)
    names = tuple(number.argument for number in numbers)
    if any(number.path for number in numbers):
        step = "pass it as an argument of its own, and list that in static_argnames"
    elif all(name.isidentifier() for name in names):
        step = f"give ag.compile static_argnames={names if names[1:] else names[0]!r}"
    else:
        positions = tuple(n.position for n in numbers if n.position is not None)
        step = f"give ag.compile static_argnums={positions}"
    return f"The argument {shown}, {_AS_UNDER_JIT}. If this needs its value, {step}."
