"""Time to first step, step time and peak memory of one AdamW step, beside JAX and PyTorch.

  plain          jax.jit of the model as it is written, which is what anfgrad is given too
  fenced         the same, with an optimization barrier after every block
  checkpoint     the same, with jax.checkpoint on every block
  *_dots         the same, with a policy that saves the results of matmuls with weights
  scan           a scan over stacked layers, where they are alike
  micro_N        N microbatches, accumulated in a scan, where examples do not mix
  chunked        a long sequence in 16 or 32 recomputed chunks: attention and logits, or time steps
  *_checkpoint   one or two of the last three, with jax.checkpoint on every block as well
  matmuls        for gpt, as many FLOPs in large products alone: the floor for its step
  torch          eager PyTorch, for gpt, gpt_long and llama, where it is installed
  torch_compile  the same under torch.compile

Weights and optimizer state are donated. The first step includes tracing. Step time is the median of
interleaved rounds, and its spread is their interquartile range. Working memory is the measured peak
less the arguments. The best JAX variant is chosen anew for each workload and each measure.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec

from benchmarks.command import (
    Case,
    Command,
    Report,
    Row,
    cell_text,
    same_loss,
    target,
    with_geometric_mean,
)
from benchmarks.measure import Trainer, least, race, table
from benchmarks.variants import JAX_VARIANTS, anfgrad_trainer, jax_trainer, matmul_trainer
from benchmarks.workloads import REFERENCE_WORKLOADS, WORKLOADS

Results = dict[str, dict[str, Row]]  # By workload, and then by variant.

TORCH_VARIANTS = ["torch", "torch_compile"]
VARIANTS = ["anfgrad", *JAX_VARIANTS, "matmuls", *(TORCH_VARIANTS if find_spec("torch") else [])]
SPEEDS = ["speed / plain", "speed / best"]


def make_trainer(case: Case, variant: str) -> Trainer:
    if variant in TORCH_VARIANTS:
        from benchmarks.pytorch import TorchTrainer

        return TorchTrainer(case, compiled=variant == "torch_compile")
    if variant == "matmuls":
        return matmul_trainer(case)
    return anfgrad_trainer(case) if variant == "anfgrad" else jax_trainer(case, variant)


def contenders(case: Case, variants: Sequence[str]) -> dict[str, Callable[[], Trainer]]:
    def applies(name: str) -> bool:
        if name in TORCH_VARIANTS:
            return case.name in ("gpt", "gpt_long", "llama")
        if name == "matmuls":
            return case.name == "gpt"
        return name == "anfgrad" or JAX_VARIANTS[name].applies(case)

    return {name: partial(make_trainer, case, name) for name in variants if applies(name)}


def comparison(results: Results, column: str) -> list[Row]:
    """anfgrad's time in a column, beside plain JAX's and the best JAX variant's."""
    rows, unit = [], column.split()[-1]
    for name, measured in results.items():
        times = {variant: row[column] for variant, row in measured.items() if column in row}
        best = least(measured, column, JAX_VARIANTS)
        if "anfgrad" in times and best:
            ours, plain = times["anfgrad"], times.get("plain")
            rows.append(
                {
                    "workload": name,
                    f"anfgrad {unit}": ours,
                    f"plain {unit}": plain,
                    "best JAX": best,
                    f"best {unit}": times[best],
                    "speed / plain": plain and plain / ours,
                    "speed / best": times[best] / ours,
                }
            )
    return with_geometric_mean(rows, SPEEDS, REFERENCE_WORKLOADS)


def every_step_time(results: Results) -> list[Row]:
    def cell(row: Row) -> str | None:
        if "step ms" in row:
            return f"{cell_text(row['step ms'])} ({row['spread %']:.0f}%)"
        return "failed" if "failed" in row else None

    return [
        {"variant": variant} | {name: cell(rows.get(variant, {})) for name, rows in results.items()}
        for variant in VARIANTS
        if any(variant in rows for rows in results.values())
    ]


def loss_target(name: str, measured: dict[str, Row], bfloat16: bool) -> Iterator[Row]:
    trained = (row for variant, row in measured.items() if variant != "matmuls")
    losses = [row["third loss"] for row in trained if "third loss" in row]
    if len(losses) > 1:
        yield same_loss(name, losses, 1e-2 if bfloat16 else 1e-3)


def speed_targets(name: str, measured: dict[str, Row]) -> Iterator[Row]:
    """The targets of one workload, as far as the variants that ran allow."""
    ours = measured["anfgrad"]
    limits = [
        ("best of plain, fenced", ["plain", "fenced"], 1.15 if name == "mlp" else 1.05),
        ("best JAX", JAX_VARIANTS, {"gpt_long": 0.7, "gpt_window": 0.3}.get(name, 1.05)),
        ("its FLOPs in large products", ["matmuls"], 1.3),
        ("torch_compile", ["torch_compile"], 0.95 if name == "gpt" else 1.0),
    ]
    for label, rivals, limit in limits:
        if best := least(measured, "step ms", rivals):
            ratio = ours["step ms"] / measured[best]["step ms"]
            yield target(f"{name}: step time / {label}", ratio, at_most=limit)
    if "step ms" in (plain := measured.get("plain", {})):
        first_step = ours["first step s"] / plain["first step s"]
        yield target(f"{name}: time to first step / plain", first_step, at_most=1.25)
        if name == "gpt_deep":
            yield target(f"{name}: times sooner to first step", 1 / first_step, at_least=8)
            yield target(f"{name}: speed / plain", plain["step ms"] / ours["step ms"], at_least=1.8)


def targets(results: Results, bfloat16: bool = False) -> Iterator[Row]:
    for name, measured in results.items():
        if "step ms" in measured.get("anfgrad", {}):
            yield from speed_targets(name, measured)
        yield from loss_target(name, measured, bfloat16)
    for row in comparison(results, "step ms"):
        if row["workload"] == f"geometric mean of {len(REFERENCE_WORKLOADS)}":
            for column, limit in zip(SPEEDS, (1.5, 1.5)):
                if column in row:
                    yield target(f"geometric mean of {column}", row[column], at_least=limit)


def summarise(report: Report, results: Results) -> None:
    report.table("step time", comparison(results, "step ms"))
    report.table("time to first step", comparison(results, "first step s"))
    report.table("step ms (spread) of every variant", every_step_time(results))
    report.table("targets", list(targets(results, report.options.bfloat16)))


def main(argv: list[str] | None = None) -> None:
    command = Command("benchmarks", __doc__)
    command.add_workloads(WORKLOADS)
    command.add_rounds()
    command.add_variants(VARIANTS)
    options = command.parse_args(argv)
    cases, report, results = command.cases(options), Report(options), {}
    for case in cases:
        results[case.name] = race(contenders(case, options.variants), options.rounds)
        report.table(case.name, table(results[case.name]))
    summarise(report, results)
    if report.has_failures():
        sys.exit(1)
