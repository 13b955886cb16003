"""The time of anfgrad's own passes, and of its planner, on large graphs with no repeats.

The model is a random chain of dense layers, each with its own widths and activations, trained by
SGD. A graph's size is the number of equations in the jaxpr of the same step under `jax.grad`.
XLA is left out.
"""

import math
import random
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp

import anfgrad as ag
from anfgrad.backend_xla.device import default_device
from anfgrad.backend_xla.targets import target_of
from anfgrad.compiler.closed import close
from anfgrad.compiler.pipeline import Config, optimise, prepare
from anfgrad.compiler.stages import Stage
from anfgrad.passes.recompute.problem import Allowance
from benchmarks.command import Command, Report, Row, positive, target
from benchmarks.compilation import stage_times
from benchmarks.measure import in_fresh_process

BATCH = 4096  # So that activations, not weights, fill the memory. Nothing runs.
ACTIVATIONS = [jax.lax.tanh, jax.lax.sin, jax.lax.cos, jax.lax.logistic, jax.lax.erf, jax.lax.atan]
PROBE_LAYERS = 100


def random_step(layers: int, grad: Callable[..., Any]) -> tuple[Callable[..., Any], Any, Any]:
    """A training step, with the shapes of its weights and its batch."""
    rng = random.Random(0)
    widths = [rng.randrange(8, 256) for _ in range(layers + 1)]
    activations = [rng.choices(ACTIVATIONS, k=3) for _ in range(layers)]

    def loss(weights: list[jax.Array], x: jax.Array) -> jax.Array:
        for weight, (first, second, gate) in zip(weights, activations):
            x = x @ weight
            x = x + second(first(x)) * gate(x)
        return (x**2).mean()

    def step(weights: list[jax.Array], x: jax.Array) -> list[jax.Array]:
        return [w - 1e-3 * g for w, g in zip(weights, grad(loss)(weights, x))]

    weights = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in pairwise(widths)]
    return step, weights, jax.ShapeDtypeStruct((BATCH, widths[0]), jnp.float32)


def count_nodes(layers: int) -> int:
    step, *args = random_step(layers, jax.grad)
    return len(jax.make_jaxpr(step)(*args).eqns)


def compile_random(nodes: int, budgeted: bool) -> Row:
    layers = max(1, round(PROBE_LAYERS * nodes / count_nodes(PROBE_LAYERS)))
    step, weights, batch = random_step(layers, ag.grad)
    start = time.perf_counter()
    types = [jax.typeof(x) for x in (batch, *weights)]
    graph = close(lambda x, *weights: step(weights, x), types, "step", only_tracers=False).graph
    capture = Stage("capture", time.perf_counter() - start, graph)
    # Room for one activation a layer, where the plain gradient keeps several.
    room = sum(BATCH * w.shape[1] * w.dtype.itemsize for w in weights) if budgeted else math.inf
    config = Config.of(target_of(default_device()), allowance=Allowance(room))
    stages = optimise(prepare(graph, config), config).stages
    return {"nodes": count_nodes(layers), "budgeted": budgeted} | stage_times([capture, *stages])


def main(argv: list[str] | None = None) -> None:
    command = Command("benchmarks.passes", __doc__)
    add, default = command.add_argument, "(default: %(default)s)"
    add("--nodes", type=positive, default=50_000, help=f"with no budget {default}")
    add("--planned-nodes", type=positive, default=20_000, help=f"with a budget {default}")
    options = command.parse_args(argv)
    report = Report(options)
    plain = in_fresh_process(compile_random, options.nodes, False)
    report.table("passes", [plain])
    planned = in_fresh_process(compile_random, options.planned_nodes, True)
    report.table("planning", [planned])
    if not planned["planning s"]:  # No time at all would meet any target.
        raise RuntimeError("no stage was counted as planning")
    # The targets are stated for the default sizes, and scale linearly to others.
    passes = plain["passes s"] * 50_000 / plain["nodes"]
    planning = planned["planning s"] * 20_000 / planned["nodes"]
    verdicts = [
        target("seconds of passes, scaled to 50,000 nodes", passes, at_most=5),
        target("seconds of planning, scaled to 20,000 nodes", planning, at_most=3),
    ]
    report.table("targets", verdicts)


if __name__ == "__main__":
    main()
