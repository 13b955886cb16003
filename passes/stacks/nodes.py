"""The nodes that take a stack apart along its first axis, and that put one together."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Atom, Node
from anfgrad.ir.importer import apply, trace
from anfgrad.ir.source import Source
from anfgrad.ir.types import Type
from anfgrad.passes.simplify.table import setting


def is_unstack(node: Node) -> bool:
    return node.op.name == "unstack" and setting(node, "axis") == 0


def is_stack(node: Node) -> bool:
    return node.op.name == "stack" and setting(node, "axis") == 0


def unstack(builder: Builder, whole: Atom, source: Source) -> Sequence[Atom]:
    return builder.inline(trace(jnp.unstack, [whole.type]), [whole], source)


def stack(builder: Builder, rows: Sequence[Atom], source: Source) -> Atom:
    return apply(builder, _stacked, rows, source)


def blank(builder: Builder, type: Type, source: Source) -> Atom:
    """A stack whose rows are yet to be written. It may be one of keys, which have no zero."""
    return apply(builder, _blank, [], source, type.shape, type.dtype)


def row_at(builder: Builder, whole: Atom, index: Atom, source: Source) -> Atom:
    return apply(builder, _row, [whole, index], source)


def with_row_at(builder: Builder, whole: Atom, row: Atom, index: Atom, source: Source) -> Atom:
    return apply(builder, _with_row, [whole, row, index], source)


def _stacked(*rows: Array) -> Array:
    return jnp.stack(rows)


def _blank(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    return lax.full(shape, 0, dtype)


def _row(x: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)


def _with_row(x: Array, row: Array, index: Array) -> Array:
    return lax.dynamic_update_index_in_dim(x, row, index, 0, allow_negative_indices=False)
