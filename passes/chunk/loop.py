"""Builds the loop that runs some nodes slice by slice."""

from collections.abc import Container, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from anfgrad.ir import ops
from anfgrad.ir.analysis.axis_flow import AxisFlow
from anfgrad.ir.carrier import carry, types_of_values
from anfgrad.ir.evaluator import Evaluator, bind
from anfgrad.ir.graph import Atom, Graph, Node, Var, free_vars, types_of
from anfgrad.ir.importer import trace
from anfgrad.ir.random_bits import bits_in_slice
from anfgrad.ir.settings import for_our_code
from anfgrad.ir.types import summing_dtype
from anfgrad.passes.chunk.slicing import sliced_op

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
) -> Node:
    """A call that gives `outputs`, each sliced axis as `length` parts, `size` at a time.

    XLA computes each slice of the `fenced_values` once, so all of its readers see the same bits.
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

    def run(*args: Array) -> list[Array]:
        def advance(totals: list[Array], start: Index, size: int) -> list[Array]:
            parts = _Slice(steps, axis_of, length, start, size, fenced_values).run(graph, args)
            return [
                total + part if axis is None else _put(total, part, start, length, axis)
                for total, part, axis in zip(totals, parts, map(axis_of.get, outputs), strict=True)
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
            return bind(op, args)
        start, size = self.span(node.outputs[0], flow.output)
        if op.name == "random_bits" and flow.inputs[0] is None:
            return [bits_in_slice(args[0], result, flow.output, start + lax.iota(np.int32, size))]
        op = sliced_op(op, flow, size)
        if op.name == "iota" and op.params["dimension"] == flow.output:
            (offsets,) = bind(op.with_params(dtype=np.dtype(np.int32)), [])
            return [(offsets + start).astype(result.dtype)]
        return bind(op, args)
