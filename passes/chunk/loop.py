"""Builds the loop that runs some nodes slice by slice."""

import math
from collections.abc import Container, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from anfgrad.ir import ops
from anfgrad.ir.analysis.axis_flow import AxisFlow, axis_flows
from anfgrad.ir.carrier import carry, types_of_values
from anfgrad.ir.evaluator import Evaluator, bind
from anfgrad.ir.graph import Atom, Graph, Node, Var, free_vars, types_of
from anfgrad.ir.importer import trace
from anfgrad.ir.random_bits import bits_in_slice
from anfgrad.ir.settings import for_our_code
from anfgrad.ir.types import nbytes, summing_dtype
from anfgrad.passes.chunk.slicing import slice_size, sliced_op

BODY_NAME = "chunk"
Index = Array | np.int32
# A node with no flow runs whole on every trip.
Step = tuple[Node, AxisFlow | None]


def sliced(
    steps: Sequence[Step],
    outputs: Sequence[Var],
    length: int,
    size: int,
    fenced_values: Container[Atom],
    block_bytes: float,
) -> Node:
    """A call that gives `outputs`, each sliced axis as `length` parts, `size` at a time.

    XLA computes each slice of the `fenced_values` once, so all of its readers see the same bits.
    A product is added to its total in blocks of `block_bytes`, so that it needs no whole buffer.
    """
    axis_of: dict[Atom, int | None] = {v: s and s.output for node, s in steps for v in node.outputs}
    stands_for: dict[Atom, Atom] = {}

    def operand(atom: Atom, axis: int | None) -> Atom:
        """If the loop makes `atom` in slices along another axis, read the whole from outside."""
        if axis_of.get(atom, axis) == axis:
            return atom
        stands_for[whole := Var(atom.type)] = atom
        return whole

    steps = [
        (n._replace(inputs=tuple(map(operand, n.inputs, s.inputs))) if s else n, s)
        for n, s in steps
    ]
    nodes = tuple(node for node, _ in steps)
    graph = Graph(free_vars(nodes), nodes, tuple(outputs))

    products = {v for node in nodes if node.op.name == "dot_general" for v in node.outputs}
    blocks = {
        v: math.ceil(nbytes(v.type) / block_bytes) * (axis_of[v] is None and v in products)
        for v in outputs
    }

    def run(*args: Array) -> list[Array]:
        def advance(totals: list[Array], start: Index, size: int) -> list[Array]:
            one = _Slice(steps, axis_of, length, start, size, fenced_values)
            one.added_in_blocks = {
                v: (x, count) for v, x in zip(outputs, totals) if (count := blocks[v]) > 1
            }
            parts = zip(outputs, totals, one.run(graph, args), strict=True)
            return [
                _put(total, part, start, length, axis)
                if (axis := axis_of[v]) is not None
                else part
                if blocks[v] > 1
                else total + part
                for v, total, part in parts
            ]

        # The totals' zeros pass through a fence with the operands. As constants, XLA would allocate
        # those of every loop when the step starts.
        held = [*args, jnp.zeros((), bool)]
        *fenced, zero = carry(ops.Fence(), held, types_of_values(held))
        args = tuple(fenced)
        totals = [
            jnp.full(
                v.type.shape, zero, summing_dtype(v.type) if axis_of[v] is None else v.type.dtype
            )
            for v in outputs
        ]
        whole = length // size * size
        starts = jnp.arange(0, whole, size, dtype=np.int32)
        totals, _ = lax.scan(
            lambda totals, start: (advance(totals, start, size), None), totals, starts
        )
        if whole < length:
            # The fence keeps XLA from running the last, shorter slice beside the loop.
            held = [*args, *totals]
            held = carry(ops.Fence(), held, types_of_values(held))
            args, totals = tuple(held[: len(args)]), held[len(args) :]
            totals = advance(totals, np.int32(whole), length - whole)
        return [total.astype(v.type.dtype) for total, v in zip(totals, outputs, strict=True)]

    with for_our_code(*types_of(outputs)):
        looped = trace(run, types_of(graph.params), BODY_NAME)
    arguments = tuple(stands_for.get(param, param) for param in graph.params)
    return Node(
        ops.Call(looped), arguments, tuple(outputs), next(n.source for n, flow in steps if flow)
    )


def _put(whole: Array, part: Array, start: Index, length: int, axis: int) -> Array:
    start *= whole.shape[axis] // length
    return lax.dynamic_update_slice_in_dim(whole, part, start, axis, allow_negative_indices=False)


def _plus_product(node: Node, op: ops.Prim, args: list[Array], total: Array, blocks: int) -> Array:
    """In blocks along the longest axis, each of which is added in place."""
    flows = [flow for flow in axis_flows(node) if flow.output is not None]
    flow = max(flows, key=lambda flow: total.shape[flow.output or 0])
    axis = flow.output or 0
    length = total.shape[axis]
    size = slice_size(length, blocks)

    def add(total: Array, start: Index, size: int) -> Array:
        def part(x: Array, at: int | None) -> Array:
            return (
                x
                if at is None
                else lax.dynamic_slice_in_dim(x, start, size, at, allow_negative_indices=False)
            )

        (product,) = bind(op, list(map(part, args, flow.inputs)))
        return _put(total, part(total, axis) + product, start, length, axis)

    whole = length // size * size
    starts = jnp.arange(0, whole, size, dtype=np.int32)
    total, _ = lax.scan(lambda total, start: (add(total, start, size), None), total, starts)
    return add(total, np.int32(whole), length - whole) if whole < length else total


class _Slice(Evaluator):
    def __init__(
        self,
        steps: Sequence[Step],
        made: dict[Atom, int | None],
        length: int,
        start: Index,
        size: int,
        fenced: Container[Atom],
    ) -> None:
        self.fenced = fenced
        # For a product that gives its new total: the total so far, and a number of blocks.
        self.added_in_blocks: dict[Var, tuple[Array, int]] = {}
        self.flow_of = {id(node): flow for node, flow in steps}
        self.made, self.length, self.start, self.size = made, length, start, size

    def span(self, atom: Atom, axis: int) -> tuple[Index, int]:
        """Where this slice starts along an axis, and how long it is."""
        scale = atom.type.shape[axis] // self.length
        return self.start * scale if scale > 1 else self.start, self.size * scale

    def apply(self, node: Node, args: list[Array]) -> list[Array]:
        results = self._on_slice(node, args)
        if any(v in self.fenced for v in node.outputs):
            return carry(ops.Fence(), results, types_of_values(results))
        return results

    def _on_slice(self, node: Node, args: list[Array]) -> list[Array]:
        if (flow := self.flow_of[id(node)]) is None:
            return super().apply(node, args)
        assert isinstance(node.op, ops.Prim)
        args = [
            x
            if axis is None or atom in self.made
            else lax.dynamic_slice_in_dim(
                x, *self.span(atom, axis), axis, allow_negative_indices=False
            )
            for x, atom, axis in zip(args, node.inputs, flow.inputs, strict=True)
        ]
        op, result = node.op, node.outputs[0].type
        if flow.output is None:
            if op.name == "scatter-add":  # What the table held before must count once.
                args[0] = jnp.where(self.start == 0, args[0], jnp.zeros_like(args[0]))
            elif summing_dtype(result) != result.dtype and op.name == "reduce_sum":
                args = [args[0].astype(np.float32)]
            elif summing_dtype(result) != result.dtype:
                op = op.with_params(preferred_element_type=np.dtype(np.float32))
            if node.outputs[0] in self.added_in_blocks:
                return [_plus_product(node, op, args, *self.added_in_blocks[node.outputs[0]])]
            return bind(op, args)
        start, size = self.span(node.outputs[0], flow.output)
        if op.name == "random_bits" and flow.inputs[0] is None:
            return [bits_in_slice(args[0], result, flow.output, start + lax.iota(np.int32, size))]
        op = sliced_op(op, flow, size)
        if op.name == "iota" and op.params["dimension"] == flow.output:
            (offsets,) = bind(op.with_params(dtype=np.dtype(np.int32)), [])
            return [(offsets + start).astype(result.dtype)]
        return bind(op, args)
