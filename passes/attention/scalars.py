"""Turns the array code around a softmax into graphs of scalars.

A mask, a bias or a dropout draw is followed back to the smallest values that it is made from, so
that only those are operands, and each tile makes its own part.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from anfgrad.ir import jax_compat, ops
from anfgrad.ir.attention import INDEX, array_type
from anfgrad.ir.builder import Builder
from anfgrad.ir.families import ELEMENTWISE
from anfgrad.ir.graph import Atom, Const, Graph, Node, Var, fresh, is_scalar
from anfgrad.ir.importer import apply
from anfgrad.ir.random_bits import can_draw_in_slices
from anfgrad.ir.types import is_distributed, nbytes, size
from anfgrad.passes.attention import layouts
from anfgrad.passes.attention.layouts import Axis, Layout, is_rearrangement
from anfgrad.passes.simplify.table import setting

_DEEPEST = 48


def _is_unsplit(sharding: object) -> bool:
    return isinstance(sharding, jax.NamedSharding) and not any(sharding.spec)


def is_pointwise(node: Node) -> bool:
    if not isinstance(node.op, ops.Prim):
        return False
    if (sharding := node.op.params.get("sharding")) is not None and not _is_unsplit(sharding):
        return False
    if node.op.name == "bitcast_convert_type":
        return node.inputs[0].type.shape == node.outputs[0].type.shape
    return node.op.name in ELEMENTWISE and not is_distributed(node.outputs[0].type)


class Operand(NamedTuple):
    array: Atom
    layout: Layout
    word: int | None = None  # Of a random key.


class Origins:
    """What the values of one graph are made from."""

    def __init__(self, graph: Graph, constants: Mapping[Atom, Const]) -> None:
        """Some of its parameters are known to be `constants`."""
        self.constants = constants
        self.producer: dict[Atom, Node] = {v: node for node in graph.nodes for v in node.outputs}
        self.pattern = functools.cache(_pattern)
        self._bytes: dict[Atom, float] = {}

    def constant(self, atom: Atom) -> np.generic | None:
        """The number that every element is."""
        if (node := self.producer.get(atom)) is None:
            return getattr(self.constants.get(atom, atom), "scalar", None)
        is_cast = node.op.name == "convert_element_type"
        if is_rearrangement(node) or (is_cast and jnp.issubdtype(atom.type.dtype, jnp.floating)):
            with np.errstate(all="ignore"):
                number = self.constant(node.inputs[0])
                return None if number is None else number.astype(atom.type.dtype)
        return None

    def counts(self, node: Node) -> bool:
        """Whether it is a running sum of ones, as in Keras's causal mask."""
        is_sum = node.op.name == "cumsum" and not setting(node, "reverse")
        return (
            is_sum
            and self.constant(node.inputs[0]) == 1
            and node.outputs[0].type.dtype.itemsize >= 4
        )

    def is_made_in_tiles(self, atom: Atom) -> bool:
        """Whether what it is made from takes hardly more memory than it does."""
        return self._bytes_of_sources(atom, 0) <= 1.125 * nbytes(atom.type)

    def _bytes_of_sources(self, atom: Atom, depth: int) -> float:
        """The least from which a tile could make its part of `atom`."""
        if atom not in self._bytes:
            node, total = self.producer.get(atom), math.inf
            if isinstance(known := self.constants.get(atom, atom), Const):
                total = 0 if is_scalar(known) or self.pattern(known) else total
            elif node and (node.op.name == "iota" or _is_drawn(node) or self.counts(node)):
                total = 0
            elif node and node.op.name == "slice" and {*(setting(node, "strides") or [1])} == {1}:
                total = total if self._bytes_of_sources(node.inputs[0], depth + 1) else 0
            elif node and depth < _DEEPEST and (is_pointwise(node) or is_rearrangement(node)):
                each = (
                    (self._bytes_of_sources(x, depth + 1), nbytes(x.type)) for x in {*node.inputs}
                )
                total = sum(map(min, each))
            self._bytes[atom] = total
        return self._bytes[atom]


def _is_drawn(node: Node) -> bool:
    return node.op.name == "random_bits" and can_draw_in_slices(node)


class _Pattern(NamedTuple):
    """A constant array as a function of its indices."""

    axes: tuple[int, ...]
    # For a matrix that is constant along its diagonals: where each run of them starts, as
    # `column - row`, and its value. With none, it is a vector that holds its own indices.
    runs: tuple[tuple[int, Const], ...] = ()


def _pattern(constant: Const) -> _Pattern | None:
    axes = tuple(i for i, n in enumerate(constant.type.shape) if n > 1)
    value, dtype = constant.value, constant.type.dtype
    if not (isinstance(dtype, np.dtype) and getattr(value, "is_fully_addressable", True)):
        return None
    if len(axes) == 1 and dtype.kind in "iu":
        is_range = np.array_equal(np.ravel(value), np.arange(size(constant.type)))
        return _Pattern(axes) if is_range else None
    if len(axes) != 2 or not np.array_equal(
        (x := np.asarray(value).squeeze())[1:, 1:], x[:-1, :-1]
    ):
        return None
    diagonals = np.concatenate([x[:0:-1, 0], x[0]])
    starts = [0, *np.flatnonzero(diagonals[1:] != diagonals[:-1]) + 1]
    if len(starts) > 3:
        return None
    return _Pattern(
        axes, tuple((int(i) + 1 - len(x), Const.number(diagonals[i], dtype)) for i in starts)
    )


class Scalars:
    """One element of each value, over parameters that `graph` puts in order."""

    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self.within: set[Atom] = set()  # The attention's own values, which are never operands.
        self.builder = Builder()
        self.operands: dict[Operand, Var] = {}
        self._positions: dict[tuple[tuple[Axis, ...], np.dtype], Var] = {}
        self._given: dict[Atom, tuple[Var, Layout]] = {}
        self._known: dict[tuple[Atom, Layout], Atom] = {}
        self.is_faithful = True  # False once a given value has been read in another layout.

    def give(self, atom: Atom, layout: Layout) -> Var:
        """Make `atom` a first parameter."""
        self._given[atom] = Var(array_type((), atom.type.dtype)), layout
        return self._given[atom][0]

    @property
    def given(self) -> list[Var]:
        return [param for param, _ in self._given.values()]

    def of(self, atom: Atom, layout: Layout) -> Atom:
        key = atom, tuple(map(layouts.leaves, layout))
        if key not in self._known:
            self._known[key] = self._followed(*key) or self._operand(Operand(*key))
        return self._known[key]

    def _followed(self, atom: Atom, layout: Layout) -> Atom | None:
        if atom in self._given:
            param, own = self._given[atom]
            self.is_faithful &= tuple(map(layouts.leaves, own)) == layout
            return param
        if (number := self._origins.constant(atom)) is not None:
            return Const.number(number, atom.type.dtype)
        if isinstance(known := self._origins.constants.get(atom, atom), Const):
            return self._of_constant(known, layout)
        if (node := self._origins.producer.get(atom)) is None:
            return None
        if is_rearrangement(node):
            before = layouts.of_operand(node, layout)
            return None if before is None else self.of(node.inputs[0], before)
        if atom not in self.within and not self._origins.is_made_in_tiles(atom):
            return None
        type = array_type((), atom.type.dtype)
        if node.op.name == "iota":
            index = self._position(layout[setting(node, "dimension")], np.int32)
            return apply(self.builder, jnp.astype, [index], node.source, type.dtype)
        if node.op.name == "cumsum":
            index = self._position(layout[setting(node, "axis")], np.int32)
            return apply(self.builder, _count, [index], node.source, type.dtype)
        if node.op.name == "slice":
            each = zip(
                node.inputs[0].type.shape, layout, setting(node, "start_indices"), strict=True
            )
            whole = (
                axes if n == layouts.length(axes) else (Axis(n, (), False, (axes, start)),)
                for n, axes, start in each
            )
            return self.of(node.inputs[0], tuple(whole))
        if _is_drawn(node):
            (keys,) = node.inputs
            words = [self._operand(Operand(keys, layout[: keys.type.ndim], i)) for i in (0, 1)]
            position = self._position(layouts.axes_in(layout[keys.type.ndim :]), np.uint32)
            return apply(self.builder, _bits, [*words, position], node.source, type.dtype)
        inputs = [self.of(x, layouts.broadcast_from(x.type.shape, layout)) for x in node.inputs]
        op = node.op
        if isinstance(op, ops.Prim) and op.params.get("sharding") is not None:  # It has a rank.
            op = op.with_params(sharding=None)
        return self.builder.emit(op, inputs, [type], node.source)[0]

    def _of_constant(self, constant: Const, layout: Layout) -> Atom | None:
        if (pattern := self._origins.pattern(constant)) is None:
            return None
        indices = [self._position(layout[i], np.int32) for i in pattern.axes]
        if not pattern.runs:
            return apply(self.builder, jnp.astype, indices, None, constant.type.dtype)
        starts, values = zip(*pattern.runs, strict=True)
        return apply(self.builder, _by_diagonal, [*indices, *values], None, starts)

    def _operand(self, operand: Operand) -> Var:
        self.is_faithful &= operand.array not in self.within
        self.is_faithful &= not any(x.sliced_to for x in layouts.axes_in(operand.layout))
        dtype = operand.array.type.dtype if operand.word is None else np.uint32
        return self.operands.setdefault(operand, Var(array_type((), dtype)))

    def _position(self, axes: tuple[Axis, ...], dtype: type) -> Var:
        """The index into these axes, merged."""
        return self._positions.setdefault((axes, np.dtype(dtype)), Var(array_type((), dtype)))

    def graph(self, first: Var, result: Atom, axes: Sequence[Axis], name: str) -> Graph:
        """From `first`, every operand, and the index along each of the `axes`."""
        builder, index = Builder(), dict(zip(axes, fresh([INDEX] * len(axes)), strict=True))

        def position(merged: Sequence[Axis], dtype: np.dtype, start: int = 0) -> Atom:
            parts = layouts.leaves(merged)
            indices = [
                position(x.sliced_to[0], INDEX.dtype, x.sliced_to[1]) if x.sliced_to else index[x]
                for x in parts
            ]
            return apply(
                builder, _merged, indices, None, tuple(x.length for x in parts), dtype, start
            )

        builder.replace(self._positions.values(), [position(*key) for key in self._positions])
        for node in self.builder.nodes:
            builder.copy(node)
        params = (first, *self.operands.values(), *index.values())
        return builder.finish(params, builder.read([result]), name)


def without_casts(producer: Mapping[Atom, Node], atom: Atom) -> Atom:
    """Those that widen a float, and so change no value."""
    while (node := producer.get(atom)) and node.op.name == "convert_element_type":
        old, new = node.inputs[0].type.dtype, atom.type.dtype
        if (
            not all(jnp.issubdtype(x, jnp.floating) for x in (old, new))
            or old.itemsize >= new.itemsize
        ):
            break
        atom = node.inputs[0]
    return atom


def key_word(keys: Array, word: int) -> Array:
    return jax.random.key_data(keys)[..., word]


def _bits(high: Array, low: Array, position: Array, dtype: np.dtype) -> Array:
    return jax_compat.threefry_hash(high, low, position).astype(dtype)


def _merged(*args: Any) -> Array:
    position: Array
    *indices, lengths, dtype, start = args
    position = indices[0].astype(dtype) if indices else jnp.zeros((), dtype)
    for index, n in zip(indices[1:], lengths[1:], strict=True):
        position = position * n + index.astype(dtype)
    return position + start if start else position


def _count(index: Array, dtype: np.dtype) -> Array:
    return (index + 1).astype(dtype)


def _by_diagonal(row: Array, column: Array, *args: Array) -> Array:
    result, *values, starts = args
    for start, value in zip(starts[1:], values, strict=True):
        result = jnp.where(column - row >= start, value, result)
    return result
