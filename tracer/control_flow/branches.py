"""Stage a traced `if` as a `lax.cond`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from anfgrad.tracer.control_flow import forms
from anfgrad.tracer.control_flow.jumps import RETURN, Jump, jump_of, returning
from anfgrad.tracer.control_flow.paths import (
    KIND,
    RESULT,
    Path,
    Variables,
    join_variable,
    label,
    trace_path,
)
from anfgrad.tracer.control_flow.session import on_this_path, opened
from anfgrad.tracer.control_flow.site import Site

Block = Callable[[], Jump | None]

_SIDES = ("on one side of a traced condition", "on the other")
_LOGIC = frozenset(["lt", "le", "gt", "ge", "eq", "ne", "and", "or", "not", "convert_element_type"])


def stage_branch(
    site: Site, condition: Any, then: Block, otherwise: Block, roots: Sequence[object] = ()
) -> Jump | None:
    """Trace both sides, and leave their joined values in the function's variables.

    The variables and the objects to watch are found through the two blocks' closures. If those
    only wrap the user's blocks and values, give these as `roots`.
    """
    with opened() as session:
        variables = Variables(site, roots or (then, otherwise))
        watch, and_path = variables.watch(), on_this_path()
        paths = (
            trace_path(
                session, variables, watch, lambda: (lambda: and_path(condition), watch), then
            ),
            trace_path(
                session, variables, watch, lambda: (lambda: and_path(~condition), watch), otherwise
            ),
        )
        joined, sides = {}, {}
        for name in paths[0].forms:
            sides[name] = _sides_of(name, paths, site)
            joined[name] = join_variable(name, *sides[name], site, _SIDES)

        def run(side: int) -> list[Any]:
            outputs = paths[side].run()
            return [
                array
                for name, form in joined.items()
                for array in forms.arrays_for(form, sides[name][side], outputs)
            ]

        if _is_only_logic(paths, joined):
            arrays = [lax.select(condition, *pair) for pair in zip(run(0), run(1))]
        else:
            arrays = lax.cond(condition, functools.partial(run, 0), functools.partial(run, 1))
        results = iter(arrays)
        values = {n: forms.build(form, results, label(n), site.where) for n, form in joined.items()}
        variables.write(values)
        return jump_of(paths[0].kinds | paths[1].kinds, values[KIND], values[RESULT])


def stage_choice(
    site: Site, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]
) -> Any:
    """The value of `then() if condition else otherwise()`."""
    jump: Any = stage_branch(
        site,
        condition,
        lambda: returning(then()),
        lambda: returning(otherwise()),
        (then, otherwise),
    )
    return jump.value


def _sides_of(name: str, paths: tuple[Path, Path], site: Site) -> tuple[forms.Form, forms.Form]:
    sides = [path.form(name, site) for path in paths]
    returned = [path.kinds == {RETURN} for path in paths]
    if name in site.outlive_return and returned[0] != returned[1]:
        # Only a closure or a `finally` could read it on the side that returned. If the two values
        # do not join, drop that side's, so that the code after the `if` can still use the other.
        joined = join_variable(name, sides[0], sides[1], site, _SIDES)
        if isinstance(joined, forms.Unusable | forms.MaybeBound):
            sides[returned.index(True)] = forms.DEAD
    return sides[0], sides[1]


def _is_only_logic(paths: tuple[Path, Path], joined: dict[str, forms.Form]) -> bool:
    """Whether both sides merely compare scalars, as in `a < b and c < d` or `if c: break`."""
    slots = [slot for form in joined.values() for slot in forms.slots_of(form)]
    return all(
        not slot.aval.shape and slot.aval.dtype in (bool, jnp.int32, jnp.int64) for slot in slots
    ) and all(
        equation.primitive.name in _LOGIC and not equation.outvars[0].aval.shape
        for path in paths
        for equation in path.jaxpr.eqns
    )
