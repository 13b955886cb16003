"""A compiled function's traces: one for each signature, good while what it read is unchanged."""

import itertools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import jax

from anfgrad.dispatch import reasons
from anfgrad.dispatch.specialisation import Specialisation
from anfgrad.ir import progress
from anfgrad.ir.jax_compat import is_tracing
from anfgrad.tracer.control_flow.runtime import converter
from anfgrad.tracer.functions import name_of
from anfgrad.tracer.guards import reads
from anfgrad.tracer.guards.guard import Guard, is_plain
from anfgrad.tracer.signature import Arguments

CACHED_SIGNATURES = 128
_MOST_VARIANTS = 4  # Of one signature, for a flag that goes back and forth.
_MOST_COMPARED = 8  # Earlier signatures, to say why a call compiles again.


class _Epoch:
    """JAX caches the traces of loop bodies and jitted helpers, which go stale when ours do.

    Tracing within a new value of this context misses those caches, and clears nobody's.
    """

    def __init__(self) -> None:
        self._context, self._number = jax.make_user_context(0), 0
        self._lock = threading.Lock()
        self._guards: weakref.WeakSet[Guard] = weakref.WeakSet()

    def current(self, *, is_stale: bool) -> AbstractContextManager[Any]:
        """The context to trace in. It is new if any live trace of any function has gone stale.

        JAX may have cached a helper during that trace, and would give it to this one.
        """
        with self._lock:
            if is_stale or not all(guard.holds() for guard in self._guards):
                self._number += 1
                self._guards.clear()
            return self._context(self._number)

    def watch(self, guard: Guard) -> None:
        with self._lock:
            self._guards.add(guard)


_epoch = _Epoch()


@dataclass(eq=False)
class Trace:
    specialisation: Specialisation
    guard: Guard | None
    signature: reasons.Signature
    # The stale traces of this signature, kept until it is compiled, so it can reuse executables.
    replaced: list["Trace"] = field(default_factory=list)
    is_prepared: bool = False

    def is_current(self) -> bool:
        is_stale = self.guard is not None and not self.guard.holds()
        return not (is_stale or self.specialisation.holds_tracers)


class Traces:
    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        self._lock = threading.RLock()
        self._cache: OrderedDict[Hashable, list[Trace]] = OrderedDict()
        self._recompilations = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._cache

    def find(
        self, key: Hashable, arguments: Arguments, specialise: Callable[[], Specialisation]
    ) -> Trace:
        with self._lock:
            try:
                variants = self._cache.get(key, [])
            except TypeError:
                arguments.check_hashable(self._fn)
                raise
            found = next(filter(Trace.is_current, variants), None)
            if found is None:
                found = self._trace(arguments, specialise, variants)
                variants = list(filter(_may_return, variants))
            if not found.specialisation.holds_tracers:
                others = [variant for variant in variants if variant is not found]
                self._cache[key] = [found, *others][:_MOST_VARIANTS]
                self._cache.move_to_end(key)
            if len(self._cache) > CACHED_SIGNATURES:
                self._cache.popitem(last=False)
        if reads.active.reads and found.guard:
            reads.active.reads.include(found.guard)
        return found

    def _trace(
        self, arguments: Arguments, specialise: Callable[[], Specialisation], stale: list[Trace]
    ) -> Trace:
        arguments.check_hashable(self._fn)
        signature = reasons.Signature(arguments)
        if self._cache and not is_tracing():  # Within another trace, nothing is compiled.
            self._recompilations += 1
            changes = self._changes(arguments, signature, stale)
            reasons.log(name_of(self._fn), self._recompilations, changes)
        with progress.compiling(name_of(self._fn)), reads.recording(converter) as recorded:
            progress.note("tracing")
            recorded.add(self._fn, name_of(self._fn))
            for leaf, name in reasons.static_leaves(self._fn, arguments, signature):
                recorded.add(leaf, name)
            with _epoch.current(is_stale=bool(stale)):
                specialisation = specialise()
        if not is_tracing():
            reasons.warn_of_leaks(name_of(self._fn), recorded.leaks())
        if guard := recorded.guard():
            _epoch.watch(guard)
        replaced = [trace for trace in stale if trace.is_prepared]
        return Trace(specialisation, guard, signature, replaced)

    def _changes(
        self, arguments: Arguments, signature: reasons.Signature, stale: list[Trace]
    ) -> list[reasons.Change]:
        if stale and stale[0].guard and (broken := stale[0].guard.broken()):
            return reasons.of_locations(broken)
        latest = itertools.islice(reversed(self._cache.values()), _MOST_COMPARED)
        earlier = [variants[0].signature for variants in latest]
        return reasons.of_arguments(self._fn, arguments, signature, earlier)


def _may_return(stale: Trace) -> bool:
    """Whether to keep a stale trace: a number may get its old value again, but an array won't."""
    return stale.guard is not None and all(is_plain(p.value) for p in stale.guard.broken())
