"""Runs the optimizer on each layer's row of a stacked gradient, as it would on looped layers."""

import functools
from collections.abc import Sequence

from jax import lax

from anfgrad.ir import ops
from anfgrad.ir.analysis.axis_flow import AxisFlow, Kind
from anfgrad.ir.analysis.fusion import is_fused
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Atom, Graph, Node, types_of
from anfgrad.ir.importer import apply
from anfgrad.ir.source import Source
from anfgrad.passes.chunk.slicing import sliceable_flows, sliced_op
from anfgrad.passes.narrow import feeding_calls, is_widening_cast
from anfgrad.passes.simplify import REWRITES
from anfgrad.passes.simplify.table import setting
from anfgrad.passes.stacks.nodes import is_stack, is_unstack, stack, unstack

_COMBINE = {
    "reduce_sum": lax.add,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}


def by_rows(graph: Graph, selects: set[Atom]) -> Graph:
    """Where a result is among `selects`, those of its rows are added."""
    if "stack" not in graph.features:
        return graph
    feeding, rows = feeding_calls(graph.nodes), _Rows(selects)
    from_calls: set[Atom] = set()
    for node in graph.nodes:
        is_cast = is_widening_cast(node) and node.inputs[0] in from_calls
        is_call = isinstance(node.op, ops.Call) or ops.is_over_microbatches(node.op)
        from_calls.update(node.outputs if is_cast or is_call else ())
        if is_stack(node) and from_calls.issuperset(node.inputs) and node.outputs[0] not in feeding:
            rows.of_layers.add(node.outputs[0])
            rows.known[node.outputs[0]] = node.inputs
        rows.copy(node)
    return rows.builder.finish_like(graph) if rows.of_layers else graph


class _Rows:
    """Each value is also made whole from its rows, and is dropped if nothing reads it so."""

    def __init__(self, selects: set[Atom]) -> None:
        self.builder = Builder({"reshape": REWRITES["reshape"]}, share=False)
        self.selects = selects
        self.known: dict[Atom, Sequence[Atom]] = {}
        self.of_layers: set[Atom] = set()  # The values whose rows each follow from their own layer.

    def copy(self, node: Node) -> None:
        builder, own = self.builder, node._replace(inputs=self.builder.read(node.inputs))
        wanted = [j for j, x in enumerate(own.inputs) if x in self.of_layers]
        flows = (f for f in _along_rows(own) if all(f.inputs[j] == 0 for j in wanted))
        if wanted and (flow := next(flows, None)):
            rows = self._run(own, flow)
            self.known[whole := stack(builder, rows, node.source)] = rows
            self.of_layers.add(whole)
            builder.replace(node.outputs, [whole])
        elif wanted and _reduces_rows(own):
            builder.replace(node.outputs, [self._reduced(own)])
        else:
            builder.copy(node)
            if is_unstack(node):
                self.known[own.inputs[0]] = node.outputs

    def _row(self, x: Atom, i: int, source: Source) -> Atom:
        """With a leading axis of length 1. Each reader has its own, as it has its own cast."""
        if x not in self.known:
            made = self.builder.producer.get(x)
            flow = next(iter(_along_rows(made)), None) if made and is_fused(made) else None
            self.known[x] = (
                self._run(made, flow) if made and flow else unstack(self.builder, x, source)
            )
        return apply(self.builder, lax.reshape, [self.known[x][i]], source, (1, *x.type.shape[1:]))

    def _run(self, node: Node, flow: AxisFlow) -> list[Atom]:
        assert isinstance(node.op, ops.Prim)
        (whole,), op, source = node.outputs, sliced_op(node.op, flow, 1), node.source
        length, *shape = whole.type.shape
        rows = []
        for i in range(length):
            pairs = zip(node.inputs, flow.inputs, strict=True)
            inputs = [x if axis is None else self._row(x, i, source) for x, axis in pairs]
            row = self.builder.emit(op, inputs, [whole.type.update(shape=(1, *shape))], source)
            self.selects.update(row if whole in self.selects else ())
            rows.append(apply(self.builder, lax.reshape, row, source, tuple(shape)))
        return rows

    def _reduced(self, node: Node) -> Atom:
        (x,), combine = node.inputs, _COMBINE[node.op.name]
        rows = (self._row(x, i, node.source) for i in range(x.type.shape[0]))
        parts = [
            self.builder.emit(node.op, [row], types_of(node.outputs), node.source)[0]
            for row in rows
        ]
        return functools.reduce(lambda *ab: apply(self.builder, combine, ab, node.source), parts)


def _along_rows(node: Node) -> list[AxisFlow]:
    """An `iota` and random bits depend on the position of a row, and so stay whole."""
    if len(node.outputs) != 1 or node.op.name in ("iota", "random_bits"):
        return []
    return [
        flow
        for flow in sliceable_flows(node)
        if flow.kind is Kind.CARRIED and flow.output == 0 and {0, None}.issuperset(flow.inputs)
    ]


def _reduces_rows(node: Node) -> bool:
    """Not a sum of 16 bits, whose parts would be rounded."""
    is_narrow_sum = node.op.name == "reduce_sum" and node.outputs[0].type.dtype.itemsize < 4
    return node.op.name in _COMBINE and 0 in setting(node, "axes") and not is_narrow_sum
