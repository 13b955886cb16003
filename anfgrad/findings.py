"""What a compiled graph shows about the user's lines."""

from collections.abc import Iterator
from typing import NamedTuple

from anfgrad.budget import show_bytes
from anfgrad.ir.graph import Graph
from anfgrad.ir.source import where
from anfgrad.ir.types import Type, nbytes, show
from anfgrad.passes.memory import materialised


class Tensor(NamedTuple):
    type: Type
    operation: str
    line: str | None

    def __str__(self) -> str:
        return f"{show_bytes(nbytes(self.type)):>10}  {show(self.type)} {self.operation}  {self.line or ''}"


def largest_tensors(graph: Graph, count: int) -> list[Tensor]:
    """The largest intermediates that get a buffer, one for each line and size."""

    def stored() -> Iterator[tuple[Type, str, object]]:
        for inner in graph.walk():
            buffers = materialised(inner.nodes, inner.outputs)
            for node in inner.nodes:
                if node.op.name not in ("Call", "Cond"):
                    yield from (
                        (v.type, node.op.name, node.source) for v in node.outputs if v in buffers
                    )

    found: dict[tuple[str | None, int], Tensor] = {}
    for type, operation, source in sorted(stored(), key=lambda entry: -nbytes(entry[0])):
        line = where(source)  # type: ignore[arg-type]
        found.setdefault((line, nbytes(type)), Tensor(type, operation, line))
        if len(found) == count:
            break
    return list(found.values())


def jax_gradient_line(graph: Graph) -> str | None:
    """Where JAX's own reverse mode has left its mark on the names of nodes, if it has."""
    for node in (node for inner in graph.walk() for node in inner.nodes):
        if node.source is not None and "transpose(" in str(node.source.name_stack):
            return where(node.source) or "an unknown line"
    return None


def budget_advice(graph: Graph, budget: int, minimum: int, fixed: int) -> str:
    lines = [
        f"{graph.name} does not fit in a memory_budget of {show_bytes(budget)}. The smallest budget "
        f"that works is {minimum} bytes ({show_bytes(minimum)}). Its arguments and results take "
        f"{show_bytes(fixed)}, and its largest other tensors are:",
        *map(str, largest_tensors(graph, 5)),
    ]
    if line := jax_gradient_line(graph):
        lines.append(
            f"A gradient ({line}) comes from jax.grad, which cannot be planned: use ag.grad or "
            "ag.value_and_grad."
        )
    lines.append(
        "Raise the budget, donate the arguments that the step replaces, or use a smaller batch."
    )
    return "\n".join(lines)
