"""The recipes that people train with, on a Flax Llama, beside `jax.jit` on the same code.

`steps` trains each recipe with no budget, by `ag.grad` and by `jax.grad`. `budgets` finds the least
memory of some, trains within it, and times the planning. `depth` compiles 24 layers. Every step
donates its state. `card` compiles each recipe for a GPU that need not be here, and runs nothing.
"""

import math
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from inspect import signature
from typing import Any

import jax

import anfgrad as ag
from benchmarks.census import census
from benchmarks.command import Command, Report, same_loss, target
from benchmarks.flax_encoder import encoder
from benchmarks.gpu import peak_bytes
from benchmarks.llama_recipes import LENGTH, PARTS, SIZES, Recipe, recipe
from benchmarks.measure import MIB, Row, in_fresh_process, race, table
from benchmarks.variants import JaxTrainer, tree_bytes

RECIPES = [
    "plain",
    "scan+remat",
    "accumulate",
    "multisteps",
    "if_finite",
    "penalty",
    "merged",
    "encoder",
]
GRADIENTS = {"ag.grad": ag.value_and_grad, "jax.grad": jax.value_and_grad}
JIT = "jax.jit"
DEEP, LONGER = 24, 4
# Rounding in bfloat16 differs with the fusions.
LOSS_TOLERANCE = 5e-3


@dataclass(frozen=True)
class Step:
    """One way to compile a recipe, which can be sent to another process."""

    name: str
    sizes: dict[str, int] = field(default_factory=dict)
    by: str = "ag.grad"  # Or "jax.grad", or JIT.
    working_bytes: float | str | None = None  # A budget beyond the arguments, or "min".

    def recipe(self, *, shapes_only: bool = False) -> Recipe:
        if self.name == "encoder":
            return encoder(**self.sizes)
        return recipe(self.name, shapes_only=shapes_only, **self.sizes)

    def compiled(self, built: Recipe) -> Any:
        if self.by == JIT:
            return jax.jit(built.step_with(jax.value_and_grad), donate_argnums=0)
        budget = self.working_bytes
        budget = budget if budget in (None, "min") else tree_bytes(built.args) + int(budget)
        step = built.step_with(GRADIENTS[self.by])
        return ag.compile(step, donate_argnums=0, memory_budget=budget)

    def trainer(self) -> JaxTrainer:
        built = self.recipe()
        step = self.compiled(built)

        def as_triple(state: Any, _: None, batch: Any) -> tuple[Any, None, jax.Array]:
            state, loss = step(state, *batch)
            return state, None, loss

        return JaxTrainer(as_triple, (built.args[0], None, built.args[1:]))

    def plan(self) -> Row:
        """By XLA's analysis. A refusal gives the least that it would accept."""
        built, start = self.recipe(shapes_only=True), time.perf_counter()
        try:
            peak = self.compiled(built).explain(*built.args).peak_bytes
        except ag.MemoryBudgetError as error:
            peak = error.minimum_bytes
        working = (peak - tree_bytes(built.args)) / MIB
        return {"compile s": time.perf_counter() - start, "working MiB": working}

    def on_card(self, name: str) -> Row:
        built = self.recipe(shapes_only=True)
        there = jax.sharding.make_single_device_sharding(ag.target_devices(name)[0])
        args = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there), built.args
        )
        if self.by == JIT:
            launches = [self.compiled(built).lower(*args).compile()]
            peak = peak_bytes(launches[0])
        else:
            report = self.compiled(built).explain(*args)
            launches, peak = report.launches, report.peak_bytes
        moved = sum(map(cache(census), launches), Counter())["bytes"]
        return {"working MiB": (peak - tree_bytes(args)) / MIB, "moved MiB": moved / MIB}


def ratios(name: str, results: dict[str, Row], limits: dict[str, float]) -> Iterator[Row]:
    """Each of our variants over `jax.jit`."""
    theirs = results[JIT]
    for by in (by for by in GRADIENTS if by in results):
        for column, limit in limits.items():
            if results[by].get(column) and theirs.get(column):
                ratio = results[by][column] / theirs[column]
                yield target(f"{name}, {by}: {column} over {JIT}'s", ratio, at_most=limit)


def steps(report: Report, plain: Step) -> Iterator[Row]:
    for name in report.options.recipes:
        each = {by: replace(plain, name=name, by=by).trainer for by in (JIT, *GRADIENTS)}
        report.table(name, table(results := race(each, report.options.rounds)))
        first = 1 / 5 if name == "encoder" else 1.25
        yield from ratios(
            name, results, {"working MiB": 1.05, "step ms": 1.05, "first step s": first}
        )
        yield same_loss(
            name, (row.get("third loss", math.nan) for row in results.values()), LOSS_TOLERANCE
        )


def budgets(report: Report, plain: Step) -> Iterator[Row]:
    length, least = plain.sizes.get("length", LENGTH), replace(plain, working_bytes="min")
    plans = {
        "no budget": plain,
        "min": least,
        "min, by jax.grad": replace(least, by="jax.grad"),
        "min, scanned": replace(least, name="scan+remat"),
        "min, longer": replace(least, sizes=plain.sizes | {"length": LONGER * length}),
    }
    found = {name: in_fresh_process(step.plan) for name, step in plans.items()}
    smallest = found["min"]["working MiB"] * MIB
    plans["tight"] = replace(plain, working_bytes=1.25 * smallest)
    plans["refused"] = replace(plain, working_bytes=0.5 * smallest)
    found |= {name: in_fresh_process(plans[name].plan) for name in ("tight", "refused")}
    report.table("plans", table(found))
    for name, limit in (("min, by jax.grad", 1.25), ("min, scanned", 1.25), ("min, longer", 4.5)):
        ratio = found[name]["working MiB"] * MIB / smallest
        yield target(f"{name}: working MiB over min's", ratio, at_most=limit)
    for name in ("min", "tight", "refused"):
        ratio = found[name]["compile s"] / found["no budget"]["compile s"]
        yield target(f"{name}: compile s over no budget's", ratio, at_most=2)
    for names in (["tight", "min", "min, by jax.grad"], ["min, scanned"]):
        each = {JIT: replace(plans[names[0]], by=JIT).trainer} | {
            n: plans[n].trainer for n in names
        }
        title = f"{plans[names[0]].name} within budgets"
        report.table(title, table(results := race(each, report.options.rounds)))
        yield same_loss(
            title, (row.get("third loss", math.nan) for row in results.values()), LOSS_TOLERANCE
        )


def depth(report: Report, plain: Step) -> Iterator[Row]:
    deep = replace(plain, sizes={"layers": DEEP} | plain.sizes)
    names = dict.fromkeys(
        ["plain", *(name for name in report.options.recipes if name != "encoder")]
    )
    found = {name: in_fresh_process(replace(deep, name=name).plan) for name in names}
    report.table(f"{deep.sizes['layers']} layers", table(found))
    if "accumulate" in found:
        ratio = found["accumulate"]["compile s"] / found["plain"]["compile s"]
        yield target("accumulate: compile s over plain's", ratio, at_most=1.5)


def card(report: Report, plain: Step) -> Iterator[Row]:
    for name in report.options.recipes:
        each = {by: replace(plain, name=name, by=by) for by in (JIT, *GRADIENTS)}
        found = {
            by: in_fresh_process(step.on_card, report.options.target) for by, step in each.items()
        }
        report.table(title := f"{name} on {report.options.target}", table(found))
        yield from ratios(title, found, {"working MiB": 1.05, "moved MiB": 1.05})


MEASURES = {measure.__name__: measure for measure in (steps, budgets, depth, card)}


def main(argv: list[str] | None = None) -> None:
    command = Command("benchmarks.recipes", __doc__)
    add = command.add_argument
    add(
        "recipes",
        nargs="*",
        default=RECIPES,
        help=f"encoder, or any of these joined by +: {', '.join(PARTS)}",
    )
    add("--measures", nargs="+", choices=MEASURES, default=["steps", "budgets", "depth"])
    command.add_sizes()
    add("--target", default="h100", help="for `card` (default: %(default)s)")
    command.add_rounds(5)
    options = command.parse_args(argv)
    for name in options.recipes:
        if name != "encoder" and not set(name.split("+")) <= set(PARTS):
            command.error(f"no recipe {name}: join any of {', '.join(PARTS)} with +")
    sizes = {*signature(encoder).parameters, *(() if "encoder" in options.recipes else SIZES)}
    for name in (name for name, _ in options.set if name not in sizes):
        command.error(f"--set {name}: choose from {', '.join(sorted(sizes))}")
    report, plain = Report(options), Step("plain", dict(options.set))
    report.table(
        "targets", [row for name in options.measures for row in MEASURES[name](report, plain)]
    )


if __name__ == "__main__":
    main()
