"""A compiled function with `pad=`. Where a `Pad` has no mask, one symbolic trace serves it."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from anfgrad.compiler.options import Options
from anfgrad.dispatch.ahead_of_time import Lowered
from anfgrad.dispatch.function import CompiledFunction, with_static
from anfgrad.dispatch.padder import Call, Padder
from anfgrad.dispatch.reasons import logger
from anfgrad.dispatch.specialisation import Specialisation
from anfgrad.dispatch.traces import CACHED_SIGNATURES, Trace, Traces
from anfgrad.ir.errors import refuse
from anfgrad.ir.jax_compat import is_tracing
from anfgrad.ir.lengths import Bucket, LeakedLengthError, Lengths, Range, UnmaskableError
from anfgrad.ir.source import here
from anfgrad.report import Report
from anfgrad.report.varying import Varying
from anfgrad.runtime.buckets import Masking
from anfgrad.runtime.debugging import is_debugging
from anfgrad.runtime.mesh_arguments import process_count
from anfgrad.tracer.capture import last_users_line
from anfgrad.tracer.functions import name_of
from anfgrad.tracer.parameter import Parameter
from anfgrad.tracer.signature import Arguments, ArgumentSet, StaticArgument

T = TypeVar("T")
Aliases = tuple[Parameter | None, ...]

# The keyword that passes the real lengths. The function never sees it.
_LENGTHS = "real lengths"
_THE_LENGTHS = ArgumentSet(lambda **_: None, (), _LENGTHS, "lengths")
# Code such as a convolution often holds only from some length up. These are tried in turn.
_FLOORS = (1, 2, 4, 16)


class PaddedFunction(CompiledFunction):
    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        super().__init__(fn, options)
        self._with_masks = Padder(fn, [pad for pad in options.pad if pad.mask])
        self._padder = Padder(fn, [pad for pad in options.pad if not pad.mask], options.parallel)
        if self._padder.pads and options.parallel and process_count(options.parallel.mesh) > 1:
            refuse(
                "ag.Pad has mask=None, and the mesh spans processes whose lengths may differ.",
                "Give it a mask, or pad each process's batch yourself.",
            )
        self._symbolic = Traces(fn, options)
        self._symbols = functools.cache(Lengths)
        # The cause and the line for each signature that cannot be traced, or masked.
        self._refused: dict[Hashable, tuple[str, str | None]] = {}
        self._logged: set[tuple[str, str | None]] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call, lengths = self._with_masks.pad(args, kwargs)
        return self._with_masks.cut(self._masked_or_exact(super().__call__, call)[0], lengths)

    def explain(self, *args: Any, **kwargs: Any) -> Report:
        call, _ = self._with_masks.pad(args, kwargs)
        report, refusal = self._masked_or_exact(super().explain, call)
        report.varying = Varying(refusal=refusal) if refusal else report.varying
        return report

    def lower(self, *args: Any, **kwargs: Any) -> Lowered:
        return self._masked_or_exact(super().lower, self._with_masks.pad(args, kwargs)[0])[0]

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        by_position, by_name = self._static.chosen(args, kwargs)
        traced = (x for i, x in enumerate(args) if i not in by_position)
        named = {name: x for name, x in kwargs.items() if name not in by_name}
        return jax.eval_shape(
            functools.partial(with_static, self, by_position, by_name), *traced, **named
        )

    def clear_cache(self) -> None:
        super().clear_cache()
        self._symbolic.clear()
        self._refused.clear()

    def _masked_or_exact(
        self, method: Callable[..., T], call: Call
    ) -> tuple[T, UnmaskableError | None]:
        refusal = None
        if self._padder.pads and self._is_worth_padding():
            (args, kwargs), lengths = self._padder.pad(*call)
            try:
                if all(lengths):
                    return method(*args, **kwargs, **{_LENGTHS: [*map(np.int32, lengths)]}), None
            except UnmaskableError as error:
                refusal = UnmaskableError(error.cause, error.where)
        result = method(*call[0], **call[1])  # The user's own errors are raised here.
        if refusal:
            self._log_once(refusal, "is compiled for the exact shapes of such calls")
        return result, refusal

    def _is_worth_padding(self) -> bool:
        """Not where nothing is compiled, nor where a search for NaNs would find the padding's."""
        is_eager = self.options.is_interpreted or jax.config.jax_disable_jit  # type: ignore[attr-defined]
        return not (is_eager or is_tracing() or is_debugging())

    def _log_once(self, refusal: UnmaskableError, what: str) -> None:
        if (what, refusal.where) not in self._logged:
            self._logged.add((what, refusal.where))
            line = refusal.where or here()
            logger.warning("%s: %s %s: %s", line, name_of(self.fn), what, refusal.cause)

    def _cached(self, key: Hashable, arguments: Arguments, as_themselves: Aliases) -> Trace:
        find = functools.partial(super()._cached, key, arguments, as_themselves)
        return self._unless_refused(key, find) if _has_lengths(arguments) else find()

    def _unless_refused(self, key: Hashable, find: Callable[[], Trace]) -> Trace:
        if refused := self._refused.get(key):
            raise UnmaskableError(*refused)
        try:
            return find()
        except UnmaskableError as error:
            if len(self._refused) > CACHED_SIGNATURES:
                self._refused.clear()
            self._refused[key] = error.cause, error.where
            raise

    def _specialise(self, arguments: Arguments, as_themselves: Aliases) -> Specialisation:
        if not _has_lengths(arguments):
            return super()._specialise(arguments, as_themselves)
        leaves = (x.value if isinstance(x, StaticArgument) else x for x in arguments.leaves)
        args, kwargs = arguments.structure.unflatten(leaves)
        padder, lengths = self._padder, map(int, kwargs.pop(_LENGTHS))
        bucket, refusals = list(map(padder.range_of, padder.pads, lengths)), []
        for ranges in dict.fromkeys(self._ranges_to_trace(bucket)):
            symbols = self._symbols(ranges)
            symbolic = self._split(*padder.symbolic(args, kwargs, symbols.dimensions))
            trace = functools.partial(self._symbolic_trace, symbolic, as_themselves)
            try:
                with symbols.tracing():
                    found = self._unless_refused((symbolic.key, as_themselves), trace)
            except UnmaskableError as error:
                refusals.append(UnmaskableError(error.cause, error.where))
                continue
            served = [(max(own.least, least), size) for own, (least, size) in zip(ranges, bucket)]
            if refusals and served == list(ranges):
                self._log_once(refusals[-1], "is traced again for each size")
            names, flags = padder.names(args, kwargs), arguments.within(_THE_LENGTHS)
            masking = Masking(symbols, Bucket(served), flags, names)
            return found.specialisation.masked(arguments, masking)
        raise refusals[-1]

    def _ranges_to_trace(self, bucket: Sequence[tuple[int, int]]) -> Iterator[tuple[Range, ...]]:
        """Every length at once, and then the bucket's own, of which more is known."""
        padder, wholes = self._padder, []
        for pad, (_, size) in zip(padder.pads, bucket, strict=True):
            most = padder.size_for(pad, pad.sizes[-1]) if isinstance(pad.sizes, list) else None
            # Where a length of 1 has a size of its own, the other sizes need not allow for it.
            wholes.append(
                Range(1, 1) if size == 1 else Range(1 + (padder.size_for(pad, 1) == 1), most)
            )
        for ranges in (wholes, bucket):
            for floor in _FLOORS:
                yield tuple(
                    Range(max(least, min(floor, max(own, size // 2))), most)
                    for (least, most), (own, size) in zip(ranges, bucket, strict=True)
                )

    def _symbolic_trace(self, arguments: Arguments, as_themselves: Aliases) -> Trace:
        specialise = functools.partial(super()._specialise, arguments, as_themselves)
        try:
            return self._symbolic.find((arguments.key, as_themselves), arguments, specialise)
        except (UnmaskableError, LeakedLengthError):
            raise
        except Exception as error:  # If it is the user's own, the exact trace raises it again.
            line = last_users_line(error)
            said = str(getattr(error, "cause", error)).removeprefix(f"{line}: ").partition("\n")[0]
            cause = f"this line needs the value of a length that varies ({said.rstrip('.')})."
            raise UnmaskableError(cause, line) from None


def _has_lengths(arguments: Arguments) -> bool:
    return _LENGTHS in arguments.structure.children()[1].node_data()[1]
