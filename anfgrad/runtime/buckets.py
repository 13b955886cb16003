"""A trace with symbolic lengths, masked for one bucket, and how a call's lengths reach it."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any, TypeVar

from anfgrad.compiler.closed import Closed
from anfgrad.compiler.collector import fewer_full_collections
from anfgrad.compiler.stages import Stage
from anfgrad.ir.graph import selected
from anfgrad.ir.lengths import Bucket, Lengths, UnmaskableError, symbolic_axes, value_of
from anfgrad.ir.types import TOKEN, Type
from anfgrad.passes.masking import Mask, mask
from anfgrad.passes.masking.symbols import holds_symbols
from anfgrad.report.varying import Axis, Varying
from anfgrad.runtime.resizing import resized
from anfgrad.tracer.leaves import static_fields
from anfgrad.tracer.objects import instance_fields
from anfgrad.tracer.signature import Arguments

T = TypeVar("T")


class Masking:
    def __init__(
        self, symbols: Lengths, bucket: Bucket, is_length: Sequence[bool], names: Sequence[str]
    ) -> None:
        """`is_length` flags the lengths among a call's arrays. `names` are their axes'."""
        self._symbols, self._bucket, self._names = symbols, bucket, names
        self._is_length, self._positions = is_length, selected(range(len(is_length)), is_length)
        self._masks: list[Mask] = []
        self._results: list[Type] = []
        self._cuts: list[tuple[int, int, Any]] = []

    @fewer_full_collections()
    def apply(self, closed: Closed) -> tuple[Closed, Stage]:
        start = time.perf_counter()
        static = [*static_fields(closed.result.structure), *closed.result.leaves]
        if holds_symbols([[x, *instance_fields(x).values()] for x in static]):
            raise UnmaskableError("a static part of the result holds a length that varies.")
        graph, self._masks = mask(closed.graph, self._bucket)
        count, first = len(self._positions), len(closed.touched) + self._positions[0]
        lengths, rest = graph.params[:count], graph.params[count:]
        graph = graph.with_params((*rest[:first], *lengths, *rest[first:]))
        results = closed.graph.output_types[len(closed.written) :]
        self._results = [type for type in results if type is not TOKEN]
        self._cuts = [
            (i, axis, type.shape[axis])
            for i, type in enumerate(self._results)
            for axis in symbolic_axes(type.shape)
        ]
        stage = Stage("mask", time.perf_counter() - start, graph)
        return dataclasses.replace(closed, graph=graph), stage

    def among_lengths(self, items: Sequence[T], for_a_length: T) -> list[T]:
        rest = iter(items)
        return [for_a_length if is_length else next(rest) for is_length in self._is_length]

    def lengths(self, arguments: Arguments) -> list[int]:
        """The call's, if the trace holds for them."""
        lengths = [int(arguments.arrays[i]) for i in self._positions]
        if any(length < least for length, (least, _) in zip(lengths, self._bucket.ranges)):
            raise UnmaskableError("the function needs the value of a length this short.")
        self._symbols.check(lengths)
        return lengths

    def cut(self, results: Sequence[Any], lengths: Sequence[int]) -> Sequence[Any]:
        results = list(results)
        for i, axis, dimension in self._cuts:
            results[i] = resized(results[i], axis, int(value_of(dimension, lengths)))
        return results

    def result_types(self, arguments: Arguments) -> list[Type]:
        exact = Bucket([(length, length) for length in self.lengths(arguments)])
        return list(map(exact.type, self._results))

    def summary(self, arguments: Arguments) -> Varying:
        each = zip(self._names, self.lengths(arguments), self._bucket.ranges, strict=True)
        return Varying([Axis(name, length, *span) for name, length, span in each], self._masks)
