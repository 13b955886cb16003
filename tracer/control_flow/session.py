"""What one trace knows: the functions it has converted, and the traced conditions it is under."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from anfgrad.ir.errors import CompileError
from anfgrad.ir.jax_compat import current_trace
from anfgrad.tracer.control_flow.reach import Reach
from anfgrad.tracer.control_flow.site import Site


class OpenPath(NamedTuple):
    """A branch or a loop body that is being traced."""

    site: Site
    trace: object  # JAX's trace state within it.
    taken: Callable[[], jax.Array]  # Whether it, and every path around it, runs.


@dataclasses.dataclass
class Session:
    reach: Reach = dataclasses.field(default_factory=Reach)
    open_paths: list[OpenPath] = dataclasses.field(default_factory=list)
    has_staged: bool = False  # Whether any condition was traced, which jax.jit would refuse.
    has_mutated: bool = False  # A traced path changed an object, so it cannot be tried again.
    unstaged_depth: int = 0  # How many open `try`s catch JAX's error for a traced condition.
    escaped: CompileError | None = None  # To raise if the user's code swallows an exception.
    # Run when the session ends. Each is filed under the id of the value that it checks.
    final_checks: dict[int, Callable[[], None]] = dataclasses.field(default_factory=dict)

    def check_nothing_swallowed(self) -> None:
        if self.escaped:
            raise self.escaped


class _Active(threading.local):
    session: Session | None = None


active = _Active()


@contextlib.contextmanager
def opened() -> Iterator[Session]:
    """The running session, or a new one that lasts as long as the `with` block."""
    if active.session:
        yield active.session
        return
    session = active.session = Session()
    try:
        yield session
        session.check_nothing_swallowed()
        for check in session.final_checks.values():
            check()
    finally:
        active.session = None
        session.reach.release()


def refusal(cause: str, next_step: str, where: str | None) -> CompileError:
    """An error that the user's own `except` cannot turn into a wrong number."""
    error = CompileError(cause, next_step, where)
    if active.session:
        active.session.escaped = error
    return error


def under_traced_condition() -> bool:
    """Whether the running code is directly in a traced branch or loop body.

    Within a `jax.jit` there it is not: JAX may reuse that trace under another condition.
    """
    paths = active.session.open_paths if active.session else []
    return bool(paths) and paths[-1].trace == current_trace()


def on_this_path() -> Callable[[Any], Any]:
    """A function that ands its argument with the traced conditions around the code now running.

    Under vmap every lane runs every branch, so a check or a loop has to know if its lane counts.
    """
    if active.session and under_traced_condition():
        taken = active.session.open_paths[-1].taken
        return lambda condition: taken() & condition
    return lambda condition: condition
