"""A compiled function's traces: one for each signature, good while what it read is unchanged."""

import contextlib
import itertools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from anfgrad.backend_xla.executables import ExecutableCache
from anfgrad.backend_xla.shardings import device_count
from anfgrad.compiler.options import Options
from anfgrad.dispatch import reasons
from anfgrad.dispatch.pad_advice import padding_advice
from anfgrad.dispatch.specialisation import Specialisation
from anfgrad.ir import progress
from anfgrad.ir.errors import refuse
from anfgrad.ir.jax_compat import is_tracing
from anfgrad.ir.lengths import LeakedLengthError, Length, has_symbolic_lengths
from anfgrad.ir.source import here, library_of
from anfgrad.tracer.context import converting
from anfgrad.tracer.control_flow.runtime import converter
from anfgrad.tracer.functions import name_of
from anfgrad.tracer.guards import reads
from anfgrad.tracer.guards.guard import Guard, is_plain
from anfgrad.tracer.leaves import static_fields
from anfgrad.tracer.nnx.calls import with_owner
from anfgrad.tracer.objects import may_become_unequal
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
    # Its call's structure, if that has static fields which compare by value and can change. The
    # guard watches those very objects, so a later call's own must still be equal to them.
    structure: PyTreeDef | None = None
    described: list[tuple[int, Any]] | None = None  # Likewise such static leaves, by position.
    changes: Sequence[reasons.Change] = ()  # Since the traces before it.
    is_prepared: bool = False
    is_cleared: bool = False  # Other wrappers of its function may still hold it.

    def suits(self, arguments: Arguments) -> bool:
        """Whether it is still good, for a call of its signature."""
        return (
            (self.guard is None or self.guard.holds())
            and (self.structure is None or self.structure == arguments.structure)
            and (
                self.described is None
                or all(arguments.described[i] == d for i, d in self.described)
            )
            and not (self.is_cleared or self.specialisation.holds_tracers)
        )


class Traces:
    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        self.fn, self._options, self.executables = fn, options, ExecutableCache()
        self._moves_arguments = options.parallel is not None or options.in_shardings is not None
        self._lock = threading.RLock()  # For the cache. It is never held while tracing.
        self._turn = threading.RLock()  # Keeps two threads from making the same trace.
        self._cache: OrderedDict[Hashable, list[Trace]] = OrderedDict()
        # A restored checkpoint commits some arrays, and the next step the rest. Both share a trace.
        self._settled: weakref.WeakValueDictionary[Hashable, Trace] = weakref.WeakValueDictionary()
        self._recompilations = 0
        self._counted: list[tuple[Hashable, Trace]] = []

    def __contains__(self, key: Hashable) -> bool:
        return key in self._cache

    def clear(self) -> None:
        with self._lock:
            for trace in itertools.chain(*dict.values(self._cache)):
                trace.is_cleared = True
            self._cache.clear()
            self._settled.clear()
            self.executables = ExecutableCache()
            self._recompilations, self._counted = 0, []
        _epoch.current(is_stale=True)

    @contextlib.contextmanager
    def counting(self, trace: Trace, arguments: Arguments) -> Iterator[None]:
        """Around a trace's compilation. One for NumPy's arrays reuses what JAX's have compiled."""
        if (most := self._options.max_compilations) is None:
            yield
            return
        places = (getattr(x, "sharding", None) for x in arguments.arrays)
        key = arguments.unplaced_key(), tuple(s if device_count(s) > 1 else None for s in places)
        is_new = not any(
            other is trace or (known == key and (other.guard is None or other.guard.holds()))
            for known, other in self._counted
        )
        if is_new and len(self._counted) == most:
            changes = trace.changes or [reasons.Change("its signature is new", "")]
            refuse(
                f"`{name_of(self.fn)}` would be compiled again, past max_compilations={most}: "
                f"{reasons.summary(changes)}.",
                changes[0].advice or "Raise max_compilations.",
            )
        yield
        self._counted += [(key, trace)] * is_new

    def find(
        self, key: Hashable, arguments: Arguments, specialise: Callable[[], Specialisation]
    ) -> Trace:
        found, _ = self._look_up(key, arguments)
        if found is None:
            # A thread that is within a trace never waits, since the other may be waiting for that
            # trace: their functions may call each other. At worst it repeats some work.
            is_nested = is_tracing() or reads.active.reads is not None
            with contextlib.nullcontext() if is_nested else self._turn:
                found, variants = self._look_up(key, arguments)
                if found is None:
                    found = self._shared_or_new(key, arguments, specialise, variants)
                    self._keep(key, found, list(filter(_may_return, variants)))
        if outer := reads.active.reads:
            if found.guard:
                outer.include(found.guard)
            for owner in with_owner(self.fn, {}).values():  # The guard leaves out what is copied.
                outer.use(owner)
        return found

    def _look_up(self, key: Hashable, arguments: Arguments) -> tuple[Trace | None, list[Trace]]:
        """The trace to use, if there is one, and all those of the signature."""
        with self._lock:
            try:
                variants = self._cache.get(key, [])
            except TypeError:
                arguments.check_hashable(self.fn)
                raise
        found = next((t for t in variants if t.suits(arguments)), None)
        if found is not None:
            self._keep(key, found, variants)
        return found, variants

    def _shared_or_new(
        self,
        key: Hashable,
        arguments: Arguments,
        specialise: Callable[[], Specialisation],
        stale: list[Trace],
    ) -> Trace:
        may_share = key is arguments.key and not (self._moves_arguments or is_tracing())
        settled = arguments.settled_key() if may_share else None
        trace = self._settled.get(settled)
        if trace is None or not trace.suits(arguments):
            with converting(self._options.convert):
                trace = self._trace(arguments, specialise, stale)
            if settled is not None:
                self._settled[settled] = trace
        return trace

    def _keep(self, key: Hashable, trace: Trace, others: list[Trace]) -> None:
        if trace.specialisation.holds_tracers:
            return
        with self._lock:
            self._cache.pop(key, None)  # Unlike `move_to_end`, this reorders the plain dict too.
            self._cache[key] = [trace, *(t for t in others if t is not trace)][:_MOST_VARIANTS]
            if len(self._cache) > CACHED_SIGNATURES:
                self._cache.popitem(last=False)

    def _trace(
        self, arguments: Arguments, specialise: Callable[[], Specialisation], stale: list[Trace]
    ) -> Trace:
        arguments.check_hashable(self.fn)
        signature, fields = reasons.Signature(arguments), static_fields(arguments.structure)
        changes = []
        # Within another trace nothing is compiled, and a symbolic one is logged by its bucket's.
        is_logged = not (is_tracing() or has_symbolic_lengths())
        if self._cache and is_logged:
            self._recompilations += 1
            changes = self._changes(arguments, signature, stale)
            reasons.log(name_of(self.fn), self._recompilations, changes)
        with progress.compiling(name_of(self.fn)), reads.recording(converter) as recorded:
            progress.note("tracing")
            self._record_inputs(
                recorded, reasons.static_leaves(self.fn, arguments, signature), fields
            )
            with _epoch.current(is_stale=bool(stale)):
                specialisation = specialise()
        if is_logged:
            reasons.warn_of_leaks(name_of(self.fn), recorded.record.leaks())
        if has_symbolic_lengths() and (kept := recorded.record.leaks(Length)):
            raise LeakedLengthError(
                f"`{name_of(self.fn)}` stores a length that varies in `{kept[0]}`, which now holds "
                "a symbol.",
                "Set it before the call, or pass the length to where it is used.",
                here(),
            )
        if guard := recorded.guard():
            _epoch.watch(guard)
        replaced = [trace for trace in stale if trace.is_prepared]
        structure = arguments.structure if any(map(_may_change_in_place, fields)) else None
        described = [
            (i, arguments.described[i])
            for i, leaf in enumerate(signature.leaves)
            if leaf.type is None and may_become_unequal(leaf.detail)
        ]
        return Trace(
            specialisation, guard, signature, replaced, structure, described or None, changes
        )

    def _record_inputs(
        self, recorded: reads.Reads, leaves: list[tuple[Any, str]], fields: list[Any]
    ) -> None:
        """The trace gets the function and the static parts of its arguments as they are."""
        fn = self.fn
        if with_owner(fn, {}):  # It gets a copy of an NNX module, as of any other argument.
            fn = fn.__func__ if isinstance(fn, MethodType) else type(fn).__call__
        recorded.add(fn, name_of(self.fn))
        recorded.called(fn)
        for leaf, name in leaves:
            recorded.add(leaf, name)
        for value in fields:
            recorded.hold(value, type(value).__name__)

    def _changes(
        self, arguments: Arguments, signature: reasons.Signature, stale: list[Trace]
    ) -> list[reasons.Change]:
        if stale and stale[0].guard and (broken := stale[0].guard.broken()):
            return reasons.of_locations(broken)
        with self._lock:
            # An OrderedDict's own views look each key up, and a static argument may have changed.
            latest = itertools.islice(reversed(dict.values(self._cache)), _MOST_COMPARED)
            earlier = [variants[0] for variants in latest]
        for trace in earlier:  # Its signature holds the very object that has changed.
            is_same = trace.described and all(d in arguments.described for _, d in trace.described)
            if is_same and trace.guard and (broken := trace.guard.broken()):
                return reasons.of_locations(broken)
        kept = [trace.signature for trace in earlier]
        changes = reasons.of_arguments(self.fn, arguments, signature, kept)
        if changes[0].advice is reasons.FOR_SHAPES:
            advice = padding_advice(self.fn, arguments, signature, kept, self._options.pad)
            changes[0] = changes[0]._replace(advice=advice)
        return changes


def _may_change_in_place(field: Any) -> bool:
    """Whether it compares by value, and is the user's to change."""
    kind: Any = type(field)
    if kind.__eq__ is object.__eq__ or library_of(kind.__module__) not in (None, "python"):
        return False
    return not is_plain(field)


def _may_return(stale: Trace) -> bool:
    """Whether to keep a stale trace: a number may get its old value again, but an array won't."""
    return stale.guard is not None and all(is_plain(p.value) for p in stale.guard.broken())
