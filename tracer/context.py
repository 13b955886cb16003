"""Whether one of our own transforms is running the current code, and converting it."""

import contextlib
import contextvars
from collections.abc import Iterator

_is_capturing = contextvars.ContextVar("is_capturing", default=False)
_is_converting = contextvars.ContextVar("is_converting", default=True)


def is_capturing() -> bool:
    """Whether one of our transforms is running the current code, even if JAX evaluates it now."""
    return _is_capturing.get()


def is_converting() -> bool:
    return _is_converting.get()


def capturing() -> contextlib.AbstractContextManager[None]:
    return _with_value(_is_capturing, True)


def converting(converts: bool) -> contextlib.AbstractContextManager[None]:
    return _with_value(_is_converting, converts)


@contextlib.contextmanager
def _with_value(variable: contextvars.ContextVar[bool], value: bool) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
