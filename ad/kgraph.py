"""K graphs: a function's forward graph, which also returns residuals, and its backward graph."""

import dataclasses
import enum
import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from anfgrad.ir import ops
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Atom, Graph, Node, Var, free_vars, live_nodes, selected
from anfgrad.ir.source import Source
from anfgrad.ir.types import Type, strong


class Flow(enum.IntEnum):
    """What the reverse sweep has for a value. As a number, it is how many arrays that takes."""

    ZERO = 0
    FULL = 1
    # A cotangent, and a mask that is false where only a `where`'s unselected side read the value.
    MASKED = 2


Flows = tuple[Flow, ...]
Flags = tuple[bool, ...]
# Its parameters, nodes and outputs.
_Pass = tuple[Sequence[Var], Sequence[Node], Sequence[Atom]]


@dataclass(frozen=True)
class KGraph:
    # `inputs -> (*outputs, *kept)`. None stands for the node itself, with nothing more kept.
    forward: Graph | None
    # `(*residuals, *cotangents for seeds) -> cotangents for reached`
    backward: Graph
    residuals: tuple[int, ...]  # Positions in `(*inputs, *outputs, *kept)`.
    seeds: Flows  # One for each output.
    reached: Flows  # One for each input.
    # `residuals -> outputs`, if the backward pass is to recompute the outputs too.
    replay: Graph | None = None


@dataclass(frozen=True)
class Joint:
    """Both passes over one set of variables, before anyone has chosen what to keep."""

    params: tuple[Var, ...]
    forward: tuple[Node, ...]
    outputs: tuple[Atom, ...]
    cotangents: tuple[Var, ...]
    backward: tuple[Node, ...]
    gradients: tuple[Atom, ...]
    seeds: Flows
    reached: Flows
    name: str

    @classmethod
    def of(cls, forward: _Pass, backward: _Pass, name: str) -> "Joint":
        """For two passes that no sweep of ours made, less their dead nodes."""
        (params, first, outputs), (cotangents, second, gradients) = forward, backward
        second = live_nodes(second, gradients)
        first = live_nodes(first, (*outputs, *free_vars(second, gradients)))
        ends = (*params,), first, (*outputs,), (*cotangents,), second, (*gradients,)
        return cls(*ends, (Flow.FULL,) * len(outputs), (), name)


def assemble(
    forward: Graph, backward: Graph, seeds: Flows, reached: Flows, replay: Graph | None = None
) -> KGraph:
    """The K graph of a `forward` that returns every residual of `backward` after its outputs.

    A residual that is unread, constant, an input, an output or a repeat is not returned again.
    """
    outputs = list(forward.outputs[: len(seeds)])
    position = {atom: i for i, atom in reversed(list(enumerate((*forward.params, *outputs))))}
    residuals = forward.outputs[len(seeds) :]
    readers = [backward] if replay is None else [backward, replay]
    params: dict[Atom, Var] = {}
    for i, atom in enumerate(residuals):
        if isinstance(atom, Var) and any(graph.params[i] in graph.reads for graph in readers):
            params.setdefault(atom, backward.params[i])
            if atom not in position:
                position[atom] = len(forward.params) + len(outputs)
                outputs.append(atom)

    def over_params(graph: Graph) -> Graph:
        builder = Builder(share=False)
        builder.replace(graph.params[: len(residuals)], [params.get(r, r) for r in residuals])
        for node in graph.nodes:
            builder.copy(node)
        new_params = (*params.values(), *graph.params[len(residuals) :])
        return builder.finish(new_params, builder.read(graph.outputs), graph.name)

    positions = tuple(position[atom] for atom in params)
    replay = replay and over_params(replay)
    return KGraph(
        forward.with_outputs(outputs), over_params(backward), positions, seeds, reached, replay
    )


def traced_rule(op: ops.Custom, active: Flags) -> KGraph | None:
    """The rule that `op` holds, if it serves these operands. Passes may have left fewer active."""
    k = op.rule
    if (
        not isinstance(k, KGraph)
        or op.rule_for is None
        or any(map(operator.gt, active, op.rule_for))
    ):
        return None
    reached = unmasked(
        flow and is_active for flow, is_active in zip(k.reached, active, strict=True)
    )
    if reached == k.reached:
        return k
    gradients = selected(k.backward.outputs, selected(reached, k.reached))
    return dataclasses.replace(k, backward=k.backward.with_outputs(gradients), reached=reached)


def unmasked(flows: Iterable[object]) -> Flows:
    return tuple(Flow.FULL if flow else Flow.ZERO for flow in flows)


def cotangent_type(type: Type) -> Type:
    return strong(type).to_ct_aval()


def cotangent_types(types: Sequence[Type], flows: Flows) -> list[Type]:
    """The types of the arrays that these flows carry."""
    return [
        carried
        for type, flow in zip(types, flows, strict=True)
        if flow
        for carried in (cotangent_type(type), strong(type).update(dtype=bool))[:flow]
    ]


def zero(builder: Builder, type: Type, source: Source) -> Atom:
    return builder.emit(ops.Zeros(type), (), [type], source)[0]


def grouped(atoms: Iterable[Atom], flows: Flows) -> list[tuple[Atom, ...]]:
    """The arrays of each flow."""
    rest = iter(atoms)
    return [tuple(itertools.islice(rest, flow)) for flow in flows]


def filled(
    builder: Builder,
    gradients: Iterable[Atom],
    reached: Flows,
    wanted: Iterable[object],
    types: Sequence[Type],
    source: Source,
) -> list[Atom]:
    """The arrays of each wanted input's gradient, given those of the reached inputs."""
    return [
        atom
        for found, want, type in zip(grouped(gradients, reached), wanted, types, strict=True)
        if want
        for atom in found or [zero(builder, cotangent_type(type), source)]
    ]
