"""Which values of a graph can be made a few examples at a time, through its calls and scans.

From one value's axis, slices spread to whatever reads them, and back to the large values that
their readers need. A sum over the examples becomes one term for each slice, and stays so through
linear work. Anything else that reads slices or terms has to wait for the last slice.
"""

import enum
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp

from anfgrad.ir import ops
from anfgrad.ir.analysis.axis_flow import AxisFlow, Kind, axis_flows
from anfgrad.ir.attention import Attention
from anfgrad.ir.graph import Atom, Graph, Node, Var, is_scalar
from anfgrad.ir.random_bits import can_draw_in_slices
from anfgrad.ir.types import is_distributed, size

_MOST_ROUNDS = 6
# Linear in all of their operands together, and in the first few where a count is given.
_LINEAR: dict[str, int | None] = {
    **dict.fromkeys(("add", "add_any", "sub", "neg", "reduce_sum", "copy", "sharding_constraint")),
    **dict.fromkeys(("transpose", "reshape", "squeeze", "broadcast_in_dim", "slice", "rev")),
    **dict.fromkeys(("concatenate", "stack", "split", "unstack", "pad")),
    "dynamic_update_slice": 2,
}


class Form(enum.Enum):
    WHOLE = "the same for every slice"
    SUMMED = "each slice gives one term of it"
    LATE = "made after the last slice"


WHOLE, SUMMED, LATE = Form
# A number is the axis along which the value is sliced.
State: TypeAlias = int | Form
States: TypeAlias = tuple[State, ...]
Asked: TypeAlias = tuple[int | None, ...]


class Step(NamedTuple):
    """How a node runs. A whole operand can be read in slices, or as the first slice's term."""

    inputs: States
    outputs: States
    flow: AxisFlow | None = None
    inner: "Slicing | None" = None

    @property
    def is_late(self) -> bool:
        return self.inner is None and LATE in self.outputs

    @property
    def is_whole(self) -> bool:
        return all(state is WHOLE for state in (*self.inputs, *self.outputs))


@dataclass(frozen=True, eq=False)
class Slicing:
    graph: Graph
    steps: tuple[Step, ...]
    state: Mapping[Atom, State]

    def of(self, atoms: Sequence[Atom]) -> States:
        return tuple([self.state.get(x, WHOLE) for x in atoms])

    @functools.cached_property
    def has_late_nodes(self) -> bool:
        return any(step.is_late for step in self.steps)

    @functools.cached_property
    def lengths(self) -> frozenset[int]:
        """Of every axis that is sliced, at any depth."""
        read = (zip(node.inputs, step.inputs) for node, step in zip(self.graph.nodes, self.steps))
        pairs = itertools.chain(self.state.items(), *read)
        own = {x.type.shape[axis] for x, axis in pairs if isinstance(axis, int)}
        return frozenset(own).union(*(step.inner.lengths for step in self.steps if step.inner))

    @property
    def examples(self) -> int:
        """The most equal parts that all of those axes can be cut into."""
        return math.gcd(*self.lengths)


class Slicer:
    """Values of `large` elements or more are worth making in slices, though few readers ask."""

    def __init__(self, large: float, *, on_mesh: bool) -> None:
        self.large, self._on_mesh = large, on_mesh
        self.callee = functools.cache(self._callee)

    def slicing(
        self,
        graph: Graph,
        given: Sequence[State],
        seeds: Mapping[Atom, int],
        *,
        within_calls: bool = False,
    ) -> Slicing:
        """With `within_calls`, a call may be late only in part, and must then be taken apart."""
        asked = dict(seeds)

        def step_of(node: Node) -> Step:
            operands = tuple([state.get(x, WHOLE) for x in node.inputs])
            return self._step(node, operands, tuple(map(asked.get, node.outputs)), within_calls)

        def ask(values: Sequence[Var]) -> bool:
            count = len(asked)
            for v in (v for v in values if state[v] is WHOLE and v not in asked):
                axes = [axis for axis in wanted[v] if isinstance(axis, int)]
                if len(axes) == 1 and (len(wanted[v]) == 1 or size(v.type) >= self.large):
                    asked[v] = axes[0]
            return len(asked) > count

        for _ in range(_MOST_ROUNDS):
            pairs = zip(graph.params, given, strict=True)
            state: dict[Atom, State] = {x: asked.get(x, s) if s is WHOLE else s for x, s in pairs}
            steps = []
            for node in graph.nodes:
                steps.append(step_of(node))
                state.update(zip(node.outputs, steps[-1].outputs, strict=True))
            count, wanted = len(asked), defaultdict[Atom, set[State]](set)
            for node, step in zip(reversed(graph.nodes), reversed(steps), strict=True):
                step = step_of(node) if ask(node.outputs) else step
                for x, form in zip(node.inputs, step.inputs, strict=True):
                    wanted[x].add(form)
            if not ask(graph.params) and len(asked) == count:
                break
        return Slicing(graph, tuple(steps), state)

    def _callee(self, graph: Graph, given: States, asked: Asked) -> Slicing:
        pairs = zip(graph.outputs, asked, strict=True)
        seeds: dict[Atom, int] = {y: at for y, at in pairs if at is not None and isinstance(y, Var)}
        return self.slicing(graph, given, seeds)

    def _step(self, node: Node, given: States, asked: Asked, within_calls: bool) -> Step:
        whole = Step((WHOLE,) * len(given), (WHOLE,) * len(asked))
        reads_slices = given != whole.inputs
        if not reads_slices and all(axis is None for axis in asked):
            return whole
        for step in self._candidates(node, given, asked, reads_slices):
            if step.inner and step.inner.has_late_nodes:
                if within_calls and reads_slices and isinstance(node.op, ops.Call):
                    return step
            elif LATE not in given and all(x in (WHOLE, y) for x, y in zip(given, step.inputs)):
                return step
        return whole._replace(outputs=(LATE,) * len(asked)) if reads_slices else whole

    def _candidates(
        self, node: Node, given: States, asked: Asked, reads_slices: bool
    ) -> Iterator[Step]:
        op = node.op
        if isinstance(op, ops.Call | ops.Custom):
            if reads_slices:  # A small mask that is sliced would turn its own count into a sum.
                is_large = (size(v.type) >= self.large for v in node.outputs)
                asked = tuple(axis if flag else None for axis, flag in zip(asked, is_large))
            inner = self.callee(op.graph, given, asked)
            if not op.effects or inner.has_late_nodes:
                yield Step(inner.of(inner.graph.params), inner.of(inner.graph.outputs), None, inner)
        elif op.effects:
            return
        elif isinstance(op, ops.Fence):
            states = tuple(map(_or_asked, given, asked))
            yield Step(states, states)
        elif isinstance(op, ops.Scan):
            yield from self._scans(op, given, asked)
        elif not any(is_distributed(x.type) for x in (*node.inputs, *node.outputs)):
            yield from _linear(node) if SUMMED in given else ()
            for step in self._along_flows(node):
                if any(map(_is_same_axis, given, step.inputs)) or (
                    not reads_slices and any(map(_is_same_axis, asked, step.outputs))
                ):
                    yield step

    def _along_flows(self, node: Node) -> Iterator[Step]:
        op = node.op
        for flow in axis_flows(node):
            inputs = tuple(WHOLE if axis is None else axis for axis in flow.inputs)
            outputs: States = (SUMMED if flow.output is None else flow.output,) * len(node.outputs)
            if isinstance(op, Attention) and op.backward:
                outputs = tuple(
                    SUMMED if inputs[i] is WHOLE else inputs[i] for i in op.backward.wrt
                )
            elif op.name == "scatter-add" and flow.kind is Kind.SUMMED:
                inputs = (SUMMED, *inputs[1:])
            if not (
                flow.kind is Kind.MIXED
                or (
                    op.name == "random_bits" and inputs == (WHOLE,) and not can_draw_in_slices(node)
                )
                # On a mesh, XLA can abort on a slice of the indices into an operand that is split.
                or (op.name == "gather" and inputs[0] is WHOLE and self._on_mesh)
            ):
                yield Step(inputs, outputs, flow)

    def _scans(self, op: ops.Scan, given: States, asked: Asked) -> Iterator[Step]:
        """Trips depend on each other, so the axis that they run along is never sliced."""
        consts, carried, xs = op.split_inputs(given)
        finals, ys = op.split_outputs(asked)
        carried = list(map(_or_asked, carried, finals))
        rows = tuple(axis - 1 if axis else None for axis in ys)
        for _ in range(0 if 0 in xs else op.carries + 1):
            axes = (state if isinstance(state, int) else None for state in carried)
            body = self.callee(op.graph, (*consts, *carried, *_shifted(xs, -1)), (*axes, *rows))
            fixed, entering, read = op.split_inputs(body.of(body.graph.params))
            leaving, stacked = op.split_outputs(body.of(body.graph.outputs))
            carried = [b if a is WHOLE else a for a, b in zip(entering, leaving, strict=True)]
            if body.has_late_nodes or any(b not in (WHOLE, a) for a, b in zip(carried, leaving)):
                return
            if carried == entering:
                inputs = (*fixed, *carried, *_shifted(read, 1))
                yield Step(inputs, (*carried, *_shifted(stacked, 1)), None, body)
                return


def _or_asked(state: State, axis: int | None) -> State:
    return axis if state is WHOLE and axis is not None else state


def _is_same_axis(a: object, b: State) -> bool:
    return isinstance(a, int) and a == b


def _shifted(states: Sequence[State], by: int) -> States:
    return tuple(state + by if isinstance(state, int) else state for state in states)


def _linear(node: Node) -> Iterator[Step]:
    """Where the sum of the terms' results is the result of the sum, infinities included.

    No cast is: a total must be rounded once, and may overflow or vanish where its terms do not.
    """
    name, (first, *others) = node.op.name, node.inputs
    is_float = jnp.issubdtype(first.type.dtype, jnp.floating)
    summed = [False] * len(node.inputs)
    if name in _LINEAR:
        summed = [i < (_LINEAR[name] or math.inf) for i in range(len(summed))]
    elif name in ("mul", "div") and is_float and _is_plain_factor(others[0]):
        summed = [True, False]
    elif name == "mul" and is_float and _is_plain_factor(first):
        summed = [False, True]
    if any(summed):
        yield Step(tuple(SUMMED if x else WHOLE for x in summed), (SUMMED,) * len(node.outputs))


def _is_plain_factor(atom: Atom) -> bool:
    return is_scalar(atom) and 0 < abs(float(atom.scalar)) < math.inf
