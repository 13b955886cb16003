"""Python's control flow on traced values, staged as `lax.cond` and `lax.while_loop`.

`reach` finds the user's functions, and `recompile` converts each once: `source` proves which syntax
tree is its own, and `rewrite` turns that into calls of `runtime`. There a concrete condition runs
as Python, and a traced one goes to `branches` or `loops`, which trace `paths`, join the variables'
`forms`, and refuse any `mutation`. docs/control-flow.md has the rules as users meet them.
"""

import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from jax.extend import source_info_util

from anfgrad.tracer.control_flow.diagnosis import NEEDS_A_VALUE, diagnose
from anfgrad.tracer.control_flow.session import opened

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

source_info_util.register_exclusion(os.path.dirname(__file__))


def convert(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A callable with the same meaning, in which control flow on tracers is staged."""

    @functools.wraps(function, updated=())
    def converted(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with opened() as session:
            for value in (function, *args, *kwargs.values()):
                session.reach.add(value)
            try:
                return function(*args, **kwargs)
            except NEEDS_A_VALUE as error:
                if clearer := diagnose(error, session):
                    raise clearer from error
                raise

    return converted
