"""The Variables of NNX objects that a gradient is taken by, chosen as by `nnx.grad`."""

from collections.abc import Sequence
from typing import Any

import jax

from anfgrad.ir.errors import refuse
from anfgrad.tracer.nnx.calls import holds_objects
from anfgrad.tracer.nnx.flax_compat import loaded_nnx
from anfgrad.tracer.nnx.heap import is_object, is_variable


def selections(arguments: Sequence[Any], filters: Sequence[Any]) -> list[Any]:
    """The arguments, with the `nnx.State` that is to be differentiated in place of each module.

    A filter of None means the Params. A shared Variable is listed once, as by `nnx.grad`.
    """
    nnx, seen = loaded_nnx(), set()

    def is_new(path: Any, variable: Any) -> bool:
        if id(variable) in seen:
            return False
        seen.add(id(variable))
        return True

    def select(argument: Any, chosen: Any) -> Any:
        def state(value: Any) -> Any:
            if not is_object(value):
                return value
            if not is_variable(value):
                return nnx.state(value, nnx.All(nnx.Param if chosen is None else chosen, is_new))
            is_chosen = chosen is None or nnx.filterlib.to_predicate(chosen)((), value)
            return value if is_chosen and is_new((), value) else None

        if holds_objects(argument):
            return jax.tree.map(state, argument, is_leaf=is_object)
        if chosen is not None:
            cause = "`nnx.DiffState` is given for an argument that holds no NNX object."
            refuse(cause, "Give its position as a plain number.")
        return argument

    return list(map(select, arguments, filters))


def substituted(argument: Any, selection: Any) -> Any:
    """The argument, with its selection's values. Its objects are copies, and change in place."""

    def substitute(value: Any, new: Any) -> Any:
        if not is_object(value):
            return new
        if not is_variable(value):
            loaded_nnx().update(value, new)
        elif new is not None:
            value.set_raw_value(new.get_raw_value())
        return value

    if not holds_objects(argument):
        return selection
    return jax.tree.map(substitute, argument, selection, is_leaf=is_object)
