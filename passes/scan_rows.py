"""Lets a scan read its rows from the array that they were cut from.

A loop needs each of its `xs` in a buffer of its own, so `series[1:]` or a batch that is made time
major would otherwise be a copy of the data, for as long as the gradient runs.
"""

import dataclasses
from collections.abc import Container, Mapping
from typing import NamedTuple

import numpy as np
from jax import Array, lax

from anfgrad.ir import ops
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Atom, Graph, Node, fresh, selected, types_of
from anfgrad.ir.importer import apply
from anfgrad.ir.types import is_distributed, nbytes
from anfgrad.passes.simplify.table import setting


class _View(NamedTuple):
    """A box within an array, and then a permutation of its axes."""

    starts: tuple[int, ...]
    sizes: tuple[int, ...]
    permutation: tuple[int, ...]


def read_rows_in_place(graph: Graph, limit: float, data: Container[Atom] | None = None) -> Graph:
    """For `xs` of more than `limit` bytes, from parameters that get no gradient: the `data`."""
    builder = Builder(share=False)
    views: dict[Atom, tuple[Atom, _View]] = {}
    for x in (x for x in graph.params if data is None or x in data):
        if nbytes(x.type) > limit and not is_distributed(x.type):
            views[x] = x, _View((0,) * x.type.ndim, x.type.shape, tuple(range(x.type.ndim)))
    for node in graph.nodes:
        op = node.op
        if node.inputs and node.inputs[0] in views and (view := _after(node, views)):
            views[node.outputs[0]] = view
        if isinstance(op, ops.J) and data is None and ops.J not in op.graph.features:
            fixed = {x for i, x in enumerate(op.graph.params) if i not in op.wrt}
            node = node._replace(op=op.with_graphs([read_rows_in_place(op.graph, limit, fixed)]))
        elif isinstance(op, ops.Scan):
            node = _indexing(builder, node, op, views)
        builder.add(node)
    return builder.finish_like(graph)


def _after(node: Node, views: Mapping[Atom, tuple[Atom, _View]]) -> tuple[Atom, _View] | None:
    whole, (starts, sizes, permutation) = views[node.inputs[0]]
    if node.op.name == "transpose":
        return whole, _View(
            starts, sizes, tuple(permutation[i] for i in setting(node, "permutation"))
        )
    if node.op.name != "slice" or any(step != 1 for step in setting(node, "strides") or ()):
        return None
    first, shape, axes = (
        setting(node, "start_indices"),
        node.outputs[0].type.shape,
        np.argsort(permutation),
    )
    starts = tuple(start + first[at] for start, at in zip(starts, axes, strict=True))
    return whole, _View(starts, tuple(shape[at] for at in axes), permutation)


def _indexing(
    builder: Builder, node: Node, op: ops.Scan, views: Mapping[Atom, tuple[Atom, _View]]
) -> Node:
    consts, init, xs = op.split_inputs(node.inputs)
    is_copy = [x in views and views[x][0] is not x for x in xs]
    if not (any(is_copy) and op.length):
        return node
    fixed, carried, rows = op.split_inputs(op.graph.params)
    found = [views[x] for x in selected(xs, is_copy)]
    arrays = list(dict.fromkeys(whole for whole, _ in found))
    indices = apply(builder, lax.iota, [], node.source, np.int32, op.length)
    wholes, (index,) = fresh(types_of(arrays)), fresh([indices.type.update(shape=())])
    body = Builder(share=False)
    for row, (whole, view) in zip(selected(rows, is_copy), found, strict=True):
        operands = [wholes[arrays.index(whole)], index]
        body.replace([row], [apply(body, _row, operands, node.source, view)])
    for inner in op.graph.nodes:
        body.copy(inner)
    stays = [not flag for flag in is_copy]
    params = (*wholes, *fixed, *carried, *selected(rows, stays), index)
    graph = body.finish(params, body.read(op.graph.outputs), op.graph.name)
    op = dataclasses.replace(op, graph=graph, consts=op.consts + len(arrays))
    return node._replace(op=op, inputs=(*arrays, *consts, *init, *selected(xs, stays), indices))


def _row(whole: Array, index: Array, view: _View) -> Array:
    axis = view.permutation[0]
    starts = [index + n if at == axis else np.int32(n) for at, n in enumerate(view.starts)]
    sizes = [1 if at == axis else n for at, n in enumerate(view.sizes)]
    row = lax.dynamic_slice(whole, starts, sizes, allow_negative_indices=False)
    return lax.squeeze(lax.transpose(row, view.permutation), [0])
