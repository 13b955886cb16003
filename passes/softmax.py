"""Gives each softmax a derivative that reads only its result.

Differentiated node by node, it would read the exponentials and their sums. Attention keeps the
result anyway, for its second product, so it would hold two arrays of scores where one will do.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from anfgrad.ir import ops
from anfgrad.ir.axes import other_axes
from anfgrad.ir.builder import Builder, rewrite
from anfgrad.ir.graph import Atom, Graph, Node
from anfgrad.ir.importer import apply
from anfgrad.ir.target import Target
from anfgrad.ir.types import is_distributed
from anfgrad.passes.simplify.table import producer, setting


def join_softmaxes(graph: Graph, target: Target) -> Graph:
    if not {ops.J, "exp"} <= graph.features:
        return graph
    return rewrite(graph, {"div": [functools.partial(_joined, target)]}, share=False)


def _joined(target: Target, builder: Builder, node: Node) -> Sequence[Atom] | None:
    """Matches `e / e.sum(axes, keepdims=True)`, where `e` is an `exp`."""
    powers, divisor = node.inputs
    exp, dtype = producer(builder, powers, "exp"), powers.type.dtype
    if not exp or setting(exp, "accuracy") or not jnp.issubdtype(dtype, jnp.floating):
        return None

    def uncast(atom: Atom) -> Atom:
        cast = producer(builder, atom, "convert_element_type")
        return cast.inputs[0] if cast else atom

    broadcast = producer(builder, uncast(divisor), "broadcast_in_dim")
    total = broadcast and producer(builder, broadcast.inputs[0], "reduce_sum")
    if not (broadcast and total) or uncast(total.inputs[0]) is not powers:
        return None
    axes = tuple(setting(total, "axes"))
    rows = tuple(other_axes(powers.type.ndim, axes))
    is_same = (
        tuple(setting(broadcast, "broadcast_dimensions")) == rows
        and node.outputs[0].type.shape == powers.type.shape
        and total.outputs[0].type.dtype == _sum_dtype(dtype)
    )
    # A result of 8 bits is too coarse to stand for the whole derivative.
    if not is_same or is_distributed(powers.type) or powers.type.weak_type or dtype.itemsize < 2:
        return None
    return [apply(builder, _softmax, exp.inputs, node.source, axes, target.longest_fused_row > 0)]


def _sum_dtype(dtype: np.dtype) -> np.dtype:
    """`jnp.sum` adds 16-bit numbers in float32."""
    return dtype if dtype.itemsize > 2 else np.dtype(np.float32)


def _normalised_exp(x: Array, axes: tuple[int, ...], fuses_rows: bool) -> Array:
    powers = jnp.exp(x)
    return powers / powers.sum(axes, keepdims=True, dtype=_sum_dtype(x.dtype)).astype(x.dtype)


def _forward(x: Array, axes: tuple[int, ...], fuses_rows: bool) -> tuple[Array, Array]:
    y = _normalised_exp(x, axes, fuses_rows)
    return y, y


def _backward(axes: tuple[int, ...], fuses_rows: bool, y: Array, ct: Array) -> tuple[Array]:
    weighted = (y * ct).astype(_sum_dtype(y.dtype))
    total = weighted.sum(axes, keepdims=True)
    if fuses_rows:
        # XLA:GPU fuses a row's sum with its readers only if it is combined with the summed array.
        total = 0 * weighted + total
    return (y * (ct - total.astype(y.dtype)),)


_softmax = jax.custom_vjp(_normalised_exp, nondiff_argnums=(1, 2))
_softmax.defvjp(_forward, _backward)
