"""Tell the user's code from the libraries that are already written for tracing."""

import functools
import sys
import sysconfig
from types import FrameType, FunctionType

from anfgrad.ir.source import LIBRARIES

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@functools.cache
def library_of(module: str | None) -> str | None:
    """The library that a module belongs to: "python" for the standard one, None for the user's."""
    package = (module or "").partition(".")[0]
    if package in LIBRARIES:
        return package
    if package in sys.stdlib_module_names:
        # A user's code.py or statistics.py may shadow the standard one.
        file = getattr(sys.modules.get(package), "__file__", None)
        if file is None or file.startswith(_STANDARD_LIBRARY):
            return "python"
    return None


def is_users_function(function: FunctionType) -> bool:
    # __module__ is no guide, because functools.wraps copies it.
    return library_of(function.__globals__.get("__name__")) is None


def is_users_frame(frame: FrameType) -> bool:
    return library_of(frame.f_globals.get("__name__")) is None


def users_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if library_of(base.__module__) is None]


def users_line() -> str | None:
    """The innermost line of the user's that is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_users_frame(frame):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else None
