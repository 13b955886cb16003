"""A GPT's step on a mesh, beside JAX with shardings written by hand; and a plan for a large GPT.

On a CPU the devices are simulated and share its cores, so the times show overhead, not speed-up.
"""

import time
from functools import partial
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import anfgrad as ag
from anfgrad.backend_xla.traffic import bytes_communicated
from benchmarks import workloads
from benchmarks.command import Command, Report, Row, positive, target
from benchmarks.measure import mebibytes, median_seconds
from benchmarks.variants import OPTIMIZER, arguments, train_step, tree_bytes

# Megatron's splits: columns into the heads and the hidden units, and rows out of them.
MEGATRON = {
    **dict.fromkeys([("qkv", "w"), ("up", "w")], P(None, "d")),
    **dict.fromkeys([("qkv", "b"), ("up", "b"), ("out", "w"), ("down", "w")], P("d")),
}
# It has 7 billion parameters.
LARGE_GPT = partial(workloads.gpt, layers=34, width=4096, heads=32, length=2048, vocab=32768)


def by_hand(workload: workloads.Workload, mesh: Mesh, strategy: str) -> tuple[Any, Any]:
    """The compiled step, and its arguments in place."""
    examples = NamedSharding(mesh, P() if strategy == "tensor" else P("d"))

    def sharding(path: Any, leaf: jax.Array) -> NamedSharding:
        if strategy == "tensor":
            names = tuple(getattr(key, "key", None) for key in path[-2:])
            return NamedSharding(mesh, MEGATRON.get(names, P()))
        return NamedSharding(mesh, P("d") if strategy == "fsdp" and leaf.ndim else P())

    def pinned(block: Any) -> Any:
        return lambda p, x: block(p, jax.lax.with_sharding_constraint(x, examples))

    *state, batch = arguments(workload)
    stored = jax.tree.map_with_path(sharding, state)
    args = jax.device_put((*state, batch), (*stored, examples))
    step = train_step(partial(workload.loss, wrap=pinned), jax.value_and_grad)
    return jax.jit(step, out_shardings=(*stored, None)).lower(*args).compile(), args


def compare(workload: workloads.Workload, mesh: Mesh, strategy: str, rounds: int) -> Row:
    parallel = ag.Parallel(mesh, strategy, batch_argnums=2)
    step = ag.compile(train_step(workload.loss, ag.value_and_grad), parallel=parallel)
    report = step.explain(*arguments(workload))
    args = jax.device_put(arguments(workload), report.in_shardings)
    theirs, their_args = by_hand(workload, mesh, strategy)
    calls = {
        "ours": lambda: jax.block_until_ready(step(*args)),
        "theirs": lambda: jax.block_until_ready(theirs(*their_args)),
    }
    seconds = median_seconds(calls, rounds)
    return {
        "strategy": strategy,
        "share of state": report.distribution.state_bytes / tree_bytes(args[:2]),
        "sent MiB": mebibytes(report.distribution.communicated_bytes),
        "by hand MiB": mebibytes(bytes_communicated(theirs)),
        "step ms": 1e3 * seconds["ours"],
        "by hand ms": 1e3 * seconds["theirs"],
    }


def plan_large(mesh: Mesh) -> Row:
    loss, params, batch = workloads.shapes_of(LARGE_GPT)
    step = ag.compile(
        train_step(loss, ag.value_and_grad),
        parallel=ag.Parallel(mesh, batch_argnums=2),
        memory_budget="80 GB",
        donate_argnums=(0, 1),
    )
    start = time.perf_counter()
    report = step.explain(params, jax.eval_shape(OPTIMIZER.init, params), batch)
    return {
        "billion parameters": tree_bytes(params) / 4e9,
        "strategy": report.distribution.strategy["d"],
        "peak GB": report.peak_bytes / 1e9,
        "seconds": time.perf_counter() - start,
    }


def main(argv: list[str] | None = None) -> None:
    command = Command("benchmarks.parallel", __doc__)
    command.add_rounds()
    command.add_argument("--devices", type=positive, default=8, help="(default: %(default)s)")
    options = command.parse_args(argv)
    jax.config.update("jax_num_cpu_devices", options.devices)
    mesh = jax.make_mesh((options.devices,), ("d",), (AxisType.Auto,))
    report, workload = Report(options), workloads.gpt(heads=8, length=128)
    rows = [compare(workload, mesh, name, options.rounds) for name in ("data", "fsdp", "tensor")]
    report.table("gpt", rows)
    targets = [
        target(f"{row['strategy']}: {what} / by hand", row[ours] / row[theirs], at_most=bound)
        for row in rows
        for what, ours, theirs, bound in (
            ("communication", "sent MiB", "by hand MiB", 1.1),
            ("step time", "step ms", "by hand ms", 1.15),
        )
    ]
    if options.devices == 8:
        large = plan_large(mesh)
        report.table("large gpt", [large])
        targets.append(target("fsdp: share of state", rows[1]["share of state"], at_most=1 / 6))
        targets.append(target("large gpt: seconds to plan", large["seconds"], at_most=60))
    report.table("targets", targets)


if __name__ == "__main__":
    main()
