"""Clamps the starts of dynamic slices, which the primitives would do for themselves.

Where XLA splits the sliced axis, it adds each shard's offset to the start before it clamps, and so
reads or writes the wrong elements for a start that is out of bounds.
"""

from collections.abc import Sequence

import numpy as np
from jax import Array, lax

from anfgrad.ir.builder import Builder, Rewrites, rewrite
from anfgrad.ir.graph import Atom, Graph, Node, is_scalar
from anfgrad.ir.importer import apply


def with_clamped_starts(graph: Graph) -> Graph:
    rewrites: Rewrites = {"dynamic_slice": [_clamp_starts], "dynamic_update_slice": [_clamp_starts]}
    return rewrite(graph, rewrites, share=False)


def _clamp_starts(builder: Builder, node: Node) -> Sequence[Atom]:
    whole = node.inputs[0].type.shape
    arrays = node.inputs[: len(node.inputs) - len(whole)]
    window = (arrays[1] if len(arrays) == 2 else node.outputs[0]).type.shape
    starts = []
    for start, length, size in zip(node.inputs[len(arrays) :], whole, window, strict=True):
        last = length - size
        is_within = is_scalar(start) and 0 <= start.scalar <= last
        starts.append(start if is_within else apply(builder, _clamped, [start], node.source, last))
    # Not `add`, which would apply this rewrite again.
    builder.nodes.append(node._replace(inputs=(*arrays, *starts)))
    return node.outputs


def _clamped(start: Array, last: int) -> Array:
    return lax.clamp(
        lax.full_like(start, 0), start, lax.full_like(start, min(last, np.iinfo(start.dtype).max))
    )
