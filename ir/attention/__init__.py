"""Attention as one node: two products, a softmax, and what is done to each score and weight.

Every operand has the scores' batch axes first, with a length of 1 for any that it lacks. Queries,
keys and values end in `(length, features)`, and each further operand in `(queries, keys)`.

What the user does to a score is a graph of scalars, as in FlexAttention (Dong et al., 2024). So it
can be run on a tile of any shape, differentiated by our own rules, and bounded over a tile.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from anfgrad.ir.graph import Atom, Graph, Op, Var, fresh
from anfgrad.ir.types import Type

INDEX = jax.core.ShapedArray((), np.int32)


def array_type(shape: Iterable[int], dtype: Any) -> Type:
    return jax.core.ShapedArray(tuple(shape), dtype)


class Pullback(NamedTuple):
    """From a scalar graph's parameters and a cotangent, the gradients of those at `reached`."""

    graph: Graph
    reached: tuple[int, ...]


class Backward(NamedTuple):
    wrt: tuple[int, ...]  # The operands that get a gradient.
    score: Pullback
    weight: Pullback


@dataclass(frozen=True)
class Attention(Op):
    """`(queries, keys, values, *others) -> (output, peaks, totals)`.

    A row's log-sum-exp is `peak + log(total)`. The two stay apart, since beside a fill such as
    -1e30 the second would be rounded away.

    With `backward`, it is `(*operands, output, peaks, totals, cotangent) -> gradients`.
    """

    shape: tuple[int, ...]  # Of the scores.
    operands: tuple[Type, ...] = field(repr=False)
    # Each takes one element, one of each other operand, and the index along each axis.
    score: Graph  # From the product of a query and a key, to what the softmax is given.
    weight: Graph  # From what the softmax gives, in which it is linear, to what scales a value.
    precisions: tuple[Any, Any] = field(repr=False)
    dtype: np.dtype = field(repr=False)  # Of the output.
    # For a softmax that subtracts no maximum, the type in which its exponentials may overflow.
    unshifted: np.dtype | None = None
    backward: Backward | None = field(default=None, repr=False)
    chunk_bytes: float = math.inf  # The planner's limit for a tile.

    @cached_property
    def name(self) -> str:
        return "attention_gradient" if self.backward else "attention"

    @property
    def wide(self) -> np.dtype:
        """The type of every sum."""
        dtypes = (self.score.output_types[0].dtype, self.dtype)
        return np.dtype(np.float64 if np.float64 in dtypes else np.float32)

    @property
    def forward_types(self) -> tuple[Type, Type, Type]:
        rows = self.shape[:-1]
        statistic = array_type((*rows, 1), self.wide)
        return array_type((*rows, self.operands[2].shape[-1]), self.dtype), statistic, statistic

    @property
    def input_types(self) -> tuple[Type, ...]:
        later = (*self.forward_types, self.forward_types[0]) if self.backward else ()
        return (*self.operands, *later)

    @property
    def output_types(self) -> tuple[Type, ...]:
        if self.backward is None:
            return self.forward_types
        return tuple(self.operands[i] for i in self.backward.wrt)

    def axes_of(self, position: int) -> tuple[int | None, ...]:
        """For each axis of an input, the scores' axis that it runs along, or None for features."""
        *batch, queries, keys = range(len(self.shape))
        if position in (1, 2):
            return (*batch, keys, None)
        return (*batch, queries, keys if 2 < position < len(self.operands) else None)

    def batched(self, length: int, is_batched: Iterable[bool]) -> Attention:
        """With a new first axis, which has a length of 1 in the operands that are not batched."""
        at = len(self.operands) - 2

        def with_index(graph: Graph) -> Graph:
            return graph.with_params([*graph.params[:at], *fresh([INDEX]), *graph.params[at:]])

        operands = (
            array_type((length if flag else 1, *type.shape), type.dtype)
            for type, flag in zip(self.operands, is_batched, strict=False)
        )
        changed = self._map_scalar_graphs(with_index)
        return dataclasses.replace(changed, shape=(length, *self.shape), operands=tuple(operands))

    def resized(self, axis: int, length: int) -> Attention:
        """With fewer examples or heads."""

        def shape_of(old: tuple[int, ...]) -> tuple[int, ...]:
            return (*old[:axis], min(old[axis], length), *old[axis + 1 :])

        operands = tuple(array_type(shape_of(x.shape), x.dtype) for x in self.operands)
        return dataclasses.replace(self, shape=shape_of(self.shape), operands=operands)

    def reads_index(self, axis: int) -> bool:
        at = len(self.operands) - 2 + axis
        return any(graph.params[at] in graph.reads for graph in (self.score, self.weight))

    def with_index_given(self, axis: int) -> Attention:
        """It takes the indices along that axis as its last operand."""
        at = len(self.operands) - 2

        def with_operand(graph: Graph) -> Graph:
            params = list(graph.params)
            index, params[at + axis] = params[at + axis], Var(INDEX)
            return graph.with_params([*params[:at], index, *params[at:]])

        shape = (n if i == axis else 1 for i, n in enumerate(self.shape))
        operands = (*self.operands, array_type(shape, INDEX.dtype))
        return dataclasses.replace(self._map_scalar_graphs(with_operand), operands=operands)

    def _map_scalar_graphs(self, change: Callable[[Graph], Graph]) -> Attention:
        backward = self.backward and Backward(
            self.backward.wrt, *(x._replace(graph=change(x.graph)) for x in self.backward[1:])
        )
        score, weight = change(self.score), change(self.weight)
        return dataclasses.replace(self, score=score, weight=weight, backward=backward)


def depending_on(graph: Graph, atoms: Iterable[Atom]) -> set[Atom]:
    """`atoms`, and the values that are computed from any of them."""
    found = set(atoms)
    for node in graph.nodes:
        found.update(() if found.isdisjoint(node.inputs) else node.outputs)
    return found
