"""A GPT's step on a mesh, beside JAX with shardings written by hand; and a plan for a large GPT.

On a CPU the devices are simulated and share its cores, so the times show overhead, not speed-up.
By hand, the blocks are plain or fenced, and the best is the faster. All donate. Bytes sent are read
from every contender's compiled HLO, and the share of state from the arrays that a step returns.
"""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import anfgrad as ag
from anfgrad.backend_xla.traffic import bytes_communicated
from benchmarks import workloads
from benchmarks.command import Command, Report, Row, positive, same_loss, target
from benchmarks.measure import mebibytes, median_seconds, table
from benchmarks.variants import (
    JAX_VARIANTS,
    JaxTrainer,
    Variant,
    anfgrad_step,
    argument_shapes,
    arguments,
    jax_step,
    tree_bytes,
)

# Megatron's splits: columns into the heads and the hidden units, and rows out of them.
MEGATRON = {
    **dict.fromkeys([("qkv", "w"), ("up", "w")], P(None, "d")),
    **dict.fromkeys([("qkv", "b"), ("up", "b"), ("out", "w"), ("down", "w")], P("d")),
}
BY_HAND = ["plain", "fenced"]
GPT = partial(workloads.gpt, heads=8, length=128)
# It has 7 billion parameters.
LARGE_GPT = partial(workloads.gpt, layers=34, width=4096, heads=32, length=2048, vocab=32768)


def by_hand(
    workload: workloads.Workload, mesh: Mesh, strategy: str, variant: Variant
) -> JaxTrainer:
    examples = NamedSharding(mesh, P() if strategy == "tensor" else P("d"))

    def sharding(path: Any, leaf: jax.Array) -> NamedSharding:
        if strategy == "tensor":
            names = tuple(getattr(key, "key", None) for key in path[-2:])
            return NamedSharding(mesh, MEGATRON.get(names, P()))
        return NamedSharding(mesh, P("d") if strategy == "fsdp" and leaf.ndim else P())

    def pinned(params: Any, batch: Any, wrap: Callable[..., Any]) -> jax.Array:
        def pin(block: Callable[..., Any]) -> Callable[..., Any]:
            return wrap(lambda p, x: block(p, jax.lax.with_sharding_constraint(x, examples)))

        return workload.loss(params, batch, pin)

    *state, batch = arguments(workload)
    stored = jax.tree.map_with_path(sharding, state)
    args = jax.device_put((*state, batch), (*stored, examples))
    step = jax_step(pinned, variant, out_shardings=(*stored, None))
    return JaxTrainer(step.lower(*args).compile(), args)


def compare(
    build: Callable[[], workloads.Workload], mesh: Mesh, strategy: str, rounds: int
) -> dict[str, Row]:
    """Each contender builds its own weights, since it donates them."""
    workload = build()
    step = anfgrad_step(workload.loss, parallel=ag.Parallel(mesh, strategy, batch_argnums=2))
    report = step.explain(*arguments(workload))
    ours = JaxTrainer(step, jax.device_put(arguments(workload), report.in_shardings))
    theirs = {name: by_hand(build(), mesh, strategy, JAX_VARIANTS[name]) for name in BY_HAND}
    trainers = {"anfgrad": ours} | theirs
    launches = {"anfgrad": report.launches} | {name: [t.step] for name, t in theirs.items()}
    calls = {name: partial(trainer.run, 1) for name, trainer in trainers.items()}
    losses = {name: [call() for _ in range(3)][-1] for name, call in calls.items()}
    seconds = median_seconds(calls, rounds)
    return {
        name: {
            "share of state": share_on_a_device(trainer.args[:2]),
            "sent MiB": mebibytes(sum(map(bytes_communicated, launches[name]))),
            "step ms": 1e3 * seconds[name],
            "third loss": losses[name],
        }
        for name, trainer in trainers.items()
    }


def share_on_a_device(state: Any) -> float:
    return tree_bytes(jax.tree.map(lambda x: x.addressable_data(0), state)) / tree_bytes(state)


def summary(strategy: str, measured: dict[str, Row]) -> Row:
    def ratio(column: str, rivals: list[str]) -> float:
        best = min(measured[name][column] for name in rivals)
        return measured["anfgrad"][column] / best if best else math.nan  # One device sends nothing.

    return {
        "strategy": strategy,
        "share of state": measured["anfgrad"]["share of state"],
        "bytes sent / by hand": ratio("sent MiB", BY_HAND),
        "step time / plain by hand": ratio("step ms", ["plain"]),
        "step time / best by hand": ratio("step ms", BY_HAND),
    }


def strategy_targets(strategy: str, measured: dict[str, Row]) -> Iterator[Row]:
    ratios = summary(strategy, measured)
    for column, limit in (("bytes sent / by hand", 1.1), ("step time / best by hand", 1.15)):
        yield target(f"{strategy}: {column}", ratios[column], at_most=limit)
    yield same_loss(strategy, (row["third loss"] for row in measured.values()))


def plan_large(mesh: Mesh) -> Row:
    workload, parallel = workloads.shapes_of(LARGE_GPT), ag.Parallel(mesh, batch_argnums=2)
    step = anfgrad_step(workload.loss, parallel=parallel, memory_budget="80 GB")
    start = time.perf_counter()
    report = step.explain(*argument_shapes(workload))
    return {
        "billion parameters": tree_bytes(workload.params) / 4e9,
        "strategy": report.distribution.strategy["d"],
        "planned peak GB": report.peak_bytes / 1e9,
        "seconds": time.perf_counter() - start,
    }


def main(argv: list[str] | None = None) -> None:
    command = Command("benchmarks.parallel", __doc__)
    command.add_rounds()
    command.add_argument("--devices", type=positive, default=8, help="(default: %(default)s)")
    options = command.parse_args(argv)
    jax.config.update("jax_num_cpu_devices", options.devices)
    mesh = jax.make_mesh((options.devices,), ("d",), (AxisType.Auto,))
    report, results, targets = Report(options), {}, []
    for strategy in ("data", "fsdp", "tensor"):
        results[strategy] = compare(GPT, mesh, strategy, options.rounds)
        report.table(strategy, table(results[strategy]))
        targets += strategy_targets(strategy, results[strategy])
    rows = [summary(strategy, measured) for strategy, measured in results.items()]
    report.table("gpt", rows)
    if options.devices == 8:
        large = plan_large(mesh)
        report.table("large gpt", [large])
        targets.append(target("fsdp: share of state", rows[1]["share of state"], at_most=1 / 6))
        targets.append(target("large gpt: seconds to plan", large["seconds"], at_most=60))
    report.table("targets", targets)


if __name__ == "__main__":
    main()
