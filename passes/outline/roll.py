"""Rolls consecutive calls of one small graph into a `scan`."""

from collections.abc import Container, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from anfgrad.ir import ops
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Atom, Const, Graph, Node, Var, is_scalar, types_of
from anfgrad.ir.importer import apply
from anfgrad.ir.types import interchangeable, is_array, is_distributed, stacked
from anfgrad.passes.stacks.nodes import is_unstack, stack, unstack


def roll(
    builder: Builder, calls: Sequence[Node], read_later: Container[Atom], *, reverse: bool
) -> bool:
    """Emit the loop, unless the calls pass values in a way that a loop cannot.

    A backward pass runs in `reverse`, and so reads the rows that the forward loop stacked.
    """
    order = slice(None, None, -1 if reverse else 1)
    (body,), length, source = calls[0].op.graphs, len(calls), calls[0].source
    made = {v: (trip, i) for trip, call in enumerate(calls) for i, v in enumerate(call.outputs)}
    columns = list(zip(*(call.inputs for call in calls), strict=True))
    consts: list[int] = []
    xs: list[int] = []
    carries: dict[int, int] = {}
    for i, column in enumerate(columns):
        origins = [made.get(atom) for atom in column]  # type: ignore[arg-type]
        if not any(origins):
            (consts if len(set(column)) == 1 else xs).append(i)
        elif origins[1] and origins[1:] == [(trip, origins[1][1]) for trip in range(length - 1)]:
            carries[i] = origins[1][1]
        else:
            return False
    ys = [
        j
        for j in range(len(body.outputs))
        if any(
            call.outputs[j] in read_later for call in calls[: -1 if j in carries.values() else None]
        )
    ]
    rows = types_of([*(body.params[i] for i in xs), *(body.outputs[j] for j in ys)])
    if not all(is_array(type) and not is_distributed(type) for type in rows) or not all(
        interchangeable(body.params[i].type, body.outputs[j].type) for i, j in carries.items()
    ):
        return False

    params = tuple(body.params[i] for i in (*consts, *carries, *xs))
    outputs = tuple(body.outputs[j] for j in (*carries.values(), *ys))
    step = Graph(params, body.nodes, outputs, "step")
    loop = ops.Scan(step, length, len(consts), len(carries), reverse)
    inputs = [
        *builder.read(columns[i][0] for i in (*consts, *carries)),
        *(_stack(builder, builder.read(columns[i][order]), calls[0]) for i in xs),
    ]
    types = [*types_of(outputs[: len(carries)]), *(stacked(t, length) for t in rows[len(xs) :])]
    finals, stacks = loop.split_outputs(builder.emit(loop, inputs, types, source))
    for j, whole in zip(ys, stacks, strict=True):
        parts = unstack(builder, whole, source)
        builder.replace([call.outputs[j] for call in calls[order]], parts)
    builder.replace([calls[-1].outputs[j] for j in carries.values()], finals)
    return True


def _stack(builder: Builder, column: Sequence[Atom], call: Node) -> Atom:
    type = stacked(column[0].type, len(column))
    scalars = [atom.scalar for atom in column if is_scalar(atom)]
    if len(scalars) == len(column):
        return Const.of(np.array(scalars, type.dtype), type.update(weak_type=False))
    split = builder.producer.get(column[0])
    if split and is_unstack(split) and split.outputs == tuple(column):
        return split.inputs[0]
    if split is not None and isinstance(split.op, ops.Prim) and split.op.name == "split":
        assert isinstance(column[0], Var)
        first, sizes = split.outputs.index(column[0]), split.op.params["sizes"]
        if split.outputs[first : first + len(column)] == tuple(column):
            static = (
                split.op.params["axis"],
                int(sum(sizes[:first])),
                len(column),
                int(sizes[first]),
            )
            return apply(builder, _as_rows, split.inputs, call.source, *static)
    return stack(builder, column, call.source)


def _as_rows(x: Array, axis: int, start: int, count: int, size: int) -> Array:
    x = lax.slice_in_dim(x, start, start + count * size, axis=axis)
    return jnp.moveaxis(x.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :]), axis, 0)
