"""All that the tracer takes from CPython without the language's promise.

tests/tracer/test_python_compat.py checks each fact, so a Python that changes one fails there.
"""

import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import dis
import functools
import gc
import inspect
import itertools
import operator
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, GeneratorType, MappingProxyType, TracebackType
from typing import Any, NamedTuple

# `signal.signal` wraps this in enum lookups, which take a tenth of a small step's time.
set_signal_handler: Callable[[int, Any], Any] = _signal.signal

# The type of what `functools.cache` and `lru_cache` return. Its memo is a dict among its referents.
MEMOISED = type(functools.cache(len))

_warnings_lock = threading.RLock()


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """Warning filters are global, and two threads that overlap here would leave them off."""
    with _warnings_lock, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def parameters_of(fn: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """From Python 3.14, an annotation may name what is imported for a type checker alone."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.signature(fn, annotation_format=annotationlib.Format.FORWARDREF).parameters
    return inspect.signature(fn).parameters


def referents(value: object) -> list[Any]:
    """The objects that `value` refers to, even from C. The order is the same each time."""
    return gc.get_referents(value)


def contents_of_all(containers: Iterable[object], dicts: Iterable[dict[Any, Any]]) -> list[Any]:
    """The referents of many containers at C's speed. `dicts` are those of them that are dicts."""
    return [*gc.get_referents(*containers), *itertools.chain(*dicts)]  # gc skips string keys.


def mapping_behind(proxy: MappingProxyType[Any, Any]) -> Mapping[Any, Any]:
    (mapping,) = gc.get_referents(proxy)
    return mapping


def position_of(iterator: Iterator[Any]) -> str:
    """Text that changes when the iterator advances, unless one of its referents changes instead."""
    if isinstance(iterator, GeneratorType):
        return str(iterator.gi_frame and iterator.gi_frame.f_lasti)
    if type(iterator).__module__ != "itertools":
        return str(operator.length_hint(iterator))
    # From Python 3.14 these cannot be pickled, and only their C fields show how far they are.
    header = object.__basicsize__
    return ctypes.string_at(id(iterator) + header, type(iterator).__basicsize__ - header).hex()


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """A code object and all those inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def with_constants(code: CodeType, replace: Callable[[Any], Any]) -> CodeType:
    """The code with each constant replaced. Any object will do, and not only a literal."""
    return code.replace(co_consts=tuple(map(replace, code.co_consts)))


def is_among(code: CodeType, candidates: Iterable[CodeType]) -> bool:
    """Whether a candidate has the same instructions, constants and lines, from whatever file."""
    return code in candidates


Span = tuple[tuple[Any, Any], tuple[Any, Any]]  # The line and column of its start, and of its end.


def body_spans(code: CodeType, whole: Span) -> list[Span]:
    """Where in the source a lambda's instructions come from. `whole` is the lambda's own span."""
    spans = (
        ((line, column), (end_line, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if end_column
    )
    return [span for span in spans if span != whole]  # 3.11 gives the return the whole lambda.


def is_at_raise(entry: TracebackType) -> bool:
    """Whether this entry of a traceback points at a `raise` statement."""
    return entry.tb_frame.f_code.co_code[entry.tb_lasti] == dis.opmap["RAISE_VARARGS"]


class Names(NamedTuple):
    """What a function's bytecode says that it takes from outside."""

    outer: frozenset[str]  # Its globals, builtins and closure variables.
    rebound: frozenset[str]
    attributes: frozenset[str]  # Those that it reads and never writes.
    strings: tuple[str, ...]
    stores_items: bool


def names_of(code: CodeType) -> Names:
    instructions = [one for part in nested_code(code) for one in dis.get_instructions(part)]

    def used_by(*operations: str) -> frozenset[str]:
        return frozenset(one.argval for one in instructions if one.opname in operations)

    constants = (one.argval for one in instructions if one.opname == "LOAD_CONST")
    return Names(
        used_by("LOAD_GLOBAL", "STORE_GLOBAL").union(code.co_freevars) - {"__class__"},
        used_by("STORE_GLOBAL", "STORE_DEREF"),
        used_by("LOAD_ATTR", "LOAD_METHOD") - used_by("STORE_ATTR"),
        tuple(constant for constant in constants if isinstance(constant, str)),
        any(one.opname == "STORE_SUBSCR" for one in instructions),
    )


def mentioned_names(code: CodeType) -> set[str]:
    """The code's globals, attributes and imports, and its strings, which `getattr` may be given."""
    parts = list(nested_code(code))
    strings = {text for part in parts for text in part.co_consts if type(text) is str}
    return strings.union(*(part.co_names for part in parts))
