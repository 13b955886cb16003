"""Keeps whole each axis that a window or a stride runs along.

XLA splits such an axis by passing the edges of each shard to its neighbours, and gets that wrong in
many cases: with interior or negative padding, a stride, or a padded pool. The result is a wrong
number or an abort. XLA also splits axes that no plan names, to suit a later reader, so both the
operands and the results are pinned. Their other axes stay free, and an axis that was whole anyway
costs nothing.
"""

from collections.abc import Sequence

from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from anfgrad.ir import ops
from anfgrad.ir.analysis.axis_flow import CUMULATIVE
from anfgrad.ir.builder import Builder, map_graphs, memoised
from anfgrad.ir.graph import Atom, Graph, Node, fresh, types_of
from anfgrad.ir.importer import apply

_STEPS = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")


def with_whole_windows(graph: Graph, mesh: Mesh) -> Graph:
    @memoised
    def transform(graph: Graph) -> Graph:
        builder = Builder(share=False)
        for node in graph.nodes:
            axes = _windowed_axes(node)
            if any(axes):
                _pin(builder, node, axes, mesh)
            else:
                builder.copy(node, map_graphs(node.op, transform))
        return builder.finish_like(graph)

    return transform(graph)


def _windowed_axes(node: Node) -> Sequence[Sequence[int]]:
    """For each operand, and then for each result."""
    if not isinstance(node.op, ops.Prim):
        return ()
    if node.op.name == "conv_general_dilated":
        return _axes_of_convolution(node.op)
    axes = _axes_of_all(node.op)
    return [axes if x.type.shape else () for x in (*node.inputs, *node.outputs)] if axes else ()


def _axes_of_convolution(op: ops.Prim) -> list[Sequence[int]]:
    """XLA also pairs the wrong groups when it splits one of the axes that they run along."""
    image, kernel, result = op.params["dimension_numbers"]
    if op.params["feature_group_count"] > 1:
        return [image[1:], kernel, result[1:]]
    if op.params["batch_group_count"] > 1:  # The sharder has taken those that sum over the batch.
        return [image, kernel, result]
    return [image[2:], kernel[2:], result[2:]]


def _axes_of_all(op: ops.Prim) -> list[int]:
    """XLA is right for a slice with no stride, and for padding that only adds to the ends."""
    params = op.params
    if op.name == "slice":
        return [axis for axis, stride in enumerate(params["strides"] or ()) if stride > 1]
    if op.name == "pad":
        config = params["padding_config"]
        return [axis for axis, (*ends, gap) in enumerate(config) if gap or min(ends) < 0]
    if op.name in CUMULATIVE:  # These lower to a pool, or to strided slices and interior padding.
        return [params["axis"]]
    if op.name.startswith(("reduce_window", "select_and_")):
        steps = zip(*(params[name] for name in _STEPS if name in params), strict=True)
        pairs = enumerate(zip(steps, params["padding"], strict=True))
        return [axis for axis, (step, padding) in pairs if max(step) > 1 or any(padding)]
    return []


def _pin(builder: Builder, node: Node, axes: Sequence[Sequence[int]], mesh: Mesh) -> None:
    def whole(x: Atom, along: Sequence[int]) -> Atom:
        spec = (None if i in along else PartitionSpec.UNCONSTRAINED for i in range(x.type.ndim))
        sharding = NamedSharding(mesh, PartitionSpec(*spec))
        return apply(scratch, lax.with_sharding_constraint, [x], node.source, sharding)

    scratch = Builder(share=False)
    inputs = tuple(whole(x, along) if along else x for x, along in zip(node.inputs, axes))
    results = scratch.add(Node(node.op, inputs, fresh(types_of(node.outputs)), node.source))
    pinned = map(whole, results, axes[len(inputs) :])
    # The results keep their variables, which the step's shardings are listed by.
    original = dict(zip(pinned, node.outputs, strict=True))
    for new in scratch.nodes:
        builder.add(new._replace(outputs=tuple(original.get(v, v) for v in new.outputs)))
