"""Writes out the hash behind JAX's random bits, for XLA's CPU back end.

There JAX lowers it to a loop over its rounds, each of which reads and writes the whole arrays. As
one kernel it is five times as fast, and needs no scratch space. The hash is Threefry-2x32 with 20
rounds (Salmon et al., 2011), and the bits are the same.
"""

from collections.abc import Sequence

import numpy as np
from jax import Array

from anfgrad.ir import ops
from anfgrad.ir.builder import Builder, rewrite
from anfgrad.ir.graph import Atom, Graph, Node
from anfgrad.ir.importer import apply
from anfgrad.ir.random_bits import bits_in_slice, can_draw_in_slices
from anfgrad.ir.target import Target
from anfgrad.ir.types import is_distributed, size

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def with_fast_draws(graph: Graph, is_sharded: bool, target: Target) -> Graph:
    def gains(node: Node) -> bool:
        result = node.outputs[0].type
        return size(result) >= target.fewest_fenced_elements and not is_distributed(result)

    def by_position(builder: Builder, node: Node) -> Sequence[Atom] | None:
        if not (gains(node) and can_draw_in_slices(node)):
            return None
        return [apply(builder, bits_in_slice, node.inputs, node.source, node.outputs[0].type)]

    def unrolled(builder: Builder, node: Node) -> Sequence[Atom] | None:
        """The bits are the hash's two words, exclusive-ored."""
        made = builder.producer.get(node.inputs[0])
        if not (
            made and made.op.name == "threefry2x32" and made.outputs == node.inputs and gains(node)
        ):
            return None
        bits = apply(builder, _bits, made.inputs, node.source)
        # XLA takes integer arithmetic to be cheap, and would repeat it for every reader.
        return builder.emit(ops.Fence(), [bits], [bits.type], node.source)

    if is_sharded or graph.features.isdisjoint(("random_bits", "threefry2x32")):
        return graph
    return rewrite(graph, {"random_bits": [by_position], "xor": [unrolled]}, share=False)


def _bits(first_key: Array, second_key: Array, x: Array, y: Array) -> Array:
    keys = (first_key, second_key, first_key ^ second_key ^ _PARITY)
    x, y = x + first_key, y + second_key
    for group in range(5):
        for turn in _ROTATIONS[group % 2]:
            x += y
            y = x ^ (y << np.uint32(turn) | y >> np.uint32(32 - turn))
        x += keys[(group + 1) % 3]
        y += keys[(group + 2) % 3] + np.uint32(group + 1)
    return x ^ y
