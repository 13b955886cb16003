"""The values that the pipeline's stages give, and how a group of passes runs on one."""

import dataclasses
import functools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Self, TypeVar

from jax.sharding import Sharding

from anfgrad.backend_xla.partition import Part
from anfgrad.backend_xla.placement import Placement
from anfgrad.compiler.collector import fewer_full_collections
from anfgrad.ir import ops
from anfgrad.ir.graph import Atom, Graph, Node
from anfgrad.ir.verifier import verify
from anfgrad.passes.attention import Found
from anfgrad.passes.chunk import Chunked
from anfgrad.passes.microbatch import Split
from anfgrad.passes.recompute.problem import Plan

_MOST_ROUNDS = 4


@dataclass(frozen=True)
class Stage:
    """One pass that ran, named `group.pass`, and the graph that it left."""

    name: str
    seconds: float
    graph: Graph


@dataclass(frozen=True)
class Optimised:
    """A step as one graph, with what the passes so far have decided."""

    graph: Graph
    stages: tuple[Stage, ...] = ()
    plan: Plan = field(default_factory=Plan)
    chunked: tuple[Chunked, ...] = ()
    splits: tuple[Split, ...] = ()
    attentions: tuple[Found, ...] = ()
    # On a mesh: the graph before it was sharded, its values' shardings, and its buckets' bytes.
    unsharded: Graph | None = None
    shardings: Mapping[Atom, Sharding] = field(default_factory=dict)
    buckets: tuple[int, ...] = ()


@dataclass(frozen=True)
class Partitioned:
    """A step as a sequence of parts, each of which becomes one launch."""

    graph: Graph  # What a stage shows: a call of each part, or the graph of the only one.
    stages: tuple[Stage, ...]
    step: Graph  # The parts' inputs and outputs are its values.
    placement: Placement
    parts: tuple[Part, ...] = ()

    def with_parts(self, parts: Sequence[Part]) -> Self:
        calls = tuple(Node(ops.Call(p.graph), p.inputs, p.outputs, p.source) for p in parts)
        graph = parts[0].graph if len(parts) == 1 else dataclasses.replace(self.step, nodes=calls)
        return dataclasses.replace(self, graph=graph, parts=tuple(parts))

    def map_parts(self, rewrite: Callable[[Graph, bool], Graph]) -> Self:
        """Apply `rewrite(graph, is_sharded)`, once for all equal parts, and to no loop."""
        once = functools.cache(rewrite)
        graphs = [
            p.graph if p.body else once(p.graph, self.placement.is_sharded(p)) for p in self.parts
        ]
        # A part that is unchanged keeps its own source lines.
        return self.with_parts(
            [
                part if graph == part.graph else dataclasses.replace(part, graph=graph)
                for part, graph in zip(self.parts, graphs, strict=True)
            ]
        )


Step = TypeVar("Step", Optimised, Partitioned)
Settings = TypeVar("Settings")


@dataclass(frozen=True)
class Group(Generic[Step, Settings]):
    """A pass gives the step's next value or, if nothing else changes, only its next graph."""

    name: str
    passes: dict[str, Callable[[Step, Settings], Step | Graph]]
    when: Callable[[Settings], bool] = lambda _: True
    to_fixpoint: bool = False


@fewer_full_collections()
def run(groups: Sequence[Group[Step, Settings]], step: Step, settings: Settings) -> Step:
    for group in (group for group in groups if group.when(settings)):
        settled: dict[str, Graph] = {}
        for _ in range(_MOST_ROUNDS if group.to_fixpoint else 1):
            for name, run_pass in group.passes.items():
                if settled.get(name) is step.graph:  # Nothing has changed since it last ran.
                    continue
                start = time.perf_counter()
                given = run_pass(step, settings)
                step = dataclasses.replace(step, graph=given) if isinstance(given, Graph) else given
                stage = Stage(f"{group.name}.{name}", time.perf_counter() - start, step.graph)
                step = dataclasses.replace(step, stages=(*step.stages, stage))
                settled[name] = step.graph
                if os.environ.get("ANFGRAD_VERIFY"):
                    verify(step.graph)
    return step
