"""Axes that a reshape has merged, as in `logits.reshape(-1, words)`.

Their padding lies between their real entries. It stays there for as long as the axis is only
carried or summed, since to move the real entries first would copy the array.
"""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from anfgrad.ir.analysis.axis_flow import AxisFlow
from anfgrad.ir.families import ELEMENTWISE
from anfgrad.ir.graph import Node
from anfgrad.ir.lengths import Bucket, Dimension, is_symbolic
from anfgrad.passes.masking.site import Factors, Layout, Padding, plain

# Stands for the factors of an axis along which all entries are equal, so that any factors suit it.
UNIFORM: Factors = ()


def settled(layout: Layout, shape: Sequence[Dimension]) -> Layout:
    return tuple(factors or (n,) for factors, n in zip(layout, shape, strict=True))


def agreed_layouts(
    node: Node, flows: Sequence[AxisFlow], given: Sequence[Layout], is_active: bool
) -> tuple[list[Layout], Layout]:
    """Those that the operands must have, and the first result's."""
    inputs = [list(plain(x.type.shape)) for x in node.inputs]
    result = list(plain(node.outputs[0].type.shape)) if node.outputs else []
    only_repeats = node.op.name in ELEMENTWISE or node.op.name == "broadcast_in_dim"
    for flow in flows if len(node.outputs) == 1 else ():
        axes = [(i, axis) for i, axis in enumerate(flow.inputs) if axis is not None]
        found = {given[i][axis] for i, axis in axes} - {UNIFORM}
        if len(found) == 1 or (not found and only_repeats and not is_active):
            factors = found.pop() if found else UNIFORM
            for i, axis in axes:
                inputs[i][axis] = factors or inputs[i][axis]
            if flow.output is not None:
                result[flow.output] = factors
    return list(map(tuple, inputs)), tuple(result)


def reshaped_layout(bucket: Bucket, old: Layout, shape: Sequence[Dimension]) -> Layout:
    """A group of axes that becomes one axis keeps its factors."""
    new = list(plain(shape))
    for before, after in _groups(old, tuple(new)):
        factors, axes = _joined(old, before), [i for i in after if shape[i] != 1]
        if len(axes) == 1 and not _is_compact(factors):
            fits = math.prod(bucket.shape(factors)) == bucket.size(shape[axes[0]])
            new[axes[0]] = factors if fits else new[axes[0]]
    return tuple(new)


def moves_entries(bucket: Bucket, old: Layout, new: Layout) -> bool:
    pairs = ((_joined(old, a), _joined(new, b)) for a, b in _groups(old, new))
    return not all(_are_alike(bucket, *pair) for pair in pairs)


def reshaped(padding: Padding, x: Array, old: Layout, new: Layout, is_active: bool) -> Array:
    bucket = padding.bucket
    shape = [math.prod(bucket.shape(factors)) for factors in new]
    if not moves_entries(bucket, old, new):
        return lax.reshape(x, shape)
    pairs = [(_joined(old, a), _joined(new, b)) for a, b in _groups(old, new)]
    x = lax.reshape(x, [math.prod(bucket.shape(before)) for before, _ in pairs])
    for axis, (before, after) in enumerate(pairs):
        if not _are_alike(bucket, before, after):
            x = jnp.take(x, _sources(padding, before, after), axis, mode="clip")
    x = lax.reshape(x, shape)
    return padding.masked(x, new) if is_active else x


def _sources(padding: Padding, before: Factors, after: Factors) -> Array:
    """For each entry of the new axis, the one of the old that has the same real position."""
    position = source = jnp.zeros((), np.int32)
    for index, factor in zip(padding.indices(after), after, strict=True):
        position = position * padding.length(factor) + index
    stride = 1
    for factor in reversed(before):
        position, index = jnp.divmod(position, padding.length(factor))
        source, stride = source + index * stride, stride * padding.size(factor)
    return source


def _groups(old: Layout, new: Layout) -> Iterator[tuple[range, range]]:
    """The runs of axes that hold the same entries on both sides."""
    left, right = (
        list(itertools.accumulate(map(math.prod, layout), operator.mul)) for layout in (old, new)
    )
    a = b = 0
    for i, total in enumerate(left[:-1]):
        if total != left[-1] and total in right[b:]:
            j = right.index(total, b)
            yield range(a, i + 1), range(b, j + 1)
            a, b = i + 1, j + 1
    yield range(a, len(old)), range(b, len(new))


def _joined(layout: Layout, axes: range) -> Factors:
    return tuple(factor for axis in axes for factor in layout[axis] if factor != 1)


def _is_compact(factors: Factors) -> bool:
    """Whether the real entries come first."""
    return not any(map(is_symbolic, factors[1:]))


def _are_alike(bucket: Bucket, before: Factors, after: Factors) -> bool:
    sizes = {math.prod(bucket.shape(factors)) for factors in (before, after)}
    return before == after or (_is_compact(before) and _is_compact(after) and len(sizes) == 1)
