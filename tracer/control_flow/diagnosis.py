"""Explain a traced value that reached Python code which could not be staged."""

import linecache
import traceback

import jax

from anfgrad.ir.errors import CompileError
from anfgrad.ir.source import is_users_frame
from anfgrad.tracer.control_flow.recompile import is_converted, why_not_converted
from anfgrad.tracer.control_flow.session import Session

NEEDS_A_VALUE = (jax.errors.TracerBoolConversionError, jax.errors.TracerIntegerConversionError)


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
