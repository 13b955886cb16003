"""Time to first step, step time and peak memory of one AdamW step, beside JAX and PyTorch.

  plain          jax.jit of the model as it is written, which is what anfgrad is given too
  fenced         the same, with an optimization barrier after every block
  checkpoint     the same, with jax.checkpoint on every block
  torch          eager PyTorch, for gpt, where it is installed
  torch_compile  the same under torch.compile

The first step includes tracing. Step time is the median of interleaved rounds, and its spread is
their interquartile range. Working memory is the measured peak less arguments and outputs.
"""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from statistics import geometric_mean

from benchmarks.command import Case, Command, Report, Row, target
from benchmarks.measure import Measurement, Trainer, race
from benchmarks.variants import JAX_VARIANTS, anfgrad_trainer, jax_trainer
from benchmarks.workloads import REFERENCE_WORKLOADS, WORKLOADS

TORCH_VARIANTS = ["torch", "torch_compile"]
VARIANTS = ["anfgrad", *JAX_VARIANTS, *TORCH_VARIANTS]


def make_trainer(case: Case, variant: str) -> Trainer:
    if variant in TORCH_VARIANTS:
        from benchmarks.pytorch import TorchTrainer

        return TorchTrainer(case, compiled=variant == "torch_compile")
    return anfgrad_trainer(case) if variant == "anfgrad" else jax_trainer(case, variant)


def workload_targets(name: str, measured: dict[str, Measurement]) -> Iterator[Row]:
    """The targets of one workload, as far as the variants that ran allow."""
    ours = measured["anfgrad"]
    step_limits = {
        ("plain", "fenced"): 1.15 if name == "mlp" else 1.05,
        ("plain", "fenced", "checkpoint"): 1.05,
        ("torch_compile",): 1.0,
    }
    for rivals, limit in step_limits.items():
        if measured.keys() >= set(rivals):
            ratio = ours.median / min(measured[rival].median for rival in rivals)
            yield target(f"{name}: step time / best of {', '.join(rivals)}", ratio, at_most=limit)
    if plain := measured.get("plain"):
        first_step = ours.first_step_seconds / plain.first_step_seconds
        yield target(f"{name}: time to first step / plain", first_step, at_most=1.25)
        if name == "gpt_deep":
            yield target(f"{name}: times sooner to first step", 1 / first_step, at_least=8)
            yield target(f"{name}: speed / plain", plain.median / ours.median, at_least=1.8)


def targets(results: dict[str, dict[str, Measurement]]) -> Iterator[Row]:
    speedups = {}
    for name, measured in results.items():
        if "anfgrad" in measured:
            yield from workload_targets(name, measured)
            if "plain" in measured:
                speedups[name] = measured["plain"].median / measured["anfgrad"].median
    if speedups.keys() >= REFERENCE_WORKLOADS.keys():
        mean = geometric_mean(speedups[name] for name in REFERENCE_WORKLOADS)
        yield target("geometric mean of speed / plain", mean, at_least=1.25)


def main(argv: list[str] | None = None) -> None:
    command = Command("benchmarks", __doc__)
    command.add_workloads(WORKLOADS)
    command.add_rounds()
    available = [name for name in VARIANTS if name not in TORCH_VARIANTS or find_spec("torch")]
    command.add_argument(
        "--variants", nargs="+", choices=available, default=available, help="default: all"
    )
    options = command.parse_args(argv)
    cases, report, results = command.cases(options), Report(options), {}
    for case in cases:
        variants = [v for v in options.variants if case.name == "gpt" or v not in TORCH_VARIANTS]
        measured, _ = race({v: partial(make_trainer, case, v) for v in variants}, options.rounds)
        report.table(case.name, [{"variant": v} | measured[v].row() for v in variants])
        results[case.name] = measured
    report.table("targets", list(targets(results)))
