"""What a function that reported nothing may have read, going by its bytecode.

Such a function has no source, or JAX had its trace cached.
"""

import collections
import inspect
from types import FunctionType
from typing import Any, Protocol

from anfgrad.tracer.guards.guard import MISSING
from anfgrad.tracer.guards.lookups import MUTABLE, MUTATORS, is_self_of
from anfgrad.tracer.guards.record import MOST_NESTING, Record
from anfgrad.tracer.python_compat import names_of


class Listener(Protocol):
    record: Record

    def variable(self, function: Any, name: str, *, read: bool, whole: bool) -> None: ...
    def attribute(self, owner: Any, key: str, *, read: bool, whole: bool) -> None: ...
    def item(self, owner: Any, key: Any, *, read: bool, whole: bool) -> None: ...
    def use(self, value: Any) -> None: ...


def estimate(reads: Listener, function: FunctionType, *, may_have_run: bool) -> None:
    """If it may have run, an object of which it names no attribute counts as used whole."""
    names = names_of(function.__code__)
    owners = [value for value in reads.record.objects() if is_self_of(function, value)]
    with reads.record.listing() as found:
        for name in sorted(names.outer - names.rebound):
            reads.variable(function, name, read=True, whole=False)
    owners += found
    whole = []
    for _ in range(MOST_NESTING):
        with reads.record.listing() as found:
            for owner in owners:
                if not isinstance(owner, (*MUTABLE, collections.UserDict)):
                    keys = [key for key in sorted(names.attributes) if _has(owner, key)]
                    whole += [] if keys else [owner]
                    for key in keys:
                        reads.attribute(owner, key, read=True, whole=False)
                elif not names.stores_items and MUTATORS.isdisjoint(names.attributes):
                    keys = [k for k in names.strings if isinstance(owner, dict) and k in owner]
                    for key in keys or [MISSING]:
                        reads.item(owner, key, read=True, whole=False)
        owners = list({id(value): value for value in found}.values())
    for owner in whole if may_have_run else ():
        reads.use(owner)


def _has(owner: Any, key: str) -> bool:
    return inspect.getattr_static(owner, key, MISSING) is not MISSING
