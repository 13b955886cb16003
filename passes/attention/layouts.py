"""Names the axes of an attention, and follows them through transposes, reshapes and broadcasts."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jax import Array, lax

from anfgrad.ir.axes import other_axes
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Atom, Node
from anfgrad.ir.importer import apply
from anfgrad.ir.source import Source
from anfgrad.passes.simplify.table import setting


@dataclass(eq=False)
class Axis:
    """One of the attention's own, such as its heads. A reshape may show it to have `parts`."""

    length: int
    parts: tuple[Axis, ...] = ()
    may_split: bool = True
    # For an axis of a mask that is sliced before use: the axes of the slice, and where it starts.
    sliced_to: tuple[tuple[Axis, ...], int] | None = None


# For each axis of an array, the attention's axes that are merged in it, outermost first.
Layout = tuple[tuple[Axis, ...], ...]


def new_layout(shape: Iterable[int]) -> Layout:
    return tuple((Axis(n),) if n > 1 else () for n in shape)


def leaves(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    return tuple(leaf for axis in axes for leaf in (leaves(axis.parts) or [axis]))


def axes_in(layout: Iterable[Iterable[Axis]]) -> tuple[Axis, ...]:
    return leaves(axis for merged in layout for axis in merged)


def length(axes: Iterable[Axis]) -> int:
    return math.prod(axis.length for axis in axes)


def is_rearrangement(node: Node) -> bool:
    if node.op.name == "reshape":
        return setting(node, "dimensions") is None
    return node.op.name in ("squeeze", "transpose", "broadcast_in_dim")


def of_result(node: Node, operand: Layout) -> Layout | None:
    """Through a rearrangement. An axis that a broadcast adds has no name."""
    shape = node.outputs[0].type.shape
    if node.op.name == "transpose":
        return tuple(operand[i] for i in setting(node, "permutation"))
    if node.op.name == "broadcast_in_dim":
        kept = dict(zip(setting(node, "broadcast_dimensions"), operand, strict=True))
        return tuple(kept.get(i, ()) for i in range(len(shape)))
    return _regrouped(operand, shape)


def of_operand(node: Node, result: Layout) -> Layout | None:
    shape = node.inputs[0].type.shape
    if node.op.name == "transpose":
        return tuple(result[setting(node, "permutation").index(i)] for i in range(len(shape)))
    if node.op.name == "broadcast_in_dim":
        return broadcast_from(shape, [result[i] for i in setting(node, "broadcast_dimensions")])
    return _regrouped(result, shape)


def joined(operands: Sequence[Layout], rank: int) -> Layout | None:
    """Of a pointwise result, if its operands agree."""
    columns = zip(*(map(leaves, layout) for layout in operands), strict=False)
    named = [set(column).difference([()]) for column in columns]
    layout = tuple(next(iter(axes), ()) for axes in named)
    axes = axes_in(layout)
    is_aligned = all(len(each) < 2 for each in named) and len(set(axes)) == len(axes)
    return layout if is_aligned and len(layout) == rank else None


def of_product(node: Node, sides: Sequence[Layout]) -> Layout | None:
    """If it pairs each axis with itself."""
    summed, batch = setting(node, "dimension_numbers")
    pairs = (*zip(*summed, strict=True), *zip(*batch, strict=True))
    free = [x[i] for x, *used in zip(sides, summed, batch) for i in other_axes(len(x), *used)]
    layout = (*(sides[0][i] for i in batch[0]), *free)
    is_paired = all(leaves(sides[0][i]) == leaves(sides[1][j]) for i, j in pairs)
    return joined([layout], len(layout)) if is_paired else None


def broadcast_from(shape: Sequence[int], result: Sequence[tuple[Axis, ...]]) -> Layout:
    return tuple(axes if n > 1 else () for n, axes in zip(shape, result, strict=False))


def _regrouped(layout: Layout, shape: Sequence[int]) -> Layout | None:
    rest = list(axes_in(layout))
    if length(rest) != math.prod(shape):
        return None
    groups = []
    for n in shape:
        group: list[Axis] = []
        while (missing := n // length(group)) > 1:
            axis = rest.pop(0)
            if missing % axis.length == 0:
                group.append(axis)
            elif axis.length % missing == 0 and axis.may_split:
                axis.parts = Axis(missing), Axis(axis.length // missing)
                rest[:0] = axis.parts
            else:
                return None
        groups.append(tuple(group))
    return tuple(groups)


def arranged(builder: Builder, x: Atom, layout: Layout, wanted: Layout, source: Source) -> Atom:
    """`x` in the `wanted` layout, less the axes that it lacks."""
    own = axes_in(layout)
    groups = [[axis for axis in leaves(merged) if axis in own] for merged in wanted]
    order = tuple(own.index(axis) for group in groups for axis in group)
    split = tuple(axis.length for axis in own)
    return apply(builder, _arranged, [x], source, split, order, tuple(map(length, groups)))


def _arranged(x: Array, split: Sequence[int], order: Sequence[int], shape: Sequence[int]) -> Array:
    is_in_order = list(order) == sorted(order)
    return lax.reshape(x if is_in_order else lax.transpose(x.reshape(split), order), shape)
