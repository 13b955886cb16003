"""The nodes and graphs that work on one slice of the examples."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from anfgrad.ir import ops
from anfgrad.ir.attention import INDEX, Attention
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Atom, Graph, Node, Op, Var, is_scalar
from anfgrad.ir.importer import apply
from anfgrad.ir.random_bits import bits_in_slice
from anfgrad.ir.source import Source
from anfgrad.ir.target import Target
from anfgrad.ir.types import Type, summing_dtype
from anfgrad.passes.chunk.slicing import sliced_op
from anfgrad.passes.microbatch.slicing import LATE, SUMMED, WHOLE, Slicing, State, States, Step
from anfgrad.passes.stacks.nodes import blank


class Window(NamedTuple):
    """A slice is `size` examples from each of some equal groups, such as the devices' shards.

    Where it starts in each group is known only at run time.
    """

    groups: int
    length: int  # Of a group.
    size: int

    def sliced(self, type: Type, state: State) -> Type:
        """A term of a sum is never narrower than float32."""
        if not isinstance(state, int):
            return type.update(dtype=summing_dtype(type)) if state is SUMMED else type
        shape = list(type.shape)
        shape[state] = shape[state] // self.length * self.size
        return type.update(shape=tuple(shape))

    def scale(self, whole: int) -> int:
        """The elements that one example has along an axis of this length."""
        return whole // (self.groups * self.length)


def take(x: Array, start: Array, axis: int, window: Window) -> Array:
    scale = window.scale(x.shape[axis])
    span = start * scale, window.size * scale
    part = lax.dynamic_slice_in_dim(
        _grouped(x, axis, window), *span, axis + (window.groups > 1), allow_negative_indices=False
    )
    return part.reshape(window.sliced(jax.typeof(x), axis).shape)


def put(whole: Array, part: Array, start: Array, axis: int, window: Window) -> Array:
    return lax.dynamic_update_slice_in_dim(
        _grouped(whole, axis, window),
        _grouped(part, axis, window),
        start * window.scale(whole.shape[axis]),
        axis + (window.groups > 1),
        allow_negative_indices=False,
    ).reshape(whole.shape)


def _grouped(x: Array, axis: int, window: Window) -> Array:
    if window.groups == 1:
        return x
    return x.reshape(
        *x.shape[:axis], window.groups, x.shape[axis] // window.groups, *x.shape[axis + 1 :]
    )


def _positions(start: Array, whole: int, window: Window) -> Array:
    """Those of the slice's elements, along an axis of this length."""
    scale = window.scale(whole)
    shape = window.groups, window.size * scale
    group, offset = (lax.broadcasted_iota(np.int32, shape, axis) for axis in (0, 1))
    return (group * (window.length * scale) + start * scale + offset).reshape(-1)


def _indices(start: Array, whole: Type, axis: int, window: Window) -> Array:
    positions = _positions(start, whole.shape[axis], window).astype(whole.dtype)
    return lax.broadcast_in_dim(positions, window.sliced(whole, axis).shape, [axis])


def _bits(keys: Array, start: Array, whole: Type, axis: int, window: Window) -> Array:
    return bits_in_slice(keys, whole, axis, _positions(start, whole.shape[axis], window))


def _is_narrow(x: Atom) -> bool:
    return summing_dtype(x.type) != x.type.dtype


def _scattered(table: Array, indices: Array, updates: Array, op: ops.Prim) -> Array:
    numbers, mode = op.params["dimension_numbers"], op.params["mode"]
    return lax.scatter_add(table, indices, updates, numbers, mode=mode)


def _on_the_first_slice(x: Array, start: Array) -> Array:
    return lax.select(start == 0, x, jnp.zeros_like(x))


class Resizer:
    def __init__(self, target: Target, window: Window) -> None:
        self.target, self.window = target, window
        self.graph = functools.cache(self._graph)

    def _graph(self, slicing: Slicing, results: States) -> Graph:
        """`(start, *params) -> outputs`"""
        graph, writer = slicing.graph, Writer(self, slicing)
        params = writer.params(graph.params)
        for node, step in zip(graph.nodes, slicing.steps, strict=True):
            writer.copy(node, step)
        outputs = [writer.read(y, state, None) for y, state in zip(graph.outputs, results)]
        return writer.builder.finish((writer.start, *params), outputs, graph.name)


class Writer:
    """Writes a graph's nodes for one slice. What it has not written is taken to be whole."""

    def __init__(self, resizer: Resizer, slicing: Slicing) -> None:
        self._resizer, self._slicing, self._window = resizer, slicing, resizer.window
        self.builder, self.start = Builder(share=False), Var(INDEX)
        self.values: dict[Atom, Atom] = {}

    def params(self, old: Sequence[Var]) -> tuple[Var, ...]:
        new = tuple(map(Var, self._types(old, self._slicing.of(old))))
        self.values.update(zip(old, new, strict=True))
        return new

    def read(self, atom: Atom, wanted: State, source: Source) -> Atom:
        value = self.values.get(atom, atom)
        if (state := self._slicing.state.get(atom, WHOLE)) == wanted:
            return value
        if wanted is WHOLE:  # Only an estimate writes a late node, and needs no true operands.
            return blank(self.builder, atom.type, source) if state is not LATE else value
        if wanted is not SUMMED:
            return self.taken(value, wanted, source)
        made = self.builder.producer.get(value)
        fill = made.inputs[0] if made and made.op.name == "broadcast_in_dim" else value
        value = self._wide(value, source)
        if is_scalar(fill) and fill.scalar == 0:
            return value
        return apply(self.builder, _on_the_first_slice, [value, self.start], source)

    def _wide(self, x: Atom, source: Source) -> Atom:
        if not _is_narrow(x):
            return x
        return apply(self.builder, lax.convert_element_type, [x], source, np.float32)

    def taken(self, whole: Atom, axis: State, source: Source) -> Atom:
        return apply(self.builder, take, [whole, self.start], source, axis, self._window)

    def copy(self, node: Node, step: Step) -> None:
        op, source, flow = node.op, node.source, step.flow
        inputs = [self.read(x, want, source) for x, want in zip(node.inputs, step.inputs)]
        types, axis = self._types(node.outputs, step.outputs), flow and flow.output
        results: Sequence[Atom] | None = None
        if step.inner:
            op, inputs = self._holder(op, step), [self.start, *inputs]
        elif isinstance(op, Attention) and axis is not None:
            op, inputs = self._attention(op, inputs, axis, source)
            pairs = zip(self.builder.emit(op, inputs, op.output_types, source), step.outputs)
            results = [self._wide(x, source) if state is SUMMED else x for x, state in pairs]
        elif isinstance(op, ops.Prim) and SUMMED in step.outputs and _is_narrow(node.outputs[0]):
            if is_product := "preferred_element_type" in op.params:
                op = op.with_params(preferred_element_type=types[0].dtype)
            # XLA's CPU back end lacks some products from 16 bits to 32.
            if not is_product or self._resizer.target.widens_products:
                inputs = [self._wide(x, source) for x in inputs]
            if op.name == "scatter-add":  # Its own sum is spelled out, in the narrow type.
                results = [apply(self.builder, _scattered, inputs, source, op)]
        elif isinstance(op, ops.Prim) and flow and axis is not None:
            where = node.outputs[0].type, axis, self._window
            if op.name == "random_bits" and step.inputs == (WHOLE,):
                results = [apply(self.builder, _bits, [*inputs, self.start], source, *where)]
            elif op.name == "iota" and op.params["dimension"] == axis:
                results = [apply(self.builder, _indices, [self.start], source, *where)]
            op = sliced_op(op, flow, types[0].shape[axis])
        results = results or self.builder.emit(op, inputs, types, source)
        self.values.update(zip(node.outputs, results, strict=True))

    def _types(self, atoms: Sequence[Atom], states: States) -> list[Type]:
        return [self._window.sliced(x.type, state) for x, state in zip(atoms, states, strict=True)]

    def _holder(self, op: Op, step: Step) -> Op:
        assert step.inner is not None
        results = step.inner.of(step.inner.graph.outputs)
        if not isinstance(op, ops.Scan):
            return op.with_graphs([self._resizer.graph(step.inner, results)])
        body = self._resizer.graph(
            step.inner, (*step.outputs[: op.carries], *results[op.carries :])
        )
        return dataclasses.replace(op, graph=body, consts=op.consts + 1)

    def _attention(
        self, op: Attention, inputs: list[Atom], axis: int, source: Source
    ) -> tuple[Attention, list[Atom]]:
        """Dropout reads each example's position in the whole batch, which becomes an operand."""
        shape = [n if at == axis else 1 for at, n in enumerate(op.shape)]
        whole = INDEX.update(shape=tuple(shape))
        if op.reads_index(axis):
            at = len(op.operands)
            positions = apply(
                self.builder, _indices, [self.start], source, whole, axis, self._window
            )
            op, inputs = op.with_index_given(axis), [*inputs[:at], positions, *inputs[at:]]
        return op.resized(axis, self._window.sliced(whole, axis).shape[axis]), inputs
