"""Trace one path through the user's code: a branch, or one trip of a loop."""

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from anfgrad.ir.errors import CompileError
from anfgrad.ir.jax_compat import current_trace
from anfgrad.tracer.control_flow import forms
from anfgrad.tracer.control_flow.forms import DEAD, UNBOUND, Form, MismatchError, Unusable
from anfgrad.tracer.control_flow.jumps import RAN_ON, RETURN, Jump
from anfgrad.tracer.control_flow.mutation import Watch
from anfgrad.tracer.control_flow.recompile import is_converted
from anfgrad.tracer.control_flow.session import OpenPath, Session, refusal
from anfgrad.tracer.control_flow.site import Site
from anfgrad.tracer.nnx.flax_compat import refused_objects
from anfgrad.tracer.objects import cell_value, closure_cells
from anfgrad.tracer.python_compat import is_at_raise

# A path's Jump is joined as two more variables, with these names.
KIND, RESULT = "<kind>", "<result>"
MOST_RECURSION = 24


class Variables:
    """The variables that a site may bind, reached through the closures of its blocks."""

    def __init__(self, site: Site, blocks: Sequence[object]) -> None:
        self.site, self.blocks = site, blocks
        cells = {
            name: cell
            for block in self.blocks
            if isinstance(block, FunctionType)
            for name, cell in closure_cells(block).items()
        }
        self.cells = {name: cells[name] for name in site.assigned if name in cells}

    def read(self) -> dict[str, Any]:
        return {name: cell_value(cell, UNBOUND) for name, cell in self.cells.items()}

    def write(self, values: dict[str, Any]) -> None:
        for name, cell in self.cells.items():
            if values[name] is UNBOUND or values[name] is DEAD:
                del cell.cell_contents
            else:
                cell.cell_contents = values[name]

    def watch(self) -> Watch:
        return Watch(self.blocks, self.cells.values())


class Path(NamedTuple):
    """A traced block. Its jaxpr gives the arrays of its forms."""

    jaxpr: ClosedJaxpr
    forms: dict[str, Form]  # Of each variable, of KIND and of RESULT.
    kinds: frozenset[int]  # Of its Jump.

    def form(self, name: str, site: Site) -> Form:
        """The variable's form, as far as anything after this path can tell."""
        has_returned = self.kinds == {RETURN} and name in site.assigned
        return DEAD if has_returned and name not in site.outlive_return else self.forms[name]

    def run(self, *inputs: Any) -> list[Any]:
        return jaxpr_as_fun(self.jaxpr)(*inputs)


Start = tuple[Callable[[], Any], Watch]  # Whether the path is taken, and what it must not change.


def trace_path(
    session: Session,
    variables: Variables,
    outer: Watch,
    start: Callable[..., Start],
    block: Callable[[], Jump | None],
    inputs: Sequence[Any] = (),
) -> Path:
    """Trace `block`, once `start(*inputs)` has set the variables, and then put them back.

    `outer` holds the objects that were there before this trace.
    """
    site, before = variables.site, variables.read()
    if sum(path.site is site for path in session.open_paths) >= MOST_RECURSION:
        raise _recursion(site)
    session.has_staged = True
    ends: list[tuple[dict[str, Form], frozenset[int]]] = []

    def path(*inputs: Any) -> list[Any]:
        taken, watch = start(*inputs)
        session.open_paths.append(OpenPath(site, current_trace(), taken))
        try:
            jump = block() or RAN_ON
        except Exception as error:
            _explain(error, session, site, watch)
            raise
        finally:
            session.open_paths.pop()
            values = variables.read()
            variables.write(before)
            changed = watch.changed()
            session.has_mutated |= changed is not None
        session.check_nothing_swallowed()
        if changed is not None:
            raise _mutation(changed, site)
        values |= {KIND: jump.kind, RESULT: jump.value if RETURN in jump.kinds else DEAD}
        describer = forms.Describer(outer)
        ends.append(({name: describer.describe(v) for name, v in values.items()}, jump.kinds))
        return describer.outputs

    return Path(jax.make_jaxpr(path)(*inputs), *ends[0])


def join_variable(name: str, first: Form, second: Form, site: Site, sides: tuple[str, str]) -> Form:
    unbound = (
        f"{label(name)} is not bound on every path through the traced condition at {site.where}."
    )
    try:
        return forms.join(first, second, unbound)
    except MismatchError as mismatch:
        one, other = mismatch.args
        cause = f"{label(name)} holds {one} {sides[0]} and {other} {sides[1]}"
        next_step = "Give it one shape and structure, with arrays or numbers wherever it differs."
        if name == RESULT:
            raise refusal(f"{cause}.", next_step, site.where) from None
        return Unusable(f"{cause} (at {site.where}).", next_step)


def label(name: str) -> str:
    return "the result" if name == RESULT else f"`{name}`"


def _mutation(name: str, site: Site) -> CompileError:
    return refusal(
        f"`{name}` is changed in place under this traced condition. That would happen once, while"
        " tracing, whichever way the condition goes at run time.",
        "Assign the new value to a local variable instead, or keep it in an anfgrad.Parameter.",
        site.where,
    )


def _recursion(site: Site) -> CompileError:
    return refusal(
        "This traced condition is met again and again within itself. Both of its sides are traced,"
        " so a recursion that only it ends has no end.",
        "Write the recursion as a while loop, or bound its depth with a Python int.",
        site.where,
    )


def _explain(error: Exception, session: Session, site: Site, watch: Watch) -> None:
    """Raise a clearer error for one that left a traced path, or see that it is not swallowed."""
    if isinstance(error, CompileError):
        session.escaped = error
        return
    if isinstance(error, RecursionError):
        raise refusal(
            "Traced conditions are nested here beyond Python's recursion limit. Each elif nests.",
            "Use separate ifs that return, or lax.switch; write a recursion as a while loop.",
            site.where,
        ) from None
    if (
        owners := refused_objects(error)
    ) is not None:  # Flax stopped a change before `watch` could.
        names = (watch.name_of(owner) for owner in owners if owner in watch)
        raise _mutation(next(names, "an NNX variable"), site) from error
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last and is_converted(code := last.tb_frame.f_code) and is_at_raise(last):
        raise refusal(
            f"{error!r} is raised under the traced condition at {site.where}, whose sides are both"
            " traced before the condition is known.",
            "Use assert, which is checked at run time.",
            f"{code.co_filename}:{last.tb_lineno}",
        ) from error
    if session.escaped is None or session.escaped.__cause__ is not error:
        error.add_note(f"Raised while tracing a side of the traced condition at {site.where}.")
        refusal(
            f"{error!r} was raised under this traced condition and caught outside it. It is not"
            " known while tracing whether that path is taken.",
            "Move the try or with inside the branch or loop body, or test for the case with if.",
            site.where,
        ).__cause__ = error
