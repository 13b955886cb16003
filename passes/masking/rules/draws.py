"""Random draws, with the bits that they would have unpadded: each is a hash of its position."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, lax

from anfgrad.ir import jax_compat
from anfgrad.ir.lengths import Dimension, symbolic_axes
from anfgrad.passes.masking.rules.registry import rule
from anfgrad.passes.masking.site import Site


@rule("random_bits", "random_split")
def _draw(site: Site, keys: Array, *, shape: Sequence[Dimension], **params: Any) -> Array:
    sizes, varying = site.bucket.shape(shape), symbolic_axes(shape)
    with site.equation.op.context.manager:
        hashes_positions = jax_compat.hashes_positions(keys.dtype)
    if not hashes_positions:
        raise site.refusal("unless its generator is JAX's default")
    if not varying or (len(varying) == 1 and math.prod(sizes[: varying[0]]) == 1):
        return site.bind(keys, shape=sizes)[0]
    if params.get("bit_width", 64) > 32 or math.prod(sizes) >= 2**32:
        raise site.refusal("for 64 bits, but along its first axis")
    whole = (*keys.shape, *sizes)
    position = lax.full(whole, 0, np.uint32)
    for axis, dimension in enumerate(shape, keys.ndim):
        length = lax.convert_element_type(site.length(dimension), np.uint32)
        position = position * length + lax.broadcasted_iota(np.uint32, whole, axis)
    return jax_compat.threefry_bits(keys, position).astype(site.equation.outputs[0].dtype)
