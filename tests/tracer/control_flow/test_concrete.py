"""On concrete values, converted code is the Python that was written."""

import asyncio
import functools
import traceback

import jax
import pytest

from anfgrad.tracer.control_flow.conversion import convert
from anfgrad.tracer.control_flow.runtime import converter
from tests.support.control_flow import marked_line

TOTAL = 0


def patterns(n):
    for item in ([1, n, 3], {"k": n, "j": 2}, "text", None):
        match item:
            case [first, *rest] if first > n:
                return rest
            case {"k": 1, **others}:
                return others
            case str() as text:
                if n == 2:
                    return text
    return first


def bindings(n):
    if n:
        import os.path as paths
        from math import floor

        size: int = floor(n + 0.5)
        unset: float  # noqa: F842
        del n
        try:
            raise KeyError(paths.sep)
        except KeyError as error:
            return size, error.args
    return [last := k for k in range(3) if (n or k) > 0], last


def scopes(n):
    global TOTAL
    TOTAL = count = 0

    def bump(by=n, *, twice=n > 1):
        """A docstring."""
        if by:
            nonlocal count
            count += by * (2 if twice else 1)

    while count < n:
        TOTAL += 1
        bump()
    return TOTAL, count, bump.__doc__, bump.__qualname__


class Base:
    def describe(self, n):
        return n + 1


class Derived(Base):
    __secret = 5

    def describe(self, n):
        if n:
            __local = super().describe(n) if n > 1 else self.__secret
        else:
            __local = Derived.__name__
        return __local, __class__.__name__


def definitions(n):
    if n >= 0:

        @functools.cache
        def double(k):
            return 2 * k

        class Local:
            size = 3
            scaled = size * n if n else size

            def __init__(self):
                self.__hidden = double(n) or -1

    return vars(Local()), Local.scaled, Local.__qualname__, double.__name__


def frames(n):
    if n:
        extra = n
    return sorted(locals()), eval("n + 1") if n else None


def generators(n):
    def values():
        for k in range(5):
            if k == n:
                continue
            if (yield k) or k > 3:
                return
        yield -1

    async def waited():
        return await asyncio.sleep(0, n) if n else -1

    return list(values()), asyncio.run(waited())


def unwinding(n):
    log = []
    for k in range(3):
        try:
            if k == n:
                break
            if k == 1:
                raise ValueError
        except ValueError:
            log.append("except")
            continue
        else:
            log.append("else")
        finally:
            log.append("finally")
            if n == 2 and k == 2:
                return log  # noqa: B012
    else:
        log.append("done")
    return log, k


def evaluation_order(n):
    log = []

    class Loud:
        def __init__(self, value):
            log.append(value)
            self.value = value

        def __bool__(self):
            log.append("bool")
            return bool(self.value)

        def __lt__(self, other):
            return self.value < other.value

    if Loud(n) and not Loud(n - 1) or Loud(0):  # noqa: RUF021
        log.append(Loud(0) < Loud(n) < Loud(2) < Loud(3))
    return log, f"{n=:>{n + 2}} {'a'!r}", [] or n, max([], default=n), str(b"a", "ascii")


same_line = (lambda n: n + 1 if n else 7), (lambda n: (lambda: n or 9)())


@pytest.mark.parametrize(
    "function",
    [
        patterns,
        bindings,
        scopes,
        Derived().describe,
        definitions,
        frames,
        generators,
        unwinding,
        evaluation_order,
        *same_line,
    ],
)
def test_same_result(function):
    assert converter(function.__code__, function.__globals__)
    for n in range(4):
        assert convert(function)(n) == function(n)


def test_code_that_catches_jaxs_error_still_gets_it():
    def f(x):
        try:
            return 1.0 if x > 0 else 2.0
        except jax.errors.TracerBoolConversionError:
            return 3.0

    assert jax.jit(convert(f))(1.0) == jax.jit(f)(1.0) == 3.0


def test_a_concrete_assert_fails_at_once():
    def f(x):
        assert x.ndim == 1, f"rank {x.ndim}"

    with pytest.raises(AssertionError, match="rank 0"):
        jax.make_jaxpr(convert(f))(1.0)


@pytest.mark.parametrize("run", [lambda f: f, jax.jit])
def test_a_traceback_ends_at_the_users_line(run):
    def f(x):
        while x < 3:
            if x > 0:
                x = x + {}["missing"]  # here
        return x

    with pytest.raises(KeyError) as caught:
        run(convert(f))(1.0)
    last = traceback.extract_tb(caught.tb)[-1]
    assert (f"{last.filename}:{last.lineno}", last.name) == (marked_line(f), "f")
