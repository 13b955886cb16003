"""The pipeline: named passes, in named groups, in the order in which they run."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from anfgrad.ad.differentiator import Differentiator
from anfgrad.ad.expand import expand_innermost
from anfgrad.ir import ops
from anfgrad.ir.cost import Costs, Machine
from anfgrad.ir.graph import Graph
from anfgrad.ir.verifier import verify
from anfgrad.passes.closures import lift_closures
from anfgrad.passes.finalise import finalise, validate
from anfgrad.passes.interfaces import prune, specialise_constants
from anfgrad.passes.recompute.min_cut import ResidualChooser
from anfgrad.passes.simplify import REWRITES, simplify

_MOST_ROUNDS = 4


@dataclass(frozen=True)
class Stage:
    """One pass that ran, named `group.pass`, and the graph that it left."""

    name: str
    seconds: float
    graph: Graph


@dataclass
class Context:
    """What the passes of one compilation share."""

    machine: Machine
    final: bool = True  # False if an outer JAX transform will see the result.
    stages: list[Stage] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.costs = Costs(self.machine)
        self.differentiator = Differentiator(ResidualChooser(self.costs), REWRITES)


Pass = Callable[[Graph, Context], Graph]


@dataclass(frozen=True)
class Group:
    name: str
    passes: dict[str, Pass]
    to_fixpoint: bool = False


def _plain(run: Callable[[Graph], Graph]) -> Pass:
    return lambda graph, _: run(graph)


OPT_A = Group(
    "opt_a",
    {
        "specialise": _plain(specialise_constants),
        "simplify": _plain(simplify),
        "prune": _plain(prune),
    },
    to_fixpoint=True,
)
EXPAND = Group("expand", {"j": lambda g, context: expand_innermost(g, context.differentiator)})
OPT_B = Group(
    "opt_b",
    {"finalise": _plain(finalise), "prune": _plain(prune), "lift_closures": _plain(lift_closures)},
)
VALIDATE = Group("validate", {"verify": _plain(validate)})

# These run once for each level of nested `J`, innermost first.
FOR_EACH_ORDER = (EXPAND, OPT_A)


def differentiate(graph: Graph, context: Context) -> Graph:
    """The graph with no `J` left, and still fit to be differentiated by an outer transform."""
    graph = run([OPT_A], graph, context)
    while ops.J in graph.features:
        graph = run(FOR_EACH_ORDER, graph, context)
    return graph


def optimise(graph: Graph, context: Context) -> Graph:
    return run([OPT_B, VALIDATE], differentiate(graph, context), context)


def run(groups: Sequence[Group], graph: Graph, context: Context) -> Graph:
    for group in groups:
        settled: dict[str, Graph] = {}
        for _ in range(_MOST_ROUNDS if group.to_fixpoint else 1):
            for name, run_pass in group.passes.items():
                if settled.get(name) is graph:  # Nothing has changed since it last ran.
                    continue
                start = time.perf_counter()
                graph = settled[name] = run_pass(graph, context)
                seconds = time.perf_counter() - start
                context.stages.append(Stage(f"{group.name}.{name}", seconds, graph))
                if os.environ.get("ANFGRAD_VERIFY"):
                    verify(graph)
    return graph
