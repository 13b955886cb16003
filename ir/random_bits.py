"""One slice of a random array, such as a dropout mask, with the bits that the whole would have.

JAX's default generator hashes each element's position with the key, so any part can be drawn alone.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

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
    keys: Array, whole: Type, axis: int | None = None, indices: Array | None = None
) -> Array:
    """Those at `indices` along `axis`, which is not one of the `keys`' own. Those lead."""
    given = {} if indices is None else {axis: indices.astype(np.uint32)}
    shape = [len(given[at]) if at in given else n for at, n in enumerate(whole.shape)]
    position = jnp.zeros(shape, np.uint32)
    for at in range(keys.ndim, len(shape)):
        index = lax.broadcasted_iota(np.uint32, shape, at)
        index = lax.broadcast_in_dim(given[at], shape, [at]) if at in given else index
        position = position * np.uint32(whole.shape[at]) + index
    return jax_compat.threefry_bits(keys, position).astype(whole.dtype)
