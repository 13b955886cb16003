"""Makes a graph node by node. It can merge equal nodes, and apply a table of rewrites to each."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias

from anfgrad.ir.graph import Atom, Graph, Node, Op, Var, fresh, live_nodes
from anfgrad.ir.source import Source
from anfgrad.ir.types import Type

# Gives the atoms that stand for a node's outputs, or None where it does not apply.
Rewrite: TypeAlias = Callable[["Builder", Node], Sequence[Atom] | None]
Rewrites: TypeAlias = Mapping[Hashable, Sequence[Rewrite]]


class Builder:
    def __init__(
        self, rewrites: Rewrites | None = None, *, share: bool = True, old: Graph | None = None
    ) -> None:
        self._old = old
        self.nodes: list[Node] = []
        self.producer: dict[Atom, Node] = {}
        self._rewrites = rewrites or {}
        self._share = share
        self._emitted: dict[tuple[Op, tuple[Atom, ...]], tuple[Var, ...]] = {}
        self._replaced: dict[Atom, Atom] = {}

    def add(self, node: Node) -> Sequence[Atom]:
        """Append `node` unless something simpler gives its outputs, and return them."""
        op = node.op
        for rewrite in self._rewrites.get(op.head, ()):
            if (simpler := rewrite(self, node)) is not None:
                return simpler
        if self._share and op.mergeable:
            known = self._emitted.setdefault((op, node.inputs), node.outputs)
            if known is not node.outputs:
                return known
        self.nodes.append(node)
        for output in node.outputs:
            self.producer[output] = node
        return node.outputs

    def emit(
        self, op: Op, inputs: Iterable[Atom], types: Iterable[Type], source: Source
    ) -> Sequence[Atom]:
        return self.add(Node(op, tuple(inputs), fresh(types), source))

    def inline(self, graph: Graph, args: Iterable[Atom], source: Source = None) -> list[Atom]:
        """Emit a copy of `graph`. A `source` takes the place of its nodes' own."""
        values: dict[Atom, Atom] = dict(zip(graph.params, args, strict=True))
        value_of = values.get
        for op, inputs, outputs, own_source in graph.nodes:
            inputs = tuple([value_of(atom, atom) for atom in inputs])
            copies = tuple([Var(output.type) for output in outputs])
            results = self.add(Node(op, inputs, copies, source or own_source))
            values.update(zip(outputs, results, strict=True))
        return [value_of(atom, atom) for atom in graph.outputs]

    # A pass transforms a graph by going through its nodes once, with the next methods. A node
    # that it leaves alone keeps its variables, and costs no allocation.

    def read(self, atoms: Iterable[Atom]) -> tuple[Atom, ...]:
        """What now stands for these atoms of the old graph."""
        replaced = self._replaced.get
        return tuple([replaced(atom, atom) for atom in atoms])

    def is_read_once(self, atom: Atom) -> bool:
        """A hint from the old graph, for a rewrite that pays only if `atom` then dies."""
        return self._old is not None and self._old.reads[atom] == 1

    def replace(self, old: Iterable[Atom], new: Iterable[Atom]) -> None:
        self._replaced.update(zip(old, new, strict=True))

    def copy(self, node: Node, op: Op | None = None) -> None:
        inputs = self.read(node.inputs) if self._replaced else node.inputs
        if op is not None or inputs != node.inputs:
            node = Node(op or node.op, inputs, node.outputs, node.source)
        results = self.add(node)
        if results is not node.outputs:
            self.replace(node.outputs, results)

    def substitute(self, node: Node, graph: Graph, source: Source = None) -> None:
        """Inline `graph` where `node` would be copied."""
        self.replace(node.outputs, self.inline(graph, self.read(node.inputs), source))

    def finish(self, params: Iterable[Var], outputs: Iterable[Atom], name: str) -> Graph:
        outputs = tuple(outputs)
        return Graph(tuple(params), live_nodes(self.nodes, outputs), outputs, name)

    def finish_like(self, old: Graph) -> Graph:
        """The new graph, or `old` itself if nothing changed."""
        new = self.finish(old.params, self.read(old.outputs), old.name)
        return old if (new.nodes, new.outputs) == (old.nodes, old.outputs) else new


def map_graphs(op: Op, transform: Callable[[Graph], Graph]) -> Op | None:
    """`op` over its transformed graphs, or None if they are the ones that it has."""
    old = op.graphs
    if not old:
        return None
    new = [transform(graph) for graph in old]
    return None if all(a is b for a, b in zip(old, new, strict=True)) else op.with_graphs(new)


def memoised(transform: Callable[[Graph], Graph]) -> Callable[[Graph], Graph]:
    """Equal graphs are transformed once, and come back as one object."""
    done: dict[Graph, Graph] = {}

    def once(graph: Graph) -> Graph:
        if graph not in done:
            done[graph] = transform(graph)
        return done[graph]

    return once


def rewrite(graph: Graph, rewrites: Rewrites, *, share: bool = True) -> Graph:
    """Transform `graph` and every graph within it, innermost first, under a table of rewrites."""

    def transform(graph: Graph) -> Graph:
        if not share and graph.features.isdisjoint(rewrites):
            return graph
        builder = Builder(rewrites, share=share, old=graph)
        for node in graph.nodes:
            builder.copy(node, map_graphs(node.op, transform_inner))
        return builder.finish_like(graph)

    transform_inner = memoised(transform)
    return transform(graph)


def specialise(graph: Graph, known: Mapping[int, Atom]) -> Graph:
    """`graph` without the parameters at these positions, whose values are known."""
    builder = Builder(share=False)
    builder.replace([graph.params[i] for i in known], known.values())
    for node in graph.nodes:
        builder.copy(node)
    params = [param for i, param in enumerate(graph.params) if i not in known]
    return builder.finish(params, builder.read(graph.outputs), graph.name)
