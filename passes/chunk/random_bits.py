"""One slice of a random array, such as a dropout mask, with the bits that the whole would have.

JAX's default generator hashes each element's position with the key, so any part can be drawn alone.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from anfgrad.ir import ops
from anfgrad.ir.graph import Node


def is_counted(node: Node) -> bool:
    """Whether a `random_bits` node hashes positions, and each position and result is one word."""
    assert isinstance(node.op, ops.Prim)
    return bool(
        node.inputs[0].type.dtype == jax.random.key_dtype("threefry2x32")
        and jax.threefry_partitionable.value
        and node.op.params["bit_width"] <= 32
        and math.prod(node.op.params["shape"]) < 2**32
    )


def bits_in_slice(node: Node, keys: Any, axis: int, start: Any, size: int) -> Any:
    """`axis` is one of the result's, and not one of the `keys`' own, which lead."""
    whole = node.outputs[0].type
    shape = (*whole.shape[:axis], size, *whole.shape[axis + 1 :])
    position = jnp.zeros(shape, np.uint32)
    for at in range(keys.ndim, len(shape)):
        index = lax.broadcasted_iota(np.uint32, shape, at)
        index += jnp.asarray(start, np.uint32) if at == axis else np.uint32(0)
        position = position * np.uint32(whole.shape[at]) + index
    words = jax.random.key_data(keys)
    key = [lax.broadcast_in_dim(words[..., i], shape, range(keys.ndim)) for i in (0, 1)]
    high, low = threefry2x32_p.bind(*key, jnp.zeros_like(position), position)
    return (high ^ low).astype(whole.dtype)
