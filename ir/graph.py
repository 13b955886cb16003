"""Graphs in A-normal form: parameters, ordered applications, and outputs."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeGuard, TypeVar, cast

import jax
import numpy as np
from jax.typing import DTypeLike

from anfgrad.ir.jax_compat import Effect
from anfgrad.ir.source import Source
from anfgrad.ir.types import TOKEN, Type, is_array

T = TypeVar("T")


class Var:
    """A value that one parameter or one node defines. Its identity is its name."""

    __slots__ = ("type",)

    def __init__(self, type: Type) -> None:
        self.type = type

    def __repr__(self) -> str:
        return f"Var({self.type})"


class Const:
    """A known value. Equal scalars are one object; an array is known by its identity."""

    __slots__ = ("__weakref__", "scalar", "type", "value")
    _interned: ClassVar[weakref.WeakValueDictionary[Hashable, Const]] = (
        weakref.WeakValueDictionary()
    )

    def __init__(self, value: Any, type: Type, scalar: Any = None) -> None:
        self.value, self.type = value, type
        self.scalar = scalar  # The value as a NumPy scalar, or None for an array or a tracer.

    @classmethod
    def of(cls, value: Any, type: Type) -> Const:
        on_host = isinstance(value, np.ndarray | np.generic | int | float | complex)
        is_number = on_host and is_array(type) and not type.shape and type.dtype != jax.float0
        scalar = np.asarray(value, type.dtype)[()] if is_number else None
        key = (type, id(value) if scalar is None else scalar.tobytes())
        return cls._interned.get(key) or cls._interned.setdefault(key, cls(value, type, scalar))

    @classmethod
    def number(cls, value: complex | np.generic, dtype: DTypeLike) -> Const:
        return cls.of(np.asarray(value, dtype), jax.core.ShapedArray((), dtype))

    def __repr__(self) -> str:
        return f"Const({self.type if self.scalar is None else self.scalar})"


Atom: TypeAlias = Var | Const

# The token before any effect.
START = Const(None, TOKEN)


class Op:
    """What a node does. Ops are immutable, and equal when they compute the same function."""

    @cached_property
    def name(self) -> str:
        return type(self).__name__

    @cached_property
    def head(self) -> Hashable:
        """What tables of rewrites are indexed by: a primitive's name, or one of our classes."""
        return cast(Hashable, type(self))

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return ()

    def with_graphs(self, graphs: Sequence[Graph]) -> Op:
        return self

    def split_index(self, inputs: Sequence[T]) -> tuple[list[T], list[T]]:
        """The input that picks a graph, which only a `Cond` has, and those that the graphs take."""
        return [], list(inputs)

    @cached_property
    def effects(self) -> frozenset[Effect]:
        """No pass drops, merges, repeats or reorders a node that has any."""
        return frozenset().union(*(graph.effects for graph in self.graphs))

    @cached_property
    def features(self) -> frozenset[Hashable]:
        """The heads and marks at any depth, so that a pass can skip what holds none of its own."""
        return frozenset({self.head}).union(*(graph.features for graph in self.graphs))

    @cached_property
    def mergeable(self) -> bool:
        return not self.effects


class Node(NamedTuple):
    op: Op
    inputs: tuple[Atom, ...]
    outputs: tuple[Var, ...]
    source: Source = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Immutable and closed. Graphs are equal when they differ only in names and source lines."""

    params: tuple[Var, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Atom, ...]
    name: str = "graph"

    @property
    def param_types(self) -> tuple[Type, ...]:
        return types_of(self.params)

    @property
    def output_types(self) -> tuple[Type, ...]:
        return types_of(self.outputs)

    @property
    def node_count(self) -> int:
        """At any depth, with each distinct graph counted once."""
        return sum(len(graph.nodes) for graph in self.walk())

    @cached_property
    def _ops(self) -> Iterable[Op]:
        return {id(node.op): node.op for node in self.nodes}.values()

    @cached_property
    def effects(self) -> frozenset[Effect]:
        return frozenset().union(*(op.effects for op in self._ops))

    @cached_property
    def features(self) -> frozenset[Hashable]:
        return frozenset().union(*(op.features for op in self._ops))

    @cached_property
    def reads(self) -> Counter[Atom]:
        """How often the nodes and outputs read each atom."""
        return Counter(itertools.chain(self.outputs, *(node.inputs for node in self.nodes)))

    @cached_property
    def arrays(self) -> tuple[Const, ...]:
        """The constants at any depth that are not scalars, in order of first use."""
        found: dict[Const, None] = {}
        for atoms in (*(node.inputs for node in self.nodes), self.outputs):
            for atom in atoms:
                if type(atom) is Const and atom.scalar is None and atom is not START:
                    found[atom] = None
        for op in self._ops:
            for graph in op.graphs:
                found.update(dict.fromkeys(graph.arrays))
        return tuple(found)

    @cached_property
    def _structure(self) -> tuple[Hashable, ...]:
        index: dict[Atom, int] = {param: i for i, param in enumerate(self.params)}
        structure: list[Hashable] = [self.param_types]
        for op, inputs, outputs, _ in self.nodes:
            structure.append((op, *[index.get(atom, atom) for atom in inputs]))
            for output in outputs:
                index[output] = len(index)
        structure.append(tuple(index.get(atom, atom) for atom in self.outputs))
        return tuple(structure)

    @cached_property
    def _hash(self) -> int:
        return hash(self._structure)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Graph)
            and self._hash == other._hash
            and self._structure == other._structure
        )

    def __repr__(self) -> str:
        return f"<Graph {self.name}: {len(self.nodes)} nodes>"

    def with_params(self, params: Iterable[Var]) -> Graph:
        return dataclasses.replace(self, params=tuple(params))

    def with_outputs(self, outputs: Iterable[Atom]) -> Graph:
        """The graph that returns `outputs`, less the nodes that this leaves dead."""
        outputs = tuple(outputs)
        return Graph(self.params, live_nodes(self.nodes, outputs), outputs, self.name)

    def walk(self) -> Iterator[Graph]:
        """This graph and each distinct graph within it, callers first."""
        seen, pending = {self: None}, [self]
        while pending:
            graph = pending.pop(0)
            yield graph
            for op in graph._ops:
                fresh = [inner for inner in dict.fromkeys(op.graphs) if inner not in seen]
                seen.update(dict.fromkeys(fresh))
                pending += fresh


def types_of(atoms: Iterable[Atom]) -> tuple[Type, ...]:
    return tuple([atom.type for atom in atoms])


def is_scalar(atom: Atom) -> TypeGuard[Const]:
    return type(atom) is Const and atom.scalar is not None


def last_reads(readers: Sequence[Iterable[Atom]], results: Iterable[Atom] = ()) -> dict[Atom, int]:
    """For each atom, the position of the last reader that lists it. `results` outlast them all."""
    return {atom: i for i, atoms in enumerate((*readers, results)) for atom in atoms}


def selected(items: Iterable[T], flags: Iterable[object]) -> list[T]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def fresh(types: Iterable[Type]) -> tuple[Var, ...]:
    return tuple([Var(type) for type in types])


def live_nodes(nodes: Sequence[Node], outputs: Iterable[Atom]) -> tuple[Node, ...]:
    live, kept = set(outputs), []
    for node in reversed(nodes):
        if not live.isdisjoint(node.outputs) or node.op.effects:
            live.update(node.inputs)
            kept.append(node)
    return tuple(reversed(kept))


def free_vars(nodes: Iterable[Node], outputs: Iterable[Atom] = ()) -> tuple[Var, ...]:
    """What `nodes` and `outputs` read without defining it, in order of first use."""
    defined: set[Var] = set()
    free: dict[Var, None] = {}
    for inputs, results in (*((node.inputs, node.outputs) for node in nodes), (outputs, ())):
        for atom in inputs:
            if type(atom) is Var and atom not in defined:
                free[atom] = None
        defined.update(results)
    return tuple(free)


def single_node(op: Op, inputs: Iterable[Type], outputs: Iterable[Type], source: Source) -> Graph:
    node = Node(op, (params := fresh(inputs)), fresh(outputs), source)
    return Graph(params, (node,), node.outputs, op.name)
