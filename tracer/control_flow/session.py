"""What one trace knows: the functions it has converted, and the traced conditions it is under."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
from jax.extend.core import get_opaque_trace_state

from anfgrad.ir.errors import CompileError

if TYPE_CHECKING:
    from anfgrad.tracer.control_flow.reach import Reach


class Site(NamedTuple):
    """One place in the user's code that may be staged."""

    where: str
    assigned: tuple[str, ...] = ()  # The function's variables that it may bind.
    outlive_return: tuple[str, ...] = ()  # Those of them that can be read after a return.


class Region(NamedTuple):
    """A branch or a loop body that is being traced."""

    site: Site
    trace: object
    taken: Callable[[], jax.Array]


@dataclasses.dataclass
class Session:
    reach: "Reach"
    regions: list[Region] = dataclasses.field(default_factory=list)
    has_staged: bool = False  # From then on, jax.jit would have refused the program.
    has_mutated: bool = False  # A traced path changed an object, so it cannot be tried again.
    unstaged_depth: int = 0
    escaped: CompileError | None = None  # To raise if the user's code swallows an exception.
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
    from anfgrad.tracer.control_flow.reach import Reach  # The rewrite that it runs needs Site.

    if active.session:
        yield active.session
        return
    session = active.session = Session(Reach())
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
    """Whether we are directly in a region. A trace between may be one that JAX caches."""
    regions = active.session.regions if active.session else []
    return bool(regions) and regions[-1].trace == get_opaque_trace_state()


def on_this_path() -> Callable[[Any], Any]:
    """A function that ands its argument with the traced conditions around the code now running.

    Under vmap every lane runs every branch, so a check or a loop has to know if its lane counts.
    """
    if active.session and under_traced_condition():
        taken = active.session.regions[-1].taken
        return lambda condition: taken() & condition
    return lambda condition: condition
