"""Finds repeated subgraphs with no annotation, and shares them."""

from collections.abc import Callable

from anfgrad.ad.custom import identify_rules
from anfgrad.ad.expand import is_innermost_j
from anfgrad.ir import ops
from anfgrad.ir.analysis.cost import Costs
from anfgrad.ir.analysis.phases import is_jax_backward
from anfgrad.ir.builder import Builder, map_graphs, memoised
from anfgrad.ir.graph import Graph
from anfgrad.passes.outline.layers import following_a_gradient, share_repeats, unify_calls
from anfgrad.passes.outline.slices import merge_slices
from anfgrad.passes.outline.weights import sink_weight_maps


def settle_custom_rules(graph: Graph) -> Graph:
    """Every trace of a `custom_jvp` is another op. This lets two relus be equal."""

    @memoised
    def transform(graph: Graph) -> Graph:
        if ops.Custom not in graph.features:
            return graph
        builder = Builder(share=False)
        for node in graph.nodes:
            op = node.op
            if isinstance(op, ops.Custom):
                builder.substitute(node, transform(op.graph))
            elif isinstance(op, ops.J):
                builder.copy(node, identify_rules(op) if is_innermost_j(op) else None)
            else:
                builder.copy(node, map_graphs(op, transform))
        return builder.finish_like(graph)

    return transform(graph)


def outline(graph: Graph, costs: Costs) -> Graph:
    def transform(graph: Graph, within: Callable[[Graph], Graph], differentiated: bool) -> Graph:
        builder = Builder(share=False)
        later = following_a_gradient(graph.nodes)
        for i, node in enumerate(graph.nodes):
            op = node.op
            is_an_update = isinstance(op, ops.Cond) and i in later and ops.J not in op.features
            if isinstance(op, ops.Call) and op.mark is None:
                builder.substitute(node, within(op.graph))
            elif isinstance(op, ops.Custom) or (is_an_update and not is_jax_backward(node)):
                builder.copy(node)
            else:
                builder.copy(node, map_graphs(op, under_j if isinstance(op, ops.J) else within))
        graph = merge_slices(unify_calls(sink_weight_maps(builder.finish_like(graph))))
        return share_repeats(graph, costs, chained_only=not differentiated)

    under_j: Callable[[Graph], Graph] = memoised(lambda inner: transform(inner, under_j, True))
    outside: Callable[[Graph], Graph] = memoised(lambda inner: transform(inner, outside, False))
    return transform(graph, outside, False)
