"""Graphs as text that reads like Python."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import Any

from anfgrad.ir import ops
from anfgrad.ir.graph import START, Atom, Const, Graph, Node, Op
from anfgrad.ir.source import Source, brief
from anfgrad.ir.types import show


def format_graph(graph: Graph, *, lines: bool = True) -> str:
    """Each distinct graph stands once. `~` marks a weak type; `lines` adds the user's lines."""
    return "\n".join(
        f"{text}  # {line}" if lines and (line := brief(source)) else text
        for text, source in listing(graph)
    )


def listing(graph: Graph) -> Iterator[tuple[str, Source]]:
    """Each line of the text, with the source of its node."""
    names: dict[Graph, str] = {}
    taken: Counter[str] = Counter()
    for inner in graph.walk():
        taken[inner.name] += 1
        names[inner] = inner.name + (f"_{taken[inner.name]}" if taken[inner.name] > 1 else "")
    for inner in names:
        if inner is not graph:
            yield "", None
        yield from _definition(inner, names)


def variable_names(graph: Graph) -> dict[Atom, str]:
    names: dict[Atom, str] = {param: f"x{i}" for i, param in enumerate(graph.params)}
    outputs = (output for node in graph.nodes for output in node.outputs)
    return names | {output: f"v{i}" for i, output in enumerate(outputs)}


def _definition(graph: Graph, graph_names: dict[Graph, str]) -> Iterator[tuple[str, Source]]:
    names = variable_names(graph)

    def use(atom: Atom) -> str:
        if not isinstance(atom, Const):
            return names.get(atom, "<undefined>")
        if atom is START:
            return "start"
        return f"<array {show(atom.type)}>" if atom.scalar is None else str(atom.scalar)

    def define(atoms: tuple[Atom, ...]) -> str:
        return ", ".join(f"{names[atom]}: {show(atom.type)}" for atom in atoms)

    def statement(node: Node) -> str:
        settings = [f"{key}={_format_value(v, graph_names)}" for key, v in _settings(node.op)]
        call = f"{node.op.name}({', '.join([*map(use, node.inputs), *settings])})"
        return f"{define(node.outputs)} = {call}" if node.outputs else call

    yield f"def {graph_names[graph]}({define(graph.params)}):", None
    for node in graph.nodes:
        yield f"    {statement(node)}", node.source
    yield f"    return {', '.join(map(use, graph.outputs))}".rstrip(), None


def _settings(op: Op) -> list[tuple[str, Any]]:
    """The settings that are not at their defaults."""
    if isinstance(op, ops.Prim):
        return [(k, v) for k, v in op.params.items() if v is not None and v is not False]
    if isinstance(op, ops.Custom):
        return [("graph", op.graph)]
    assert dataclasses.is_dataclass(op)
    values = [(field, getattr(op, field.name)) for field in dataclasses.fields(op) if field.repr]
    return [(field.name, value) for field, value in values if value is not field.default]


def _format_value(value: object, graph_names: dict[Graph, str]) -> str:
    if isinstance(value, Graph):  # An attention's graphs of scalars are not listed.
        return graph_names.get(value) or f"[{' '.join(node.op.name for node in value.nodes)}]"
    if type(value) is tuple and any(isinstance(item, Graph) for item in value):
        return f"[{', '.join(graph_names[item] for item in value)}]"
    text = str(getattr(value, "__name__", value))
    return text if len(text) <= 120 and "\n" not in text else f"<{type(value).__name__}>"
