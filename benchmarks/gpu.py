"""XLA:GPU's memory, kernels, bytes moved, launches and compile time for one AdamW step.

  jit            jax.jit of the model as it is written, which is what anfgrad is given too
  anfgrad        with no budget
  checkpoint     jax.jit, with jax.checkpoint on every block
  budgeted       anfgrad, in the memory that checkpoint needs
  scan           jax.jit of a scan over stacked blocks, with jax.checkpoint, where they are alike
  cudnn          jax.jit, with cuDNN attention called by hand, for a transformer in bfloat16
  torch_compile  PyTorch with fused attention, for a GPT, where it is installed

Weights and optimizer state are donated, and working memory is the peak less the arguments. With no
GPU, it compiles for an absent H100, and all figures are compile-time ones. With the device at hand,
it adds the step time, the share of the peak matmul rate (MFU) and the measured peak. Each row has a
fresh process, and the device, to itself.

The peak of a step with several launches is anfgrad's own sum of XLA's figures for them. Only the
measured peak is independent of that.
"""

import dataclasses
import math
import sys
import time
from collections import Counter
from collections.abc import Iterator
from functools import cache, partial
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import optax

import anfgrad as ag
from anfgrad.backend_xla.absent import device_for, is_absent
from anfgrad.backend_xla.targets import target_named, target_of
from benchmarks.census import census
from benchmarks.command import Case, Command, Report, Row, positive, target
from benchmarks.measure import MIB, failure, in_fresh_process, measure_alone
from benchmarks.variants import (
    JAX_VARIANTS,
    OPTIMIZER,
    JaxTrainer,
    anfgrad_step,
    argument_shapes,
    jax_step,
    tree_bytes,
)
from benchmarks.workloads import shapes_of

NAMES = ["gpt2", "gpt_deep", "resnet", "lstm", "llama_1b"]
# Every workload's first pair runs before any later one, in case time runs out.
PAIRS = [("jit", "anfgrad"), ("checkpoint", "budgeted"), ("cudnn",), ("scan", "torch_compile")]
VARIANTS = [variant for pair in PAIRS for variant in pair]
BASELINES = {
    "jit": JAX_VARIANTS["plain"],
    "checkpoint": JAX_VARIANTS["checkpoint"],
    "cudnn": JAX_VARIANTS["plain"],
    "scan": JAX_VARIANTS["scan_checkpoint"],
}
IN_BFLOAT16 = {"gpt2", "llama_1b"}
OPTIMIZERS = {
    "llama_1b": optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(optax.warmup_cosine_decay_schedule(1e-4, 1e-3, 10, 1000), weight_decay=0.1),
    )
}
# The most that a variant of ours may take of each column, as a share of its rival's.
LIMITS = {
    ("anfgrad", "jit"): {"working MiB": 1.05, "moved GiB": 1.05, "kernels": 1.15, "step ms": 1.0},
    ("anfgrad", "cudnn"): {"working MiB": 1.05, "moved GiB": 1.05, "step ms": 1.05},
    ("budgeted", "checkpoint"): {
        "working MiB": 1.0,
        "moved GiB": 1.0,
        "kernels": 1.25,
        "measured peak MiB": 1.05,
    },
}


def device_named(name: str | None) -> jax.Device:
    if name is None and jax.default_backend() != "cpu":
        return jax.devices()[0]
    return device_for(target_named(name or "h100"))


def describe(name: str | None) -> Row:
    device = device_named(name)
    return {"device": device.device_kind, "present": not is_absent(device)}


def arguments(case: Case, device: jax.Device, optimizer: optax.GradientTransformation) -> tuple:
    """The loss, and the step's arguments. Of those, an absent device has only the shapes."""
    if not is_absent(device):
        with jax.default_device(device):
            loss, params, batch = case.build()
            return loss, jax.device_put((params, optimizer.init(params), batch), device)
    workload, there = shapes_of(case.build), jax.sharding.make_single_device_sharding(device)
    shapes = argument_shapes(workload, optimizer)
    return workload.loss, jax.tree.map(lambda shape: shape.update(sharding=there), shapes)


def measure(case: Case, variant: str, name: str | None, budget: int | None, rounds: int) -> Row:
    if variant == "torch_compile":
        from benchmarks.pytorch import TorchTrainer

        measured = measure_alone(TorchTrainer(case, compiled=True), rounds)
        return {"compile s": measured.first_step_seconds} | timings(measured.row())
    if variant == "cudnn":
        case = case.changed(attention="cudnn")
    if variant in BASELINES:
        case = BASELINES[variant].rewritten(case)
    device, optimizer = device_named(name), OPTIMIZERS.get(case.name, OPTIMIZER)
    loss, args = arguments(case, device, optimizer)
    start, row = time.perf_counter(), {}
    if variant in ("anfgrad", "budgeted"):
        step = anfgrad_step(loss, optimizer, memory_budget=budget)
        report = step.explain(*args)
        seconds = time.perf_counter() - start
        launches, waits = report.launches, report.host_waits
        # XLA knows each launch, but only the plan knows what is held between them.
        peak = max(report.peak_bytes, *map(peak_bytes, set(launches)))
        if variant == "anfgrad":
            rate = target_of(device).matmul_rate(jnp.bfloat16 if case.bfloat16 else jnp.float32)
            row["ms at peak rate"] = 1e3 * report.model_flops / rate
    else:
        step = jax_step(loss, BASELINES[variant], optimizer, platform=device.platform)
        step = step.lower(*args).compile()
        seconds = time.perf_counter() - start
        launches, peak, waits = [step], peak_bytes(step), 0
    counts = sum(map(cache(census), launches), Counter())
    row = {
        "peak bytes": peak,
        "working MiB": (peak - tree_bytes(args)) / MIB,
        "kernels": counts["kernels"],
        "moved GiB": counts["bytes"] / 2**30,
        "launches": len(launches),
        "host waits": waits,
        "compile s": seconds,
    } | row
    if not is_absent(device):
        row |= timings(measure_alone(JaxTrainer(step, args), rounds).row())
    return row


def peak_bytes(executable: jax.stages.Compiled) -> int:
    memory = executable.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes


def timings(row: Row) -> Row:
    kept = {column: row[column] for column in ("step ms", "spread %", "third loss")}
    return kept | {"measured peak MiB": row["peak MiB"]}


def applies(variant: str, case: Case, is_present: bool) -> bool:
    if variant == "torch_compile":
        return is_present and case.name.startswith("gpt") and find_spec("torch") is not None
    if variant == "cudnn":
        return case.bfloat16 and case.options().get("attention", "") is None
    return variant not in BASELINES or BASELINES[variant].applies(case)


def table(rows: dict[str, Row]) -> list[Row]:
    least = rows.get("anfgrad", {}).get("ms at peak rate")
    return [
        {"variant": variant}
        | {
            column: x
            for column, x in row.items()
            if column not in ("peak bytes", "ms at peak rate")
        }
        | ({"MFU %": 100 * least / row["step ms"]} if least and "step ms" in row else {})
        for variant, row in rows.items()
    ]


def targets(results: dict[str, dict[str, Row]]) -> Iterator[Row]:
    for name, rows in results.items():
        for (variant, rival), limits in LIMITS.items():
            ours, theirs = rows.get(variant, {}), rows.get(rival, {})
            if (name, rival) == ("gpt2", "jit"):
                limits = limits | {"compile s": 0.5}
            for column, limit in limits.items():
                if column in ours and theirs.get(column):
                    ratio = ours[column] / theirs[column]
                    yield target(f"{name}: {variant} / {rival}, {column}", ratio, at_most=limit)
            if "host waits" in ours and rival != "cudnn":
                yield target(f"{name}: {variant}, host waits", ours["host waits"], at_most=0)
            if "third loss" in ours and "third loss" in theirs and rival != "cudnn":
                error = abs(ours["third loss"] / theirs["third loss"] - 1)
                yield target(f"{name}: {variant}, error in the third loss", error, at_most=0.01)


def main(argv: list[str] | None = None) -> None:
    command = Command("benchmarks.gpu", __doc__)
    command.add_workloads(NAMES)
    command.add_rounds()
    add = command.add_argument
    add("--target", help="such as a100-80gb, or cpu (default: the GPU that is here, or else h100)")
    command.add_variants(VARIANTS)
    add("--seconds", type=positive, help="stop after so long, and list the rows that are left")
    options = command.parse_args(argv)
    if "budgeted" in options.variants and "checkpoint" not in options.variants:
        command.error("budgeted takes its budget from checkpoint: add that to --variants")
    deadline = time.monotonic() + (options.seconds or math.inf)
    cases = [
        dataclasses.replace(case, bfloat16=case.bfloat16 or case.name in IN_BFLOAT16)
        for case in command.cases(options)
    ]
    try:
        device = in_fresh_process(describe, options.target)
    except ag.CompileError as error:
        command.error(str(error))
    report = Report(options)
    report.table("compiled for", [device])

    results: dict[str, dict[str, Row]] = {case.name: {} for case in cases}
    failed, left = [], []
    for case, variant in ((case, v) for pair in PAIRS for case in cases for v in pair):
        if variant not in options.variants or not applies(variant, case, device["present"]):
            continue
        rows, which = results[case.name], {"workload": case.name, "variant": variant}
        if variant == "budgeted" and "checkpoint" not in rows:  # It has no budget to go by.
            left.append(which)
            continue
        print(f"starting {case.name} {variant}", file=sys.stderr)
        try:
            budget = rows["checkpoint"]["peak bytes"] if variant == "budgeted" else None
            work = partial(measure, case, variant, options.target, budget, options.rounds)
            rows[variant] = in_fresh_process(work, deadline=deadline)
        except Exception as error:  # One row that runs out of memory must not cost the rest.
            if time.monotonic() < deadline:
                failed.append(which | {"error": failure(error)})
                report.save("failed", failed)
            else:
                left.append(which)
        report.save(case.name, table(rows))
    for name, rows in results.items():
        report.table(name, table(rows))
    report.table("targets", list(targets(results)))
    report.table("not run", left)
    report.table("failed", failed)
    if failed:
        sys.exit(1)


if __name__ == "__main__":
    main()
