"""Run `while` and `for` as Python for as long as they are concrete, and stage the rest."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from types import CellType, GeneratorType
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax

from anfgrad.ir.source import here, is_users_frame, library_of
from anfgrad.tracer.control_flow import aliases, jumps, python_types
from anfgrad.tracer.control_flow.branches import Block, stage_branch, stage_choice
from anfgrad.tracer.control_flow.checks import check_at_run_time
from anfgrad.tracer.control_flow.jumps import BREAK, CONTINUE, NEXT, Jump, landed, may_run_on
from anfgrad.tracer.control_flow.mutation import Watch
from anfgrad.tracer.control_flow.paths import Variables
from anfgrad.tracer.control_flow.python_types import Tracer
from anfgrad.tracer.control_flow.session import opened, refusal
from anfgrad.tracer.control_flow.site import Site
from anfgrad.tracer.control_flow.while_loops import stage_loop
from anfgrad.tracer.objects import hidden_parts_of, parts_of

Body = Callable[[Any], Jump | None]

# After a traced break or return, a range with more trips left than this becomes a `while_loop`.
# Other loops, and ranges whose body needs a Python index, are unrolled up to the second limit.
MOST_UNROLLED_RANGE = 16
MOST_UNROLLED_ITEMS = 10_000


@dataclasses.dataclass(frozen=True, eq=False)
class TracedRange:
    """A `range` with a traced bound."""

    start: int | jax.Array
    stop: int | jax.Array
    step: int | jax.Array

    def __iter__(self) -> NoReturn:
        raise refusal(
            "This range has a traced length, so only a for statement can loop over it, directly.",
            "Write `for i in range(n):`, and accumulate into a variable.",
            here(),
        )

    def __reversed__(self) -> "TracedRange":
        last = self.start + (-((self.start - self.stop) // self.step) - 1) * self.step
        return TracedRange(last, self.start - self.step, -self.step)

    def holds(self, index: Any) -> Any:
        if isinstance(self.step, Tracer):
            return ((self.step > 0) & (index < self.stop)) | ((self.step < 0) & (index > self.stop))
        return index < self.stop if self.step > 0 else index > self.stop


def any_range(*bounds: Any) -> range | TracedRange:
    if not any(isinstance(bound, Tracer) for bound in bounds):
        return range(*bounds)
    range(*(1 if isinstance(bound, Tracer) else bound for bound in bounds))  # Python's own checks.
    values = [_python_int(bound) for bound in bounds]
    start, stop, step = [0, *values, 1] if len(values) == 1 else [*values, 1][:3]
    if isinstance(step, Tracer):
        check_at_run_time(Site(here() or ""), step != 0, lambda: "range() step is zero")
    return TracedRange(start, stop, step)


def _python_int(bound: Any) -> Any:
    if not isinstance(bound, Tracer):
        return operator.index(bound)
    if bound.shape or not (jnp.issubdtype(bound.dtype, jnp.integer) or bound.dtype == bool):
        raise refusal(
            f"range() takes integers, and this is {bound.dtype}{list(bound.shape)}.",
            "Cast it with .astype(int).",
            here(),
        )
    return lax.full_like(jnp.asarray(0), bound)  # Weakly typed, like Python's ints.


def proceed(site: Site, jump: Jump | None, rest: Block, *roots: object) -> Block:
    """What to call to run `rest` on the paths that have not jumped."""
    if jump is None:
        return rest
    if not may_run_on(jump):
        return lambda: jump
    skip = functools.partial(jumps.taken, jump)
    roots = (rest, [jump.value], *roots)
    return functools.partial(stage_branch, site, jump.kind == NEXT, rest, skip, roots)


def while_loop(
    site: Site, test: Callable[[], Any], body: Block, otherwise: Block | None = None
) -> Jump | None:
    return _finish(site, _run_while(site, test, body), otherwise)


def endless_loop(site: Site, body: Block) -> Jump | None:
    """`while True`, which only a jump can leave."""
    jump: Any = _run_while(site, lambda: True, body)
    return landed(jumps.taken(jump), BREAK)


def _run_while(site: Site, test: Callable[[], Any], body: Block) -> Jump | None:
    jump = None
    while (running := test()) is True:
        jump = landed(body(), CONTINUE)
        if jump:
            running = _test_unless(site, jump, test)
            break
    if running is not False:

        def trip() -> tuple[Jump | None, Any]:
            jump = landed(body(), CONTINUE)
            return jump, _test_unless(site, jump, test)

        jump = stage_loop(Variables(site, (test, body)), running, jump, trip)
    return jump


def _test_unless(site: Site, jump: Jump | None, test: Callable[[], Any]) -> Any:
    """The loop's test, which is false, and not evaluated, on the paths that have jumped."""
    if jump is None:
        return test()
    return may_run_on(jump) and stage_choice(
        site._replace(outlive_return=site.assigned),  # The test may bind a variable, by :=.
        jump.kind == NEXT,
        test,
        lambda: False,
    )


def for_loop(
    site: Site, header: Callable[[], Any], body: Body, otherwise: Block | None = None
) -> Jump | None:
    items = aliases.iterated(header())
    if isinstance(items, TracedRange):
        return _finish(site, _stage_range(site, items, body, None), otherwise)
    jump, iterator = None, iter(items)
    for count, item in enumerate(iterator, 1):
        jump = landed(body(item), CONTINUE)
        if jump:
            if may_run_on(jump):
                rest = items[count:] if isinstance(items, range) else _drain(site, header, iterator)
                jump = _after_traced_exit(site, rest, body, jump)
            break
    return _finish(site, jump, otherwise)


def _after_traced_exit(site: Site, rest: range | list, body: Body, jump: Any) -> Jump | None:
    if isinstance(rest, range) and rest[MOST_UNROLLED_RANGE:]:
        with opened() as session:
            try:
                return _stage_range(site, TracedRange(rest.start, rest.stop, rest.step), body, jump)
            except Exception:
                if rest[MOST_UNROLLED_ITEMS:] or session.has_mutated:
                    raise
                # The body needs a Python index or changes a shape: forget the error, and unroll.
                session.escaped = None
    for item in rest:
        if not may_run_on(jump):
            break
        jump = proceed(site, jump, functools.partial(_run_trip, body, item), body, [item])()
    return jump


def _run_trip(body: Body, item: Any) -> Jump | None:
    return landed(body(item), CONTINUE)


def _stage_range(site: Site, items: TracedRange, body: Body, jump: Jump | None) -> Jump | None:
    variables = Variables(site, [body])
    index = variables.cells["<index>"] = CellType(items.start)

    def another(jump: Jump | None) -> Any:
        in_range = items.holds(index.cell_contents)
        return in_range if jump is None else (jump.kind == NEXT) & in_range

    def trip() -> tuple[Jump | None, Any]:
        jump = _run_trip(body, python_types.mark(index.cell_contents, frozenset([int])))
        index.cell_contents += items.step
        return jump, another(jump)

    return stage_loop(variables, another(jump), jump, trip)


def _drain(site: Site, header: Callable[[], Any], iterator: Iterator) -> list:
    """The remaining items, provided that nothing can tell that they were all taken."""
    next_step = "Loop over a list or a range instead, or write a while loop."
    problem = "This loop can be left on a traced condition, so all its items are taken beforehand"
    if _runs_users_code(iterator):
        raise refusal(f"{problem}, yet a generator or iterator makes them.", next_step, site.where)
    watch = Watch([header])
    items = list(itertools.islice(iterator, MOST_UNROLLED_ITEMS + 1))
    if len(items) > MOST_UNROLLED_ITEMS:
        raise refusal(f"{problem}, and there are too many.", next_step, site.where)
    if (name := watch.changed()) is not None:
        raise refusal(f"{problem}, which would use up `{name}`.", next_step, site.where)
    return items


def _runs_users_code(part: object) -> bool:
    """Whether advancing this iterator may call a function, or run a generator of the user's."""
    if isinstance(part, GeneratorType):
        return part.gi_frame is not None and is_users_frame(part.gi_frame)
    if isinstance(part, Iterator) and library_of(type(part).__module__) is None:
        return True
    if not isinstance(part, Iterator | tuple):
        return False
    return any(
        (isinstance(part, Iterator) and callable(inner)) or _runs_users_code(inner)
        for _, _, inner in (*parts_of(part), *hidden_parts_of(part))
        if not isinstance(inner, type)
    )


def _finish(site: Site, jump: Jump | None, otherwise: Block | None) -> Jump | None:
    """Run the loop's `else` where nothing left the loop. A break in it belongs to an outer loop."""
    if otherwise is None or not may_run_on(jump):
        return landed(jump, BREAK)
    if jump is None:
        return otherwise()
    left = jumps.taken(jump)
    roots = (otherwise, [jump.value])
    return stage_branch(site, jump.kind == NEXT, otherwise, lambda: landed(left, BREAK), roots)
