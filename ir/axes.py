"""Arithmetic on axes and on a product's settings, which rules, passes and back ends all need."""

from collections.abc import Container, Sequence
from typing import Any

from jax import Array, lax


def other_axes(rank: int, *excluded: Container[int]) -> list[int]:
    return [axis for axis in range(rank) if not any(axis in axes for axes in excluded)]


def restore_order(x: Array, axes: Sequence[int]) -> Array:
    """Sorts the axes of `x`, given that its axis `i` stands for axis `axes[i]`."""
    return lax.transpose(x, sorted(range(len(axes)), key=axes.__getitem__))


def dilated(size: int, dilation: int) -> int:
    """The span of `size` elements that stand `dilation` apart."""
    return (size - 1) * dilation + 1 if size else 0


def has_plain_precision(*_: Any, precision: Any, **__: Any) -> bool:
    """A dot algorithm names a type for each side, so its operands cannot change places."""
    return precision is None or isinstance(precision, tuple)


def swapped_precision(precision: Any) -> Any:
    return precision and precision[::-1]
