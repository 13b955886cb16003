"""Runs a Python function once, on tracers, and gives its graph."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from anfgrad.ir.errors import CompileError, refuse
from anfgrad.ir.graph import Graph, selected
from anfgrad.ir.importer import trace
from anfgrad.ir.jax_compat import is_io_under_batched_condition, is_tracing
from anfgrad.ir.limits import FOR_NESTING
from anfgrad.ir.source import here, is_users_file
from anfgrad.ir.types import TOKEN, Type, is_ref
from anfgrad.tracer.context import capturing
from anfgrad.tracer.custom_rules import watching_custom_calls
from anfgrad.tracer.leaves import Template, traced_flags
from anfgrad.tracer.objects import instance_fields

_OF_BAD_USE = (
    TypeError,
    ValueError,
    IndexError,
    NotImplementedError,
    jax.errors.UnexpectedTracerError,
)


class Capture(NamedTuple):
    graph: Graph  # `(*arguments, token) -> (*results, token)`. What it closes over is constant.
    result: Template


def capture(
    fn: Callable[..., Any], types: Sequence[Type], name: str, *, only_tracers: bool
) -> Capture:
    """Trace `fn(*values)`. With `only_tracers`, a result that is already known stays as it is."""
    templates, is_outermost = [], not is_tracing()

    def flat(*args: Any) -> list[Any]:
        with capturing(), watching_custom_calls():
            leaves, structure = jax.tree.flatten(fn(*args[:-1]))
        if only_tracers:
            holes = [isinstance(leaf, jax.core.Tracer) for leaf in leaves]
        else:
            holes = traced_flags(leaves, structure)
        leaves = [_returned(x, name) if hole else x for x, hole in zip(leaves, holes, strict=True)]
        templates.append(Template(leaves, structure, holes))
        if is_outermost:  # Otherwise an object may well hold an outer trace's values.
            _refuse_hidden_tracers(templates[-1].leaves, name)
        return [*selected(leaves, holes), None]

    try:
        return Capture(trace(flat, [*types, TOKEN], name, within_limits=True), templates[0])
    except RecursionError as error:
        cause = "calls nest here beyond Python's recursion limit."
        raise CompileError(cause, FOR_NESTING, last_users_line(error)) from None
    except Exception as error:
        if not is_io_under_batched_condition(error):
            if isinstance(error, _OF_BAD_USE):
                _add_users_line(error)
            raise
        raise CompileError(
            "a Parameter is written, or an io_callback runs, in a branch or a loop whose condition "
            "differs between the elements of a jax.vmap.",
            "Return the value from the mapped function, and write it outside.",
            last_users_line(error),
        ) from error


def _returned(leaf: Any, name: str) -> Any:
    """`jax.jit` refuses to return a ref, unless its checks are off. It then returns the value."""
    if not (isinstance(leaf, jax.Ref | jax.core.Tracer) and is_ref(jax.typeof(leaf))):
        return leaf
    if jax.config.jax_mutable_array_checks:  # type: ignore[attr-defined]
        refuse(
            f"`{name}` returns a ref, which JAX allows no traced function to do.",
            "Return its value, `ref[...]`. The caller sees every write to a ref that it passes "
            "in, or to an ag.Parameter.",
        )
    return leaf[...]


def _refuse_hidden_tracers(static_results: Sequence[Any], name: str) -> None:
    for result in static_results:
        if any(isinstance(x, jax.core.Tracer) for x in instance_fields(result).values()):
            refuse(
                f"`{name}` returns a {type(result).__name__} that holds traced values, but is not "
                "a pytree.",
                "Return a dict or a NamedTuple, or use jax.tree_util.register_dataclass.",
            )


def _users_lines(error: Exception) -> list[str]:
    frames = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    return [f"{path}:{line}" for path, line in frames if is_users_file(path)]


def last_users_line(error: Exception) -> str | None:
    return [here(), *_users_lines(error)][-1]


def _add_users_line(error: Exception) -> None:
    """Put the user's line before the message of an error that a library raised."""
    if isinstance(error, CompileError) or len(error.args) != 1:
        return
    *_, (raiser, _) = traceback.walk_tb(error.__traceback__)
    lines, message = _users_lines(error), error.args[0]
    # JAX hides its own frames in the errors about tracers.
    is_hidden = isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
    is_from_library = is_hidden or not is_users_file(raiser.f_code.co_filename)
    if lines and is_from_library and isinstance(message, str):
        error.args = (message if message.startswith(lines[-1]) else f"{lines[-1]}: {message}",)
