"""What converted code calls to report each read from outside.

`whole` says that the code uses the value itself, as in `[*config]`, and not only one attribute or
item of it, as in `config.rate`.
"""

import copy
import dataclasses
import importlib.util
import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

from anfgrad.ir.source import library_of
from anfgrad.tracer.guards.guard import MISSING, is_plain
from anfgrad.tracer.guards.reads import Reads, active

T = TypeVar("T")

_COPIERS = (copy.copy, copy.deepcopy, dataclasses.asdict, dataclasses.astuple, dataclasses.replace)


def outer(value: T, name: str, reader: Callable[[], Any], whole: bool) -> T:
    """`reader` is `lambda: name`, whose closure or globals say which variable that is."""
    if active.reads:
        active.reads.ran.add(id(reader.__code__))
        active.reads.variable(reader, name, read=True, whole=whole)
    return value


def entered(first: object = None) -> None:
    """The caller of this hook has begun to run, with this first argument."""
    if active.reads and (frame := inspect.currentframe()) and frame.f_back:
        active.reads.entered(frame.f_back.f_code, first)


def used(value: T) -> T:
    """The value of a parameter, which is used whole."""
    if active.reads:
        active.reads.use(value)
    return value


def calling(function: T, call: int) -> T:
    if active.reads and not active.reads.called(function):
        active.reads.silent_calls.add(call)
    return function


def handed(value: T, call: int) -> T:
    """An argument of a call. A callee that reports no reads may read all of it."""
    if active.reads and call in active.reads.silent_calls:
        active.reads.use(value)
    return value


def may_rebind(name: str, reader: Callable[[], Any]) -> None:
    if active.reads:
        active.reads.ran.add(id(reader.__code__))
        active.reads.variable(reader, name, read=False, whole=False)


def imported(module: str, names: tuple[str, ...], reader: Callable[[], Any]) -> None:
    """An import in a function has bound this module, or these of its names."""
    if active.reads:
        module = importlib.util.resolve_name(module, reader.__globals__.get("__package__"))
        if library_of(module) is None:
            active.reads.add(sys.modules.get(module), module)
            for name in names:
                active.reads.attribute(sys.modules.get(module), name, read=True, whole=True)


def with_attribute(owner: T, key: str, read: bool, whole: bool) -> T:
    """`owner`, whose attribute `key` is about to be read, or else written."""
    if active.reads:
        active.reads.attribute(owner, key, read=read, whole=whole)
    return owner


def watching(function: Any) -> Any:
    """What to call for `function`, so that `getattr` and a copy of a config count as reads."""
    reads = active.reads
    if reads and (function is getattr or function is hasattr):
        return lambda owner, key, *default: function(
            with_attribute(owner, key, True, True), key, *default
        )
    if not (reads and type(function) is FunctionType and function in _COPIERS):
        return function

    def copier(*args: Any, **kwargs: Any) -> Any:
        for original in args[:1]:
            reads.fields(original)
        return function(*args, **kwargs)

    return copier


@dataclasses.dataclass
class _AwaitingKey:
    """Stands for a dict in `dict[key]`, until the key has been computed."""

    reads: Reads
    owner: dict[Any, Any]
    whole: bool

    def __getitem__(self, key: Any) -> Any:
        self.reads.item(self.owner, key if is_plain(key) else MISSING, read=True, whole=self.whole)
        return self.owner[key]


def with_item(owner: Any, key: Any, read: bool, whole: bool) -> Any:
    """`owner`, which is about to be indexed. `key` is None unless the index is a constant."""
    if active.reads and read and key is None and type(owner) is dict:
        return _AwaitingKey(active.reads, owner, whole)
    if active.reads:
        active.reads.item(owner, MISSING if key is None else key, read=read, whole=whole)
    return owner
