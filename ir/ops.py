"""The operations: JAX's primitives as leaves, and our own calls, loops, `J`, fences and effects.

A node with effects takes the state token and gives the next one. Within loops it is a carry.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar

import jax
from jax.extend.core import Primitive

from anfgrad.ir import effects, jax_compat
from anfgrad.ir.graph import Graph, Op
from anfgrad.ir.jax_compat import Effect, EquationContext, Params
from anfgrad.ir.types import Type

T = TypeVar("T")


class Prim(Op):
    """A JAX primitive with its parameters and context. Equal ones are one object."""

    _interned: ClassVar[weakref.WeakValueDictionary[Hashable, Prim]] = weakref.WeakValueDictionary()

    def __init__(self, primitive: Primitive, params: Params, context: EquationContext) -> None:
        self.primitive, self.params, self.context = primitive, params, context
        self.name = self.head = primitive.name

    @classmethod
    def of(
        cls,
        primitive: Primitive,
        params: Params,
        context: EquationContext,
        jax_effects: Collection[Effect] = (),
    ) -> Prim:
        if jax_effects or primitive.name in jax_compat.UNREPEATABLE:
            op = cls(primitive, params, context)
            op.effects = effects.observable(primitive, jax_effects)
            if not op.effects.union(jax_effects) <= effects.portable():
                op.features = frozenset({op.head, effects.UNPORTABLE})
            return op
        # 0.0 == -0.0, yet a fill value tells them apart.
        values = [(k, repr(v) if isinstance(v, float) else v) for k, v in params.items()]
        key = (primitive, context, *values)
        try:
            known = cls._interned.get(key)
        except TypeError:
            return cls(primitive, params, context)
        return known or cls._interned.setdefault(key, cls(primitive, params, context))

    def with_params(self, **changes: Any) -> Prim:
        return Prim.of(self.primitive, {**self.params, **changes}, self.context)

    def __repr__(self) -> str:
        return f"Prim({self.name})"


@dataclass(frozen=True)
class _OneGraph(Op):
    graph: Graph

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return (self.graph,)

    def with_graphs(self, graphs: Sequence[Graph]) -> Self:
        return dataclasses.replace(self, graph=graphs[0])


@dataclass(frozen=True)
class Cell:
    """Stays a call, so that equal calls share their derivative and their executable."""

    # The seconds of recomputation that one kept byte is worth. None leaves it to the device.
    price: float | None = None


@dataclass(frozen=True)
class Recompute:
    """The backward pass recomputes this call's intermediates, and its outputs too if `outputs`."""

    outputs: bool = False
    # Whether both passes are inlined in the caller, which then shares the cells within.
    is_nest: bool = False


@dataclass(frozen=True)
class Keep:
    """Nothing in this call is computed again."""


Mark = Cell | Recompute | Keep

# The name of the body of each loop over microbatches.
MICROBATCH = "microbatch"


class Microbatches(NamedTuple):
    """The planner's mark on the calls that are to share a loop over slices of the examples."""

    first: int  # The position of their first segment, which tells them from their neighbours.
    slices: float  # The last may be shorter.
    # An activation's shape, and its axis of examples.
    shape: tuple[int, ...]
    axis: int


@dataclass(frozen=True)
class Call(_OneGraph):
    """A call with no mark is inlined."""

    mark: Mark | None = None
    # The planner's size of slice for the values within, in both passes. None takes the caller's.
    chunk_bytes: float | None = None
    microbatches: Microbatches | None = None

    @cached_property
    def features(self) -> frozenset[Hashable]:
        own: set[Any] = {Call, type(self.mark), type(self.microbatches)}
        return self.graph.features | own


@dataclass(frozen=True)
class Custom(_OneGraph):
    """A function with the user's own derivative. `graph` is its value, `original` its equation."""

    original: Prim = field(compare=False)
    # Each trace makes new rule objects, so `original` alone never shows that two calls are equal.
    identity: Hashable
    # The rule's K graph, traced while what it closes over was current, and the operands that it
    # gives gradients for.
    rule: object = field(compare=False, default=None)
    rule_for: tuple[bool, ...] | None = None


@dataclass(frozen=True)
class J(_OneGraph):
    """`(*inputs, *cotangents) -> (*outputs, *gradients)`, by reverse mode over `graph`."""

    wrt: tuple[int, ...]  # The inputs that get a gradient.
    seeded: tuple[int, ...]  # The outputs that a cotangent is given for.
    # `vjp` is two nodes over one graph and the same inputs: one for each half of the results.
    gives_outputs: bool = True
    gives_gradients: bool = True

    @cached_property
    def effects(self) -> frozenset[Effect]:
        return self.graph.effects if self.gives_outputs else frozenset()


@dataclass(frozen=True)
class Batched(_OneGraph):
    """`vmap` of a graph that holds a `J`, put off until that is planned and expanded."""

    axes: tuple[int | None, ...]
    length: int


@dataclass(frozen=True)
class Cond(Op):
    """`(index, *operands)`: runs one branch."""

    branches: tuple[Graph, ...]
    # For `lax.platform_dependent`: each branch's platforms, with None for the default.
    platforms: tuple[tuple[str, ...] | None, ...] | None = None

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return self.branches

    def with_graphs(self, graphs: Sequence[Graph]) -> Cond:
        return Cond(tuple(graphs), self.platforms)

    def split_index(self, inputs: Sequence[T]) -> tuple[list[T], list[T]]:
        return list(inputs[:1]), list(inputs[1:])


@dataclass(frozen=True)
class Scan(_OneGraph):
    """`(*consts, *carry, *xs) -> (*carry, *ys)`; `graph` is the body."""

    length: int
    consts: int
    carries: int
    reverse: bool = False
    unroll: int | bool = 1

    def split_inputs(self, items: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        end = self.consts + self.carries
        return list(items[: self.consts]), list(items[self.consts : end]), list(items[end:])

    def split_outputs(self, items: Sequence[T]) -> tuple[list[T], list[T]]:
        return list(items[: self.carries]), list(items[self.carries :])


@dataclass(frozen=True)
class While(Op):
    """`(*consts, *carry) -> carry`. Both graphs take all of the inputs; `test` is pure."""

    test: Graph
    body: Graph
    consts: int
    # How many carries its gradient may store. None leaves it to their size.
    checkpoints: int | None = None

    @property
    def carries(self) -> int:
        return len(self.body.outputs)

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return (self.test, self.body)

    def with_graphs(self, graphs: Sequence[Graph]) -> While:
        return dataclasses.replace(self, test=graphs[0], body=graphs[1])


@dataclass(frozen=True)
class Fence(Op):
    """The identity on its operands, once all of them exist. Nothing merges or sees through it."""

    @cached_property
    def mergeable(self) -> bool:
        return False


@dataclass(frozen=True)
class Zeros(Op):
    """A cotangent that is known to be zero."""

    type: Type


class State(Hashable, Protocol):
    """What the IR knows of an `ag.Parameter`."""

    type: Type

    @property
    def value(self) -> jax.Array: ...
    def assign(self, value: jax.Array) -> None: ...


@dataclass(frozen=True)
class Load(Op):
    """`(token) -> value`: reads a Parameter."""

    parameter: State

    @cached_property
    def effects(self) -> frozenset[Effect]:
        return frozenset({effects.read_or_print()})


@dataclass(frozen=True)
class Assign(Op):
    """`(value, token) -> token`: writes a Parameter."""

    parameter: State

    @cached_property
    def effects(self) -> frozenset[Effect]:
        return frozenset({effects.write()})


@dataclass(frozen=True)
class Print(Op):
    """`(*values, token) -> token`: hands the values to `write`, on the host."""

    write: Callable[..., None]

    @cached_property
    def effects(self) -> frozenset[Effect]:
        return frozenset({effects.read_or_print()})


@dataclass(frozen=True)
class UpdateState(Op):
    """`(*tokens) -> token`: the state once all of those effects have happened."""


def is_over_microbatches(op: Op) -> bool:
    return isinstance(op, Scan) and op.graph.name == MICROBATCH
