"""Writes convolutions in the forms that XLA's CPU back end runs fastest."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from anfgrad.ir import ops
from anfgrad.ir.analysis.cost import matmul_flops
from anfgrad.ir.axes import dilated, has_plain_precision
from anfgrad.ir.builder import Builder, Rewrites, rewrite
from anfgrad.ir.graph import Atom, Graph, Node
from anfgrad.ir.importer import apply
from anfgrad.ir.target import Target
from anfgrad.ir.types import is_distributed

_MOST_TAPS = 7


def with_fast_convolutions(graph: Graph, is_sharded: bool, target: Target) -> Graph:
    """On several devices they stay as they are, since the new forms merge and slice axes."""
    rewrites: Rewrites = {"conv_general_dilated": [functools.partial(_fast_convolution, target)]}
    return graph if is_sharded else rewrite(graph, rewrites, share=False)


def _fast_convolution(target: Target, builder: Builder, node: Node) -> Sequence[Atom] | None:
    assert isinstance(node.op, ops.Prim)
    if any(is_distributed(x.type) for x in node.inputs):
        return None
    numbers, result = node.op.params["dimension_numbers"], node.outputs[0].type
    if matmul_flops(node) >= target.fewest_kernel_gradient_flops and _is_kernel_gradient(node):
        taps = tuple(result.shape[axis] for axis in numbers.out_spec[2:])
        static = node.op, taps, target.kernel_gradient_slice_bytes
        return [apply(builder, _as_one_product, node.inputs, node.source, *static)]
    if numbers == _features_last(result.ndim):
        return None
    return [apply(builder, _with_features_last, node.inputs, node.source, node.op)]


def _features_last(rank: int) -> lax.ConvDimensionNumbers:
    image = (0, rank - 1, *range(1, rank - 1))
    return lax.ConvDimensionNumbers(image, (rank - 1, rank - 2, *range(rank - 2)), image)


def _with_features_last(image: Array, kernel: Array, op: ops.Prim) -> Array:
    """XLA does this itself only outside loops and branches. Inside, it runs ten times slower."""
    old, new = op.params["dimension_numbers"], _features_last(image.ndim)
    operands = map(jnp.moveaxis, (image, kernel), old, new)
    result = op.primitive.bind(*operands, **{**op.params, "dimension_numbers": new})
    return jnp.moveaxis(result, new.out_spec, old.out_spec)


def _is_kernel_gradient(node: Node) -> bool:
    """Whether a large window slides a few single steps, in two dimensions and one group."""
    assert isinstance(node.op, ops.Prim)
    params, result = node.op.params, node.outputs[0].type
    _, window_spec, out_spec = params["dimension_numbers"]
    steps = (*params["window_strides"], *params["lhs_dilation"])
    return (
        result.ndim == 4
        and {*steps, params["feature_group_count"], params["batch_group_count"]} == {1}
        and max(params["rhs_dilation"]) <= 2  # The window's gaps are multiplied too.
        and all(x.type.dtype == result.dtype == np.float32 for x in node.inputs)
        and has_plain_precision(**params)
        and all(
            result.shape[i] <= min(_MOST_TAPS, node.inputs[1].type.shape[j])
            for i, j in zip(out_spec[2:], window_spec[2:], strict=True)
        )
    )


def _span(x: Array, axis: int, start: int, length: int, spacing: int = 1) -> Array:
    """Part of `x` with its elements `spacing` apart, and zeros between them and out of bounds."""
    edges = [(0, 0, 0)] * x.ndim
    edges[axis] = (-start, start + length - dilated(x.shape[axis], spacing), spacing - 1)
    return lax.pad(x, np.float32(0), edges)


def _side_by_side(copies: Sequence[Array]) -> Array:
    # XLA fuses a stack into one kernel, and a concatenation on the last axis into none.
    return jnp.stack(copies, -2).reshape(-1, len(copies) * copies[0].shape[-1])


def _as_one_product(
    image: Array, window: Array, op: ops.Prim, taps: Sequence[int], slice_bytes: int
) -> Array:
    """The image shifted by each row offset, times the window shifted by each column offset."""
    image_spec, window_spec, out_spec = op.params["dimension_numbers"]
    (top, _), (left, _) = op.params["padding"]
    # Both become (summed, rows, columns, kept).
    image, window = (
        lax.transpose(x, (*spec[1:], spec[0]))
        for x, spec in [(image, image_spec), (window, window_spec)]
    )

    down, across = op.params["rhs_dilation"]
    height = dilated(window.shape[1], down)

    def add(total: Array, pair: Sequence[Array]) -> tuple[Array, None]:
        rows = [
            lax.slice_in_dim(_span(pair[0], 1, i - top, height), 0, None, down, 1)
            for i in range(taps[0])
        ]
        columns = [_span(pair[1], 2, left - j, image.shape[2], across) for j in range(taps[1])]
        by_row, by_column = _side_by_side(rows), _side_by_side(columns)
        numbers = (((0,), (0,)), ((), ()))
        return total + lax.dot_general(by_row, by_column, numbers, op.params["precision"]), None

    count = len(image)
    most = max(1, slice_bytes * count // (4 * max(image.size, window.size)))
    size = next(n for n in range(min(most, count), 0, -1) if count % n == 0)
    slices = tuple(x.reshape(-1, size, *x.shape[1:]) for x in (image, window))
    shape = (taps[0], image.shape[-1], taps[1], window.shape[-1])
    zeros = jnp.zeros((math.prod(shape[:2]), math.prod(shape[2:])), np.float32)
    total = lax.scan(add, zeros, slices)[0].reshape(shape)
    return jnp.moveaxis(total, (1, 3, 0, 2), out_spec)
