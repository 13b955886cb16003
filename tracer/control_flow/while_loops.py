"""Stage the remaining trips of a loop as a `lax.while_loop`."""

import itertools
from collections.abc import Callable
from types import CellType
from typing import Any

from jax import lax

from anfgrad.tracer.control_flow import forms
from anfgrad.tracer.control_flow.forms import DEAD, Form, Known, MaybeBound, Unusable
from anfgrad.tracer.control_flow.jumps import NEXT, RAN_ON, RETURN, Jump, jump_of
from anfgrad.tracer.control_flow.paths import (
    KIND,
    RESULT,
    Path,
    Start,
    Variables,
    join_variable,
    label,
    trace_path,
)
from anfgrad.tracer.control_flow.session import Session, on_this_path, opened

_RUNNING = "<running>"
_SIDES = ("before a trip of a traced loop", "after it")

Arrays = dict[str, list[Any]]


def stage_loop(
    variables: Variables,
    running: Any,
    pending: Jump | None,
    trip: Callable[[], tuple[Jump | None, Any]],
) -> Jump | None:
    """Run `trip` while `running`. It gives its jump, and whether another trip follows."""
    site, pending = variables.site, pending or RAN_ON
    flag = variables.cells[_RUNNING] = CellType(on_this_path()(running))

    def block() -> Jump | None:
        jump, flag.cell_contents = trip()
        return jump

    with opened() as session:
        entry = {name: forms.known(value) for name, value in variables.read().items()}
        carried, path = _settle(session, variables, entry, block)
        entry[KIND] = Known(pending.kind)
        entry[RESULT] = Known(pending.value) if RETURN in pending.kinds else DEAD
        # A variable that was unbound before the loop is not in `carried`: a trip only writes it.
        joined = {
            name: carried[name]
            if name in carried
            else join_variable(name, form, path.form(name, site), site, _SIDES)
            for name, form in entry.items()
        }

        def body(state: Arrays) -> Arrays:
            outputs = path.run(*(array for name in carried for array in state[name]))
            after = {}
            for name, form in joined.items():
                end = path.form(name, site)
                after[name] = forms.arrays_for(form, end, outputs)
                if name not in carried and isinstance(end, MaybeBound) and after[name]:
                    bound = after[name][0]
                    after[name] = [lax.select(bound, *p) for p in zip(after[name], state[name])]
            return after

        first = {name: forms.arrays_for(form, entry[name]) for name, form in joined.items()}
        last = lax.while_loop(lambda state: state[_RUNNING][0], body, first)
        values = {}
        for name, form in joined.items():
            if name in carried and _is_invariant(name, entry[name], carried, path):
                form = entry[name]
            values[name] = forms.build(form, iter(last[name]), label(name), site.where)
        variables.write(values)
        del variables.cells[_RUNNING]
        return jump_of(pending.kinds | path.kinds | {NEXT}, values[KIND], values[RESULT])


def _settle(
    session: Session,
    variables: Variables,
    entry: dict[str, Form],
    block: Callable[[], Jump | None],
) -> tuple[dict[str, Form], Path]:
    """Trace the trip until the variables leave it in the forms in which they came.

    A variable that starts as an int may become a float here. Each further round promotes a type,
    so there are few.
    """
    site, outer = variables.site, variables.watch()
    carried = {name: forms.loosened(f) for name, f in entry.items() if not forms.is_unbound(f)}
    unbound = {
        name: Unusable(
            f"{label(name)} is not bound before the traced loop at {site.where}.",
            "Give it a value before the loop.",
            only_unbound=True,
        )
        for name in entry.keys() - carried.keys()
    }

    def start(*inputs: Any) -> Start:
        arrays = iter(inputs)
        values = {n: forms.build(form, arrays, label(n), site.where) for n, form in carried.items()}
        variables.write(values | unbound)
        return lambda: values[_RUNNING], variables.watch()

    while True:
        inputs = [a for name, form in carried.items() for a in forms.arrays_for(form, entry[name])]
        path = trace_path(session, variables, outer, start, block, inputs)
        after = {
            name: join_variable(name, form, path.form(name, site), site, _SIDES)
            for name, form in carried.items()
        }
        if all(forms.same_form(carried[name], after[name]) for name in carried):
            return after, path
        carried = after


def _is_invariant(name: str, before: Form, carried: dict[str, Form], path: Path) -> bool:
    """Whether every trip leaves the variable as it was, so that a Python value can stay one."""
    end = path.forms[name]
    if isinstance(end, Known) and isinstance(before, Known):
        return forms.equal(before.value, end.value)
    earlier = itertools.takewhile(name.__ne__, carried)
    offset = sum(len(forms.slots_of(carried[other])) for other in earlier)
    jaxpr = path.jaxpr.jaxpr
    return isinstance(end, forms.Slot) and (
        isinstance(carried[name], forms.Slot) and jaxpr.outvars[end.index] is jaxpr.invars[offset]
    )
