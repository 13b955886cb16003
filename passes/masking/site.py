"""What a masking rule knows of its node, and the array code that all rules share."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from anfgrad.ir import ops
from anfgrad.ir.evaluator import bind
from anfgrad.ir.lengths import Bucket, Dimension, UnmaskableError, is_symbolic, value_of
from anfgrad.ir.types import Type

# The axes that a reshape has merged into one, each with its own padding. Most axes are one factor,
# and so have their real entries first.
Factors = tuple[Dimension, ...]
Layout = tuple[Factors, ...]


def plain(shape: Sequence[Dimension]) -> Layout:
    return tuple((dimension,) for dimension in shape)


def varying_axes(layout: Layout) -> list[int]:
    return [axis for axis, factors in enumerate(layout) if any(map(is_symbolic, factors))]


class Padding:
    """A bucket, with the real lengths as values of the running trace."""

    def __init__(self, bucket: Bucket, lengths: Sequence[Array]) -> None:
        self.bucket, self._lengths = bucket, lengths
        self.size, self.has_masked = bucket.size, False

    def length(self, dimension: Dimension) -> Any:
        return value_of(dimension, self._lengths)

    def indices(self, factors: Factors) -> list[Array]:
        """For each entry of a padded axis, its index along each factor."""
        sizes = self.bucket.shape(factors)
        if len(sizes) == 1:
            return [lax.iota(np.int32, sizes[0])]
        return [lax.broadcasted_iota(np.int32, sizes, i).ravel() for i in range(len(sizes))]

    def is_real(self, layout: Layout, axes: Iterable[int] | None = None) -> Array | None:
        """Where the entries are real along these axes. None stands for everywhere."""
        shape = [math.prod(self.bucket.shape(factors)) for factors in layout]
        flags = [
            lax.broadcast_in_dim(index < self.length(factor), shape, [axis])
            for axis in sorted(set(varying_axes(layout) if axes is None else axes))
            for index, factor in zip(self.indices(layout[axis]), layout[axis], strict=True)
            if is_symbolic(factor)
        ]
        self.has_masked |= bool(flags)
        return functools.reduce(lax.bitwise_and, flags) if flags else None

    def masked(
        self, x: Array, layout: Layout, axes: Iterable[int] | None = None, fill: Any = 0
    ) -> Array:
        """With `fill` for its padding. Going backward, that drops the padding's cotangent."""
        if (is_real := self.is_real(layout, axes)) is None:
            return x
        fill = fill if isinstance(fill, Array) else lax.full((), fill, x.dtype)
        return lax.select(is_real, x, jnp.broadcast_to(fill, x.shape))

    def window(self, x: Array, axis: int, start: Dimension, size: int, fill: Any = 0) -> Array:
        """`size` entries from `start`, with `fill` for those beyond either end."""
        least, most = self.bucket.bounds(start)
        before = max(-least, 0)
        x = extended(x, axis, before, max(most + size - x.shape[axis], 0), fill)
        if least == most:
            return lax.slice_in_dim(x, least + before, least + before + size, axis=axis)
        first = self.length(start + before)
        return lax.dynamic_slice_in_dim(x, first, size, axis, allow_negative_indices=False)


class Equation(NamedTuple):
    """All that a node's masked form depends on, so that equal layers are worked on once."""

    op: ops.Prim
    inputs: tuple[Type, ...]
    outputs: tuple[Type, ...]
    layouts: tuple[Layout, ...]
    result_layout: Layout  # The first result's.
    active: tuple[bool, ...]  # Whether a gradient may be taken by each operand.
    needs_masks: bool = True


class Site(Padding):
    """Padding holds anything, NaNs too, and so do its cotangents.

    A rule masks what would reach a real entry. It also masks a result whose padded cotangents the
    derivative would add to real ones: that is the result's *guard*.
    """

    def __init__(self, bucket: Bucket, lengths: Sequence[Array], equation: Equation) -> None:
        super().__init__(bucket, lengths)
        self.equation = equation
        self.layouts, self.active = equation.layouts, equation.active
        self.shapes = [type.shape for type in equation.inputs]
        self.result_shape = equation.outputs[0].shape if equation.outputs else ()

    def is_real(self, layout: Layout, axes: Iterable[int] | None = None) -> Array | None:
        return super().is_real(layout, axes) if self.equation.needs_masks else None

    def bind(self, *operands: Any, **changes: Any) -> list[Array]:
        op = self.equation.op
        return bind(op.with_params(**changes) if changes else op, operands)

    def guarded(self, result: Array, axes: Iterable[int] | None = None) -> Array:
        is_needed = any(self.active) and jnp.issubdtype(result.dtype, jnp.inexact)
        return self.masked(result, self.equation.result_layout, axes) if is_needed else result

    def refusal(self, how: str = "along an axis that varies") -> UnmaskableError:
        return UnmaskableError(f"`{self.equation.op.name}` cannot be masked {how}.")


def extended(
    x: Array, axis: int, before: int, after: int, fill: Any = 0, between: int = 0
) -> Array:
    if not (before or after or between):
        return x
    config = [(before, after, between) if i == axis else (0, 0, 0) for i in range(x.ndim)]
    return lax.pad(x, fill if isinstance(fill, Array) else lax.full((), fill, x.dtype), config)


def extreme(dtype: Any, *, is_highest: bool) -> Any:
    """What a minimum ignores, or with `is_highest=False` a maximum."""
    if dtype == np.bool_:
        return is_highest
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).max if is_highest else jnp.iinfo(dtype).min
    has_infinity = np.isinf(np.asarray(np.inf).astype(dtype))
    highest = np.inf if has_infinity else float(jnp.finfo(dtype).max)
    return highest if is_highest else -highest
