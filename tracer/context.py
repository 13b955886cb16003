"""Whether one of our own transforms is running the current code."""

import contextlib
import contextvars
from collections.abc import Iterator

_is_capturing = contextvars.ContextVar("is_capturing", default=False)


def is_capturing() -> bool:
    """Whether one of our transforms is running the current code, even if JAX evaluates it now."""
    return _is_capturing.get()


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    token = _is_capturing.set(True)
    try:
        yield
    finally:
        _is_capturing.reset(token)
