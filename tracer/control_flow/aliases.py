"""Guard the containers that a traced condition has chosen between.

After `a = b if traced else c`, Python's `a` *is* one of the two lists, where ours is a third. The
difference shows only if one of the three is changed in place, so that is refused.
"""

from typing import TypeVar

from anfgrad.ir.source import here
from anfgrad.tracer.control_flow.object_state import first_change, state_of
from anfgrad.tracer.control_flow.session import active, refusal

T = TypeVar("T")


class JoinedValue:
    """The value of the variable `name` after the condition at `where`. Calling it checks it.

    `originals` are the objects that it stands for, or None if nothing else refers to those.
    `lost_order` is for a dict whose keys are in another order on each path.
    """

    def __init__(
        self, value: object, originals: tuple | None, name: str, where: str, lost_order: bool
    ) -> None:
        self.value, self.name, self.where, self.lost_order = value, name, where, lost_order
        self.is_shared = originals is not None
        watched = (value, *originals) if originals is not None else ()
        self._kind = type(originals[0] if originals else value).__name__
        self._states = [(part, state_of(part)) for part in watched]

    def __call__(self) -> None:
        if any(first_change(before, state_of(part)) is not None for part, before in self._states):
            raise refusal(
                f"This traced condition decides which {self._kind} {self.name}"
                " refers to, and one of them is changed in place afterwards.",
                "Make a changed copy instead, such as {**old, key: value} or [*old, item].",
                self.where,
            )


def record(joined: JoinedValue) -> None:
    if active.session:
        active.session.final_checks[id(joined.value)] = joined


def _record_of(value: object) -> JoinedValue | None:
    found = active.session and active.session.final_checks.get(id(value))
    return found if isinstance(found, JoinedValue) else None


def may_alias(value: object) -> bool:
    """Whether, in Python, `value` could be an object that another variable holds too."""
    joined = _record_of(value)
    return bool(joined and joined.is_shared)


def lost_order(value: object) -> bool:
    joined = _record_of(value)
    return bool(joined and joined.lost_order)


def iterated(value: T) -> T:
    """`value`, which is about to be iterated. A dict with no one order of keys is refused."""
    if type(value) is dict and (joined := _record_of(value)) and joined.lost_order:
        raise refusal(
            f"The order of the keys in {joined.name} depends on the condition at {joined.where}.",
            "Give it one order on every path (jax.tree.map sorts them), or index it by key.",
            here(),
        )
    return value
