"""Array code that several families of rules share."""

from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike


def unchanged(ct: Array, *_: Any, **__: Any) -> Array:
    return ct


def zeros_like(x: Array) -> Array:
    return lax.full_like(x, 0)


def keep_where(condition: Array, ct: Array) -> Array:
    """Exactly zero elsewhere, even where `ct` is not finite."""
    return lax.select(condition, ct, zeros_like(ct))


def one_where_zero(x: Array) -> Array:
    return lax.select(x == 0, lax.full_like(x, 1), x)


def is_complex(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.complexfloating)


def all_real(*types: Any, **_: Any) -> bool:
    return not any(is_complex(operand.dtype) for operand in types)


def cast(ct: Array, dtype: DTypeLike) -> Array:
    """A real operand takes the real part of a complex cotangent."""
    if is_complex(ct.dtype) and not is_complex(dtype):
        ct = lax.real(ct)
    return lax.convert_element_type(ct, dtype)


def other_axes(rank: int, axes: Collection[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


def restore_order(x: Array, axes: Sequence[int]) -> Array:
    """Sorts the axes of `x`, given that its axis `i` stands for axis `axes[i]`."""
    return lax.transpose(x, sorted(range(len(axes)), key=axes.__getitem__))


def pad_with_zeros(x: Array, config: Sequence[tuple[int, int, int]]) -> Array:
    """`config` holds (before, after, between) for each axis. Negative edges crop."""
    return lax.pad(x, lax.full((), 0, x.dtype), config)


def dilated(size: int, dilation: int) -> int:
    """The span of `size` elements that stand `dilation` apart."""
    return (size - 1) * dilation + 1 if size else 0


def reverse_window_padding(
    input_span: int, window_span: int, output_span: int, before: int
) -> tuple[int, int]:
    """Edges for a cotangent that is spread out by the stride, on one axis of a sliding window.

    Sliding the mirrored window over the padded cotangent then visits each input position once.
    `before` is the forward pass's padding at the start.
    """
    return window_span - 1 - before, input_span + before - output_span


def has_plain_precision(*_: Any, precision: Any, **__: Any) -> bool:
    """A dot algorithm names a type for each side, so its operands cannot change places."""
    return precision is None or isinstance(precision, tuple)


def swapped_precision(precision: Any) -> Any:
    return precision and precision[::-1]
