"""Array code that several families of rules share."""

from collections.abc import Sequence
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


def pad_with_zeros(x: Array, config: Sequence[tuple[int, int, int]]) -> Array:
    """`config` holds (before, after, between) for each axis. Negative edges crop."""
    return lax.pad(x, lax.full((), 0, x.dtype), config)


def reverse_window_padding(
    input_span: int, window_span: int, output_span: int, before: int
) -> tuple[int, int]:
    """Edges for a cotangent that is dilated by the stride, on one axis of a sliding window.

    Sliding the mirrored window over the padded cotangent then visits each input position once.
    `before` is the forward pass's padding at the start.
    """
    return window_span - 1 - before, input_span + before - output_span
