"""Finds the attentions whose keys vary, so that they are masked in a form that can still be fused.

Masked node by node, each would lose its shape. It needs less: with its operands' padding zeroed,
and its padded scores at minus infinity, no padding within it is NaN, and none has any weight.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from anfgrad.ir import ops
from anfgrad.ir.graph import Atom, Graph, Node, Var
from anfgrad.ir.lengths import Bucket, is_symbolic
from anfgrad.passes.attention import layouts
from anfgrad.passes.attention.candidates import first_products, readers_in
from anfgrad.passes.attention.jax_gradients import jax_gradient
from anfgrad.passes.attention.match import Matcher, NotFusedError, Role, is_float
from anfgrad.passes.attention.scalars import Origins
from anfgrad.passes.masking.merged import moves_entries
from anfgrad.passes.masking.site import Layout, Padding, plain


class Keys(NamedTuple):
    """Stands for the fill of some scores, by the axis of their keys."""

    axis: int


class Within(NamedTuple):
    """A node of an attention. It takes no masks but these."""

    fills: dict[int, int | Keys]  # By operand.
    is_result: bool  # Whether it gives the output, or a gradient.


def masked_operand(padding: Padding, x: Array, layout: Layout, fill: int | Keys) -> Array:
    """A padded row of scores sees its first key alone, so its other blocks can be skipped."""
    if not isinstance(fill, Keys):
        return padding.masked(x, layout, None, fill)
    is_first = lax.broadcasted_iota(np.int32, x.shape, fill.axis) == 0
    return padding.masked(x, layout, None, jnp.where(is_first, 0, -np.inf).astype(x.dtype))


def attention_nodes(graph: Graph, bucket: Bucket) -> dict[int, Within]:
    """By their positions."""
    if not {"dot_general", "exp", "reduce_sum"} <= {node.op.name for node in graph.nodes}:
        return {}
    sized, found = _sized(graph, bucket), dict[int, Within]()
    origins, readers = Origins(sized, {}), readers_in(sized)
    for product in first_products(sized, origins, readers):
        try:
            found |= dict(_nodes(graph, bucket, Matcher(sized, origins, readers, product)))
        except NotFusedError:
            continue
    return found


def _sized(graph: Graph, bucket: Bucket) -> Graph:
    """The same nodes at the bucket's shapes. It is only to be matched, and is not masked."""
    values: dict[Atom, Var] = {x: Var(bucket.type(x.type)) for x in graph.params}
    params, nodes = tuple(values.values()), []
    for op, inputs, outputs, source in graph.nodes:
        values.update((y, Var(bucket.type(y.type))) for y in outputs)
        if isinstance(op, ops.Prim) and (names := op.params.keys() & {"shape", "start_indices"}):
            op = op.with_params(**{name: bucket.shape(op.params[name]) for name in names})
        own = tuple(values.get(x, x) for x in inputs)
        nodes.append(Node(op, own, tuple(values[y] for y in outputs), source))
    return Graph(params, tuple(nodes), tuple(values.get(y, y) for y in graph.outputs))


def _nodes(graph: Graph, bucket: Bucket, matcher: Matcher) -> Iterator[tuple[int, Within]]:
    match, roles, gradient = matcher.match(), matcher.role, None
    if matcher.unexplained and (gradient := jax_gradient(matcher, match)) is None:
        raise matcher.refusal()
    products = [node for node, _ in gradient.results.values()] if gradient else []
    inside = {*matcher.scalars.within, *(node.outputs[0] for node in products)}
    if not gradient:  # The work on the scores may be anything, so it is masked as usual.
        inside -= {x for x, role in roles.items() if role is Role.SCORE}
    has_varying_keys = False
    for i, (node, symbolic) in enumerate(zip(matcher.graph.nodes, graph.nodes, strict=True)):
        if inside.isdisjoint(node.outputs):
            continue
        role, fills = roles.get(node.outputs[0]), dict[int, int | Keys]()
        is_gradient = any(node is each for each in products)
        for j, (x, own) in enumerate(zip(node.inputs, symbolic.inputs, strict=True)):
            if roles.get(x) is Role.SCORE and role is not Role.SCORE:
                axes = [layouts.leaves(axis) for axis in matcher.layout[x]]
                _require((match.key,) in axes)
                fills[j] = keys = Keys(axes.index((match.key,)))
                has_varying_keys |= is_symbolic(own.type.shape[keys.axis])
            elif x not in inside and is_float(x) and matcher.origins.constant(x) is None:
                fills[j] = int(node.op.name != "dot_general")
            elif x in inside and x not in roles and is_gradient:
                fills[j] = 0  # The scores' cotangent must show the same masks as the scores do.
            _require(not (role is Role.TOTAL and roles.get(x) is Role.SCALED))
        if node.op.name == "reshape":
            old, new = (plain(x.type.shape) for x in (*symbolic.inputs, *symbolic.outputs))
            _require(not moves_entries(bucket, old, new))
        yield i, Within(fills, is_gradient or node is match.last)
    _require(has_varying_keys)


def _require(holds: bool) -> None:
    if not holds:
        raise NotFusedError
