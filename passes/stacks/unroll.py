"""Turns a scan over layers into calls of one cell, and takes its stacks apart before the gradient.

Within a loop, all layers share one plan, and every layer's gradient is stacked before any is used.
"""

import dataclasses
from collections.abc import Container, Sequence

from jax import lax

from anfgrad.ad.kgraph import cotangent_type
from anfgrad.ir import jax_compat, ops
from anfgrad.ir.analysis.cost import Costs, total_bytes
from anfgrad.ir.analysis.phases import is_jax_backward
from anfgrad.ir.builder import Builder, map_graphs
from anfgrad.ir.graph import Atom, Graph, Node, Var, types_of
from anfgrad.ir.importer import apply
from anfgrad.ir.source import Source
from anfgrad.ir.types import is_differentiable, is_distributed
from anfgrad.passes.simplify.table import producer
from anfgrad.passes.stacks.nodes import is_unstack, stack, unstack

# The passes take time for each layer, and a longer scan is hardly one over layers.
_MOST_LAYERS = 256
# In launches. A shorter layer is better off in its loop.
_SHORTEST_LAYER = 4


def unroll_layers(graph: Graph, costs: Costs, least_bytes: float) -> Graph:
    """For each differentiated scan whose stacks have at least `least_bytes`."""

    def transform(graph: Graph, under_j: bool) -> Graph:
        if ops.Scan not in graph.features:
            return graph
        unroller, weights = _Unroller(graph), _possible_weights(graph)
        for node in graph.nodes:
            op, by_jax = node.op, bool(node.source and node.source.jax_pass)
            if isinstance(op, ops.J):
                unroller.copy_j(node, transform(op.graph, True))
            elif isinstance(op, ops.Scan) and (
                unroller.reads_rows(node)
                or ((under_j or by_jax) and _is_over_layers(node, weights, costs, least_bytes))
            ):
                unroller.unroll(node)
            elif isinstance(op, ops.Scan | ops.While | ops.Cond) and not (under_j or by_jax):
                unroller.builder.copy(node, map_graphs(op, lambda inner: transform(inner, False)))
            else:
                unroller.builder.copy(node)
        return unroller.finish()

    return transform(graph, False)


def _is_over_layers(node: Node, weights: Container[Atom], costs: Costs, least_bytes: float) -> bool:
    """Unlike a step in time, a layer has more matrices of its own than it shares."""
    op = node.op
    assert isinstance(op, ops.Scan)
    consts, _, xs = ([x for x in own if x in weights] for own in op.split_inputs(node.inputs))
    return (
        1 < op.length <= _MOST_LAYERS
        and not is_jax_backward(node)
        and total_bytes(xs) >= least_bytes
        and sum(x.type.ndim > 2 for x in xs) > sum(x.type.ndim > 1 for x in consts)
        and costs.of_graph(op.graph)[0] >= _SHORTEST_LAYER * costs.target.launch_seconds
        and not any(is_distributed(x.type) for x in (*node.inputs, *node.outputs))
    )


def _possible_weights(graph: Graph) -> set[Atom]:
    """The graph's inputs that hold floats, and their casts."""
    given: list[Atom] = [*graph.params, *graph.arrays]
    inputs = {x for x in given if is_differentiable(x.type)}
    casts = (node for node in graph.nodes if node.op.name == "convert_element_type")
    return {*inputs, *(node.outputs[0] for node in casts if node.inputs[0] in inputs)}


class _Unroller:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.builder = graph, Builder(share=False)
        self._rows: dict[Atom, Sequence[Atom]] = {}
        self._stacked: set[Atom] = set()  # What an unrolled loop gives.
        self._first = Builder(share=False)  # The graph's own inputs are taken apart at its start.
        self._late: set[Atom] = set()  # The stacked gradients of JAX's backward pass.

    def rows(self, x: Atom, source: Source) -> Sequence[Atom]:
        if x not in self._rows:
            builder = self.builder if x in self.builder.producer else self._first
            outside = source and source._replace(jax_pass=None)
            own = source if builder is self.builder else outside
            self._rows[x] = unstack(builder, x, own)
        return self._rows[x]

    def stack(self, rows: Sequence[Atom], source: Source) -> Atom:
        whole = stack(self.builder, rows, source)
        self._rows[whole] = rows
        self._stacked.add(whole)
        return whole

    def reads_rows(self, loop: Node) -> bool:
        """As JAX's backward loop does, with the residuals of its forward loop."""
        assert isinstance(loop.op, ops.Scan)
        xs = loop.op.split_inputs(self.builder.read(loop.inputs))[2]
        return is_jax_backward(loop) and not self._stacked.isdisjoint(xs)

    def unroll(self, node: Node) -> None:
        op, builder = node.op, self.builder
        assert isinstance(op, ops.Scan)
        consts, carried, xs = op.split_inputs(builder.read(node.inputs))
        layer, xs = self._with_casts_inside(op, xs)
        columns = [self.rows(x, node.source) for x in xs]
        trips: list[Sequence[Atom]] = [()] * op.length
        for i in range(op.length)[:: -1 if op.reverse else 1]:
            inputs = [*consts, *carried, *(column[i] for column in columns)]
            results = builder.emit(layer, inputs, layer.graph.output_types, node.source)
            carried, trips[i] = op.split_outputs(results)
        stacks = [self.stack(rows, node.source) for rows in zip(*trips, strict=True)]
        self._late.update(stacks if is_jax_backward(node) else ())
        builder.replace(node.outputs, [*carried, *stacks])

    def _with_casts_inside(self, op: ops.Scan, xs: Sequence[Atom]) -> tuple[ops.Call, list[Atom]]:
        """A cast of a whole stack would last for the whole step."""
        body, params, stacks = Builder(share=False), list(op.graph.params), list(xs)
        for i, x in enumerate(xs, start=-len(xs)):
            if cast := producer(self.builder, x, "convert_element_type"):
                stacks[i], row = cast.inputs[0], params[i]
                params[i] = Var(row.type.update(dtype=stacks[i].type.dtype))
                static = row.type.dtype
                body.replace(
                    [row], [apply(body, lax.convert_element_type, [params[i]], cast.source, static)]
                )
        for node in op.graph.nodes:
            body.copy(node)
        return ops.Call(
            body.finish(params, body.read(op.graph.outputs), "layer"), ops.Cell()
        ), stacks

    def copy_j(self, node: Node, graph: Graph) -> None:
        """The `J` over `graph`, which takes as rows each input that it takes apart."""
        op, builder = node.op, self.builder
        assert isinstance(op, ops.J)
        outer: list[Atom] = [*graph.params, *graph.arrays]
        apart = {n.inputs[0]: n for n in graph.nodes if is_unstack(n) and n.inputs[0] in outer}
        if graph is op.graph or not apart:
            return builder.copy(node, None if graph is op.graph else op.with_graphs([graph]))
        given = builder.read(node.inputs)
        params: list[Var] = []
        inputs: list[Atom] = []
        spans = []
        for param, x in zip(outer, (*given[: len(graph.params)], *graph.arrays), strict=True):
            start = len(params)
            if isinstance(param, Var) and (param not in apart or graph.reads[param] > 1):
                params.append(param)
                inputs.append(x)
            if param in apart:
                params += apart[param].outputs
                inputs += self.rows(x, node.source)
            spans.append(range(start, len(params)))
        nodes = tuple(n for n in graph.nodes if not (n.inputs and apart.get(n.inputs[0]) is n))
        wrt = tuple(j for i in op.wrt for j in spans[i])
        new = dataclasses.replace(
            op, graph=Graph((*params,), nodes, graph.outputs, graph.name), wrt=wrt
        )
        count = len(graph.outputs) * op.gives_outputs
        types = [*types_of(node.outputs[:count])]
        types += [cotangent_type(params[j].type) for j in wrt if op.gives_gradients]
        results = builder.emit(new, [*inputs, *given[len(graph.params) :]], types, node.source)
        builder.replace(node.outputs[:count], results[:count])
        found = dict(zip(wrt, results[count:], strict=False))
        for i, output in zip(op.wrt, node.outputs[count:], strict=False):
            parts = [found[j] for j in spans[i]]
            if (param := graph.params[i]) in apart:
                at = len(parts) - len(apart[param].outputs)
                parts[at:] = [self.stack(parts[at:], node.source)]
            if len(parts) > 1:
                parts = [apply(builder, jax_compat.add_cotangents, parts, node.source)]
            builder.replace([output], parts)
        return None

    def finish(self) -> Graph:
        """What JAX's backward pass does with its stacked gradients moves to after its end."""
        nodes = list(self._first.nodes)
        moved: list[Node] = []
        for node in self.builder.nodes:
            is_late = not (
                self._late.isdisjoint(node.inputs) and self._late.isdisjoint(node.outputs)
            )
            if is_late and node.source and is_jax_backward(node):
                moved.append(node._replace(source=node.source._replace(jax_pass=None)))
                self._late.update(node.outputs)
                continue
            if not is_jax_backward(node) and (is_late or node.source):
                nodes += moved
                moved.clear()
            nodes.append(node)
        self.builder.nodes = [*nodes, *moved]
        return self.builder.finish_like(self.graph)
