"""A Llama's AdamW step with `offload=True`: what it keeps on the host, and what that costs.

With no card, it plans the 8B model for an absent RTX 4090, and all figures are compile-time ones.
With a device at hand, it trains the 1B model in a share of what its arguments take, and measures
its time and real peak, beside the step with no budget and the time that the transfers take alone.
The overlap is the share of the shorter of work and transfers that the longer one hides.
"""

import time
from functools import partial
from typing import Any

import jax
import numpy as np

import anfgrad as ag
from anfgrad.backend_xla.absent import is_absent
from benchmarks.command import Case, Command, Report, Row, same_loss, target
from benchmarks.gpu import OPTIMIZERS, describe, device_named, timings
from benchmarks.measure import MIB, in_fresh_process, measure_alone
from benchmarks.variants import JaxTrainer, anfgrad_step, argument_shapes, tree_bytes
from benchmarks.workloads import shapes_of

OPTIMIZER = OPTIMIZERS["llama_1b"]
GIB = 2**30


def made_in_place(shapes: tuple, places: tuple) -> tuple:
    """Nothing is ever whole on the device, so its high-water mark is the step's own."""
    rng = np.random.default_rng(0)
    values = (
        lambda x: 0.02 * rng.standard_normal(x.shape, np.float32) + (x.ndim == 1),
        lambda x: np.zeros(x.shape, x.dtype),
        lambda x: rng.integers(1, 256, x.shape, x.dtype),
    )
    return tuple(
        jax.tree.map(lambda x, place, value=value: jax.device_put(value(x), place), tree, where)
        for value, tree, where in zip(values, shapes, places)
    )


def measure(
    case: Case, name: str | None, share: float | None, rounds: int, *, offload: bool
) -> Row:
    device, workload = device_named(name), shapes_of(case.build)
    there = jax.sharding.make_single_device_sharding(device)
    shapes = jax.tree.map(lambda x: x.update(sharding=there), argument_shapes(workload, OPTIMIZER))
    budget = share and int(share * tree_bytes(shapes))
    step = anfgrad_step(workload.loss, OPTIMIZER, memory_budget=budget, offload=offload)
    start = time.perf_counter()
    report = step.explain(*shapes)
    row = {
        "arguments GiB": tree_bytes(shapes) / GIB,
        "planned peak MiB": report.peak_bytes / MIB,
        "host GiB": report.host_bytes / GIB,
        "moved GiB": report.transferred_bytes / GIB,
        "estimated wait ms": 1e3 * report.exposed_seconds,
        "compile s": time.perf_counter() - start,
    }
    if is_absent(device):
        return row
    trainer = JaxTrainer(step, made_in_place(shapes, report.in_shardings))
    row |= timings(measure_alone(trainer, rounds).row())
    return row | ({"transfers alone ms": transfers_alone(trainer, report)} if offload else {})


def transfers_alone(trainer: JaxTrainer, report: Any) -> float:
    """At the rate at which the offloaded state goes to the device and back."""
    hosted = [x for x in jax.tree.leaves(trainer.args) if x.sharding.memory_kind == "pinned_host"]
    start, pending = time.perf_counter(), []
    for x in hosted:
        fetched = jax.device_put(x, x.sharding.with_memory_kind("device"))
        pending.append(jax.device_put(fetched, x.sharding))
        if len(pending) > 2:  # So that the device holds only a few at a time.
            pending.pop(0).block_until_ready()
    jax.block_until_ready(pending)
    return 1e3 * (time.perf_counter() - start) * report.transferred_bytes / (2 * tree_bytes(hosted))


def targets(plain: Row, ours: Row, is_cpu: bool) -> list[Row]:
    work, link = plain["step ms"], ours["transfers alone ms"]
    overlap = (work + link - ours["step ms"]) / min(work, link)
    peak = (ours["measured peak MiB"] or 0) / ours["planned peak MiB"]
    found = [same_loss("offloaded", (plain["third loss"], ours["third loss"]), 0.01)]
    if not is_cpu:  # It has one memory, and copies with the cores that compute.
        found.append(target("measured peak / planned", peak, at_most=1.05))
        found.append(target("overlap", overlap, at_least=0.5))
    return found


def main(argv: list[str] | None = None) -> None:
    command = Command("benchmarks.offload", __doc__)
    command.add_sizes()
    command.add_rounds(3)
    add = command.add_argument
    add("--target", help="such as l4, or cpu (default: the GPU that is here, or else rtx4090)")
    add("--share", type=float, default=0.5, help="of the arguments, for the budget (default: 0.5)")
    options = command.parse_args(argv)
    try:
        device = in_fresh_process(describe, options.target)
    except ag.CompileError as error:
        command.error(str(error))
    report, sizes = Report(options), dict(options.set)
    if not device["present"]:
        name = options.target or "rtx4090"
        run = partial(measure, Case("llama_8b", sizes), name, None, 0, offload=True)
        row = in_fresh_process(run)
        report.table(f"llama_8b, compiled for {name}", [row])
        report.table("targets", [target("compile s", row["compile s"], at_most=180)])
        return
    run = partial(measure, Case("llama_1b", sizes), options.target)
    plain = in_fresh_process(partial(run, None, options.rounds, offload=False))
    ours = in_fresh_process(partial(run, options.share, options.rounds, offload=True))
    rows = [{"variant": "on the device"} | plain, {"variant": "offloaded"} | ours]
    report.table(f"llama_1b on {device['device']}", rows)
    report.table("targets", targets(plain, ours, device["device"] == "cpu"))


if __name__ == "__main__":
    main()
