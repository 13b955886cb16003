"""Rewrites a step for a mesh: it pins shardings, and keeps sums over the batch partial.

A sum that more work on the batch waits for, such as a batch statistic, is left to XLA, which
reduces it at once. A gradient stays partial through calls, linear operations and a loop's running
sums, until the step itself needs its `Total`.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from jax import lax

from anfgrad.ir import ops
from anfgrad.ir.analysis.axis_flow import axis_flows
from anfgrad.ir.analysis.cost import matmul_flops
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Atom, Graph, Node, Op, Var, types_of
from anfgrad.ir.importer import apply
from anfgrad.ir.types import is_differentiable, size, stacked
from anfgrad.passes.parallel.collectives import as_partial, on_rows, partial_sum
from anfgrad.passes.parallel.dimensions import Dimensions
from anfgrad.passes.parallel.sharding_plan import Axes, ShardingPlan, Spec, computed_spec

_LINEAR_IN_ALL = frozenset({"add", "add_any", "sub", "concatenate", "stack"})
_LINEAR = frozenset({"neg", "transpose", "reshape", "squeeze", "rev", "reduce_sum", "copy"})


@dataclass(frozen=True)
class Total(Op):
    """`partial -> total`. Bucketing replaces these."""


def _linear_operands(node: Node) -> Sequence[Atom]:
    """Those that may be partial sums, with a partial sum as the result."""
    name, inputs = node.op.name, node.inputs
    if len(node.outputs) != 1 or not is_differentiable(node.outputs[0].type):
        return ()
    result = node.outputs[0].type
    if name in _LINEAR_IN_ALL:
        is_broadcast = (
            name in ("add", "add_any", "sub") and inputs[0].type.shape != inputs[1].type.shape
        )
        return () if is_broadcast else inputs
    if name == "convert_element_type":
        return inputs if inputs[0].type.dtype.itemsize <= result.dtype.itemsize else ()
    if name == "broadcast_in_dim":
        return inputs if size(inputs[0].type) == size(result) else ()
    return inputs if name in _LINEAR else ()


class Sharder:
    """Transforms one graph. `of_callee` is shared, so that equal layers stay one graph."""

    def __init__(
        self,
        plan: ShardingPlan,
        dimensions: Dimensions,
        split: Mapping[int, Axes],
        outer: "Sharder | None" = None,
    ) -> None:
        self.plan, self.strategy = plan, plan.strategy
        self.dimensions, self.graph, self.split = dimensions, dimensions.graph, split
        self.gathers: bool = outer.gathers if outer else any(map(plan.is_gathered, plan.stored))
        self.of_callee: Callable[..., tuple[Graph, list[int]]] = (
            outer.of_callee if outer else functools.cache(self._callee)
        )
        self.shards = self.strategy.count(self.strategy.batch)
        self.builder = Builder(share=False)
        self.partial: dict[Atom, Atom] = {}  # For each old value that is one now.
        self.summands: dict[Atom, Atom] = {}  # The old value that each partial sum was made for.
        self._whole: dict[Atom, Atom] = {}

    def spec(self, atom: Atom) -> Spec:
        return computed_spec(atom, self.dimensions.of(atom), self.split, self.strategy)

    def is_batched(self, atom: Atom) -> bool:
        return any(self.split.get(d) == self.strategy.batch for d in self.dimensions.of(atom))

    def works_on_batch(self, node: Node) -> bool:
        return any(map(self.is_batched, (*node.inputs, *node.outputs)))

    def step(self) -> list[Node]:
        """The step's own nodes. They still define its old values, with `Total` where need be."""
        urgent: set[Atom] = set()
        for node in reversed(self.graph.nodes):
            if not urgent.isdisjoint(node.outputs) or self.works_on_batch(node):
                urgent.update(node.inputs)
        made: set[Atom] = {v for node in self.graph.nodes for v in node.outputs}
        deferred = made - urgent
        for node in self.graph.nodes:
            operands = _linear_operands(node)
            # A sum stays partial only through a linear node that is its one reader. There it may
            # meet another, as the two gradients of a tied weight do.
            if not (
                operands and all(x in self.partial and self.graph.reads[x] == 1 for x in operands)
            ):
                self._total(node.inputs)
            self._emit(node, deferred)
            self.summands.update((self.partial[v], v) for v in node.outputs if v in self.partial)
        self._total(self.graph.outputs)
        return self.builder.nodes

    def _total(self, atoms: Sequence[Atom]) -> None:
        for atom in dict.fromkeys(atoms):
            if isinstance(atom, Var) and atom in self.partial:
                partial = self.partial.pop(atom)
                source = self.builder.producer[partial].source
                self.builder.add(Node(Total(), (partial,), (atom,), source))

    def _callee(
        self,
        dimensions: Dimensions,
        split: tuple[tuple[int, Axes], ...],
        wanted: tuple[int, ...],
        carried: tuple[tuple[int, int], ...],
    ) -> tuple[Graph, list[int]]:
        return Sharder(self.plan, dimensions, dict(split), self)._as_callee(wanted, dict(carried))

    def _as_callee(self, wanted: Sequence[int], carried: dict[int, int]) -> tuple[Graph, list[int]]:
        """The graph, and which of the `wanted` outputs it gives as partial sums.

        `carried` maps outputs to the parameters that a loop feeds them back to.
        """
        graph, params = self.graph, list(self.graph.params)
        for i in carried.values():
            params[i] = self.partial[graph.params[i]] = Var(stacked(params[i].type, self.shards))
        deferred = self.only_summed_into(wanted)
        for node in graph.nodes:
            self._emit(node, deferred)
        outputs = [self.partial.get(x, x) for x in graph.outputs]
        found = [i for i in wanted if graph.outputs[i] in self.partial]
        return self.builder.finish(params, outputs, graph.name), found

    def only_summed_into(self, wanted: Collection[int]) -> set[Atom]:
        """The values that reach nothing but these outputs, and those through linear nodes only."""
        graph = self.graph
        needed = {atom for i, atom in enumerate(graph.outputs) if i not in wanted}
        for node in reversed(graph.nodes):
            if not (_linear_operands(node) and needed.isdisjoint(node.outputs)):
                needed.update(node.inputs)
        values: set[Atom] = {*graph.params, *(v for node in graph.nodes for v in node.outputs)}
        return values - needed

    def _emit(self, node: Node, deferred: set[Atom]) -> None:
        op = node.op
        if op.graphs:
            self._enter(node, deferred)
        elif not isinstance(op, ops.Prim):
            self.builder.copy(node)
        elif any(x in self.partial for x in node.inputs):
            operands = [self._as_partial(x, node) for x in node.inputs]
            rows = on_rows(op, types_of(operands))
            (self.partial[node.outputs[0]],) = self.builder.inline(rows, operands, node.source)
        elif deferred.issuperset(node.outputs) and self._sum_partly(node, op):
            pass
        elif op.params.get("batch_group_count", 1) > 1 and self._sum_partly(node, op):
            # XLA gets this sum wrong: it is the gradient of a grouped convolution's kernel.
            self._sum_now(node)
        else:
            self._pin(node)

    def _sum_now(self, node: Node) -> None:
        scratch, partial = Builder(), self.partial.pop(node.outputs[0])
        apply(scratch, lax.reduce_sum, [partial], node.source, (0,))
        self.builder.add(scratch.nodes[-1]._replace(outputs=node.outputs))

    def _as_partial(self, atom: Atom, node: Node) -> Atom:
        return self.partial.get(atom) or apply(
            self.builder, as_partial, [atom], node.source, self.shards
        )

    def _sum_partly(self, node: Node, op: ops.Prim) -> bool:
        batch, specs = self.strategy.batch, [self.spec(x) for x in node.inputs]
        if not batch or len(node.outputs) != 1 or not is_differentiable(node.outputs[0].type):
            return False
        ins: list[list[Axes]] = [[()] * len(spec) for spec in specs]
        out: list[Axes] = [()] * len(node.outputs[0].type.shape)
        used: set[str] = set()
        for flow in axis_flows(node):
            places = [(i, axis) for i, axis in enumerate(flow.inputs) if axis is not None]
            found = {specs[i][axis] for i, axis in places}
            axes = found.pop() if len(found) == 1 else ()
            if axes and used.isdisjoint(axes) and (flow.output is None) == (axes == batch):
                used.update(axes)
                for i, axis in places:
                    ins[i][axis] = axes
                if flow.output is not None:
                    out[flow.output] = axes
        if not used.issuperset(batch) or self.is_batched(node.outputs[0]):
            return False
        types = types_of(node.inputs)
        graph = partial_sum(op, types, tuple(map(tuple, ins)), tuple(out), self.strategy)
        (self.partial[node.outputs[0]],) = self.builder.inline(graph, node.inputs, node.source)
        return True

    def _pin(self, node: Node) -> None:
        """Left alone, XLA might move activations to the weights, or split another dimension."""
        is_matmul = bool(matmul_flops(node))
        inputs = node.inputs
        if self.works_on_batch(node):
            inputs = tuple(self._gathered(x, node) for x in node.inputs)
        elif self.gathers:
            is_matmul = False
        if not is_matmul:
            self.builder.add(node._replace(inputs=inputs))
            return
        result = self.builder.emit(node.op, inputs, types_of(node.outputs), node.source)
        self._constrain(result[0], node.outputs[0], node.outputs[0], node)

    def _gathered(self, atom: Atom, node: Node) -> Atom:
        if not self.gathers or size(atom.type) <= 1 or self.is_batched(atom):
            return atom
        if atom not in self._whole:
            self._whole[atom] = self._constrain(atom, atom, Var(atom.type), node)
        return self._whole[atom]

    def _constrain(self, value: Atom, like: Atom, result: Var, node: Node) -> Var:
        scratch, sharding = Builder(), self.strategy.sharding(self.spec(like))
        apply(scratch, lax.with_sharding_constraint, [value], node.source, sharding)
        self.builder.add(scratch.nodes[-1]._replace(outputs=(result,)))
        return result

    def _enter(self, node: Node, deferred: set[Atom]) -> None:
        op, inputs = node.op, list(node.inputs)
        self._whole.clear()  # A gathered weight is not held while a call runs.
        callees = []
        for index in range(len(op.graphs)):
            inner, outer = self.dimensions.within(node, index)
            split = tuple((d, self.split[ours]) for d, ours in outer.items() if ours in self.split)
            callees.append((inner, split))
        wanted = tuple(i for i, output in enumerate(node.outputs) if output in deferred)
        carried: tuple[tuple[int, int], ...] = ()
        if isinstance(op, ops.Scan):
            wanted = self._running_sums(op, *callees[0], wanted)
            carried = tuple((i, op.consts + i) for i in wanted)
            for _, i in carried:
                inputs[i] = self._as_partial(node.inputs[i], node)
            if ops.Call not in op.features and self.works_on_batch(node):
                inputs[: op.consts] = [self._gathered(x, node) for x in node.inputs[: op.consts]]
        elif not isinstance(op, ops.Call):
            wanted = ()
        results = [self.of_callee(*callee, wanted, carried) for callee in callees]
        outputs = list(node.outputs)
        for i in results[0][1]:
            outputs[i] = Var(stacked(outputs[i].type, self.shards))
            self.partial[node.outputs[i]] = outputs[i]
        op = op.with_graphs([graph for graph, _ in results])
        self.builder.add(Node(op, tuple(inputs), tuple(outputs), node.source))

    def _running_sums(
        self,
        op: ops.Scan,
        inner: Dimensions,
        split: tuple[tuple[int, Axes], ...],
        wanted: Sequence[int],
    ) -> tuple[int, ...]:
        """The carries that a loop only adds partial sums to."""
        # Under FSDP, a partial sum of every layer's gradient would be as large as the whole model.
        if self.gathers and ops.Call in op.features:
            return ()
        body = Sharder(self.plan, inner, dict(split), self)
        carries = [i for i in wanted if i < op.carries]
        adding = [
            i for i in carries if inner.graph.params[op.consts + i] in body.only_summed_into([i])
        ]
        return tuple(self.of_callee(inner, split, tuple(adding), ())[1])
