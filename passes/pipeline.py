"""The pipeline: named passes, in named groups, in the order in which they run."""

import contextlib
import gc
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from anfgrad.ad.differentiator import Differentiator
from anfgrad.ad.expand import expand_innermost
from anfgrad.ir import ops
from anfgrad.ir.analysis.cost import Costs
from anfgrad.ir.graph import Graph
from anfgrad.ir.target import Target
from anfgrad.ir.verifier import verify
from anfgrad.passes.chunk import Chunked, chunk
from anfgrad.passes.closures import lift_closures
from anfgrad.passes.finalise import finalise, validate
from anfgrad.passes.group import group_updates, open_lone_calls
from anfgrad.passes.interfaces import prune, specialise_constants
from anfgrad.passes.narrow import narrow_results
from anfgrad.passes.outline import outline, settle_custom_rules
from anfgrad.passes.parallel import Placement, distribute
from anfgrad.passes.parallel.layout import Layout
from anfgrad.passes.products import put_batch_axes_first
from anfgrad.passes.recompute.min_cut import ResidualChooser
from anfgrad.passes.recompute.planner import Plan, Planner
from anfgrad.passes.simplify import REWRITES, simplify
from anfgrad.passes.softmax import join_softmaxes

_MOST_ROUNDS = 4


@dataclass(frozen=True)
class Stage:
    """One pass that ran, named `group.pass`, and the graph that it left."""

    name: str
    seconds: float
    graph: Graph


class Context:
    """What the passes of one compilation share. `final` is false under an outer JAX transform."""

    def __init__(self, target: Target, final: bool = True, layout: Layout | None = None) -> None:
        self.final, self.layout = final, layout
        self.costs = Costs(target)
        self.differentiator = Differentiator(
            ResidualChooser(self.costs), REWRITES, fences_cells=target.needs_strict_fences
        )
        self.planner = Planner(self.differentiator, self.costs)
        self.stages: list[Stage] = []
        self.start_plan(math.inf)

    def start_plan(self, allowance: float) -> None:
        """`allowance` is the working memory that gradients may use."""
        self.allowance, self.plan = allowance, Plan()
        self.chunked: list[Chunked] = []
        self.placement = Placement()


@dataclass(frozen=True)
class Group:
    name: str
    passes: dict[str, Callable[[Graph, Context], Graph]]
    to_fixpoint: bool = False
    only_if_final: bool = False


OUTLINE = Group(
    "outline",
    {
        "custom_rules": lambda g, _: settle_custom_rules(g),
        "repeats": lambda g, c: outline(g, c.costs),
        "softmaxes": lambda g, c: join_softmaxes(g, c.costs.target),
        "products": lambda g, c: g if c.costs.target.needs_cpu_forms else put_batch_axes_first(g),
    },
    only_if_final=True,
)
OPT_A = Group(
    "opt_a",
    {
        "specialise": lambda g, _: specialise_constants(g),
        "simplify": lambda g, _: simplify(g),
        "prune": lambda g, _: prune(g),
    },
    to_fixpoint=True,
)
RECOMPUTE = Group(
    "recompute", {"plan": lambda g, c: c.planner.plan(g, c.allowance, c.plan)}, only_if_final=True
)
EXPAND = Group("expand", {"j": lambda g, c: expand_innermost(g, c.differentiator)})
OPT_B = Group(
    "opt_b",
    {
        "finalise": lambda g, _: finalise(g),
        "prune": lambda g, _: prune(g),
        "open_calls": lambda g, _: open_lone_calls(g),
        "chunk": lambda g, c: chunk(
            g,
            c.planner.chunk_bytes(g, c.allowance, c.plan),
            c.chunked.append,
            c.costs.target.sharded_lengths,
        ),
        "lift_closures": lambda g, _: lift_closures(g),
    },
)
GROUP = Group(
    "group",
    {
        "narrow_results": lambda g, _: narrow_results(g),
        "updates": lambda g, _: group_updates(g),
        "specialise": lambda g, _: specialise_constants(g),
    },
)
PARALLEL = Group("parallel", {"distribute": lambda g, c: distribute(g, c.layout, c.placement)})
VALIDATE = Group("validate", {"verify": lambda g, _: validate(g)})


def prepare(graph: Graph, context: Context) -> Graph:
    """The part that no memory plan changes."""
    return run([OUTLINE, OPT_A], graph, context)


def expand(graph: Graph, context: Context) -> Graph:
    """Plan and expand one level of `J` at a time, innermost first."""
    while ops.J in graph.features:
        graph = run([RECOMPUTE, EXPAND], graph, context)
        graph = run([OUTLINE, OPT_A] if ops.J in graph.features else [OPT_A], graph, context)
    return graph


def complete(prepared: Graph, context: Context) -> Graph:
    return run([OPT_B, GROUP, PARALLEL, VALIDATE], expand(prepared, context), context)


def differentiate(graph: Graph, context: Context) -> Graph:
    """The graph with no `J` left, and still fit to be differentiated by an outer transform."""
    return expand(prepare(graph, context), context)


def optimise(graph: Graph, context: Context) -> Graph:
    return complete(prepare(graph, context), context)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Graphs hold no cycles, yet a third of the passes' time would go to searching them."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_collector_paused()
def run(groups: Sequence[Group], graph: Graph, context: Context) -> Graph:
    for group in groups:
        if group.only_if_final and not context.final:
            continue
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
