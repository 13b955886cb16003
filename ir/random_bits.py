"""One slice of a random array, such as a dropout mask, with the bits that the whole would have.

JAX's default generator hashes each element's position with the key, so any part can be drawn alone.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from anfgrad.ir import jax_compat, ops
from anfgrad.ir.graph import Node
from anfgrad.ir.types import Type


def can_draw_in_slices(node: Node) -> bool:
    """Whether a `random_bits` node hashes positions, and each position and result is one word."""
    assert isinstance(node.op, ops.Prim)
    with node.op.context.manager:
        hashes_positions = jax_compat.hashes_positions(node.inputs[0].type.dtype)
    return bool(
        hashes_positions
        and node.op.params["bit_width"] <= 32
        and math.prod(node.op.params["shape"]) < 2**32
    )


def bits_in_slice(
    keys: Array, whole: Type, axis: int | None = None, start: ArrayLike = 0, size: int = 0
) -> Array:
    """`axis` is one of the result's, and not one of the `keys`' own, which lead."""
    shape = [size if at == axis else n for at, n in enumerate(whole.shape)]
    position = jnp.zeros(shape, np.uint32)
    for at in range(keys.ndim, len(shape)):
        index = lax.broadcasted_iota(np.uint32, shape, at)
        index += jnp.asarray(start, np.uint32) if at == axis else np.uint32(0)
        position = position * np.uint32(whole.shape[at]) + index
    return jax_compat.threefry_bits(keys, position).astype(whole.dtype)
