"""Explain a traced value that reached Python code which could not be staged."""

import linecache
import re
import traceback

import jax

from anfgrad.ir.errors import CompileError
from anfgrad.ir.source import is_users_frame
from anfgrad.tracer.control_flow.recompile import is_converted, why_not_converted
from anfgrad.tracer.control_flow.session import Session

NEEDS_A_VALUE = (jax.errors.TracerBoolConversionError, jax.errors.TracerIntegerConversionError)
_NUMBERS_ONLY = re.compile(r"unhashable type: '\w*Tracer'|Tracer doesn't define __")


def diagnose_missing(error: Exception, session: Session) -> CompileError | None:
    """Python's own error for what a number has and a tracer lacks, as in `hash(n)`, has no line."""
    if isinstance(error, AttributeError):
        is_of_numbers = any(hasattr(kind, error.name or "") for kind in (int, float))
        is_missing = is_of_numbers and isinstance(error.obj, jax.core.Tracer)
    else:
        is_missing = not isinstance(error, CompileError) and bool(_NUMBERS_ONLY.search(str(error)))
    if not (is_missing and session.has_staged):
        return None
    frames = list(traceback.walk_tb(error.__traceback__))
    frame, line = next((entry for entry in reversed(frames) if is_users_frame(entry[0])), frames[0])
    return CompileError(
        f"this line needs a Python value and has a traced one ({error}). A variable that a traced"
        " loop or branch assigns is traced from then on.",
        "Use jax.numpy's functions on it, or return it and do this outside.",
        f"{frame.f_code.co_filename}:{line}",
    )


def diagnose(error: Exception, session: Session) -> CompileError | None:
    frames = [entry for entry in traceback.walk_tb(error.__traceback__) if is_users_frame(entry[0])]
    if not frames or session.unstaged_depth:
        return None
    frame, line = frames[-1]
    code = frame.f_code
    where = f"{code.co_filename}:{line}"
    if reason := why_not_converted(code):
        return CompileError(
            f"`{code.co_name}` has control flow on a traced value, and cannot be converted"
            f" because {reason}.",
            "Define it in a file or a notebook cell and import it afresh, or use lax.cond and"
            " lax.while_loop in it.",
            where,
        )
    text = linecache.getline(code.co_filename, line).strip()
    if isinstance(error, jax.errors.TracerIntegerConversionError):
        if not session.has_staged:
            return None
        return CompileError(
            f"`{text}` needs a Python int and has a traced one. A variable that a traced loop or"
            " branch assigns is traced from then on.",
            "Index a jax.numpy array instead of a list, or loop with `for` over the list itself.",
            where,
        )
    if not is_converted(code):
        return CompileError(
            f"`{code.co_name}` has a condition on a traced value, `{text}`, and only a library"
            " calls it, so it was not found and converted.",
            "Pass the function itself to the library, or call it from your own code.",
            where,
        )
    return CompileError(
        f"`{text}` needs the truth of a traced value, where that cannot be staged: around a yield,"
        " in a function that uses locals() or eval(), in a comprehension's filter, a match or a"
        " class body, before a := in the same expression, in an `in` test, or inside a call such as"
        " any() or sorted().",
        "Move the condition into a plain if statement, or use jnp.where, jnp.any or jnp.all.",
        where,
    )
