"""A traced function as a closed graph, with its Parameters and captured arrays made explicit."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from anfgrad.compiler.collector import fewer_full_collections
from anfgrad.ir import effects, ops
from anfgrad.ir.builder import specialise
from anfgrad.ir.carrier import carry, without_tokens
from anfgrad.ir.evaluator import Evaluator
from anfgrad.ir.graph import START, Graph
from anfgrad.ir.memory_spaces import on_device
from anfgrad.ir.types import Type
from anfgrad.passes.closures import as_params, lift_closures, own_arrays
from anfgrad.passes.state import Accesses, accesses, in_one_order, lower_state
from anfgrad.tracer.capture import capture
from anfgrad.tracer.leaves import Template
from anfgrad.tracer.parameter import Parameter


@dataclass(frozen=True)
class Closed:
    captured: Graph  # As it was traced, with its `Load`s and `Assign`s.
    # `(*touched, *arguments) -> (*written, *results)`, and a token last if any effect is left.
    graph: Graph
    touched: list[Parameter]
    written: list[Parameter]
    result: Template

    @cached_property
    def lifted(self) -> tuple[Graph, list[Any]]:
        """The graph with the arrays and tracers that it captured as its first inputs, and those."""
        graph = lift_closures(self.graph)
        arrays = own_arrays(graph)
        return as_params(graph, arrays), [array.value for array in arrays]

    def operands(self, arguments: Sequence[Any]) -> list[Any]:
        """The inputs of the lifted graph, in the current trace."""
        state = [on_device(parameter.value) for parameter in self.touched]
        return [*self.lifted[1], *state, *arguments, *[None] * bool(self.graph.effects)]

    def commit(self, outputs: Sequence[Any]) -> Any:
        """Write the Parameters, and return the function's result."""
        for parameter, value in zip(self.written, outputs, strict=False):
            parameter.assign(value)
        return self.result.fill(without_tokens(outputs[len(self.written) :]))

    def call(self, arguments: Sequence[Any], mark: ops.Mark | None) -> Any:
        op, operands = ops.Call(self.lifted[0], mark), self.operands(arguments)
        if effects.UNPORTABLE in op.features:
            return self.commit(Evaluator().call(op, operands))
        return self.commit(carry(op, operands, op.graph.output_types))


@fewer_full_collections()
def close(
    fn: Callable[..., Any],
    types: Sequence[Type],
    name: str,
    *,
    only_tracers: bool = True,
    also_reading: Iterable[Parameter] = (),
) -> Closed:
    captured, result = capture(fn, types, name, only_tracers=only_tracers)
    touched, written = cast(tuple[list[Parameter], list[Parameter]], accesses([captured]))
    touched = list(dict.fromkeys((*touched, *also_reading)))
    graph = in_one_order(lower_state(captured, Accesses(touched, written)))
    if not graph.effects:
        graph = graph.with_outputs(graph.outputs[:-1])
        if graph.params[-1] in graph.reads:
            graph = specialise(graph, {len(graph.params) - 1: START})
        else:
            graph = graph.with_params(graph.params[:-1])
    return Closed(captured, graph, touched, written, result)
