"""Guard the containers that a traced condition has chosen between.

After `a = b if traced else c`, Python's `a` *is* one of the two lists, where ours is a third. That
is the same until one of them is changed.
"""

from typing import Any

from anfgrad.ir.source import here
from anfgrad.tracer.control_flow.object_state import first_change, state_of
from anfgrad.tracer.control_flow.session import active, refusal


class Copy:
    def __init__(
        self, value: Any, originals: tuple | None, name: str, where: str, lost_order: bool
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


def record(copy: Copy) -> None:
    if active.session:
        active.session.final_checks[id(copy.value)] = copy


def _copy_behind(value: object) -> Any:
    return active.session and active.session.final_checks.get(id(value))


def is_copy(value: object) -> bool:
    copy = _copy_behind(value)
    return bool(copy and copy.is_shared)


def lost_order(value: object) -> bool:
    copy = _copy_behind(value)
    return bool(copy and copy.lost_order)


def iterated(value: Any) -> Any:
    """A value whose order is about to show."""
    if type(value) is dict and lost_order(value):
        copy = _copy_behind(value)
        raise refusal(
            f"The order of the keys in {copy.name} depends on the condition at {copy.where}.",
            "Give it one order on every path (jax.tree.map sorts them), or index it by key.",
            here(),
        )
    return value
