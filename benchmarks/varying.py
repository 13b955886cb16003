"""Batches whose sizes vary, with `ag.Pad(..., mask=None)` and no change to the model.

`steps` times a step that all but fills its bucket, beside the same bucket masked by hand, under
anfgrad and under `jax.jit`. `run` trains a Llama on random lengths from 16 to 512, beside
`jax.jit`, which compiles for each. Its time includes compiling. Every step donates its state.
"""

import logging
import time
from collections.abc import Callable
from functools import partial
from inspect import signature
from logging.handlers import BufferingHandler
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import anfgrad as ag
from benchmarks.command import Command, Report, positive, same_loss, target
from benchmarks.llama_recipes import SIZES
from benchmarks.measure import Row, in_fresh_process, median_seconds
from benchmarks.varying_models import MODELS, Model, llama

OURS, BY_HAND, JIT = "anfgrad", "anfgrad, by hand", "jax.jit"
SHORTEST, LONGEST = 16, 512
# Rounding in bfloat16 differs with the fusions, and builds up over the run.
LOSS_TOLERANCE = 2e-2


def pads(model: Model, *, by_hand: bool = False) -> list[ag.Pad]:
    return [ag.Pad({"batch": x}, mask=name if by_hand else None) for name, x in model.axes.items()]


def compiled(model: Model, variant: str) -> Callable[..., Any]:
    if variant == JIT:
        return jax.jit(model.step_with(jax.value_and_grad), donate_argnums=0)
    step, pad = model.step_with(ag.value_and_grad), pads(model, by_hand=variant == BY_HAND)
    return ag.compile(step, pad=pad, donate_argnums=0)


def stepper(step: Callable[..., Any], state: Any, *args: Any, **masks: Any) -> Callable[[], Any]:
    state = jax.tree.map(jnp.copy, state)

    def run() -> jax.Array:
        nonlocal state
        state, loss = step(state, *args, **masks)
        return loss

    return run


def time_steps(name: str, sizes: dict[str, int], rounds: int) -> Row:
    own = signature(MODELS[name]).parameters.keys() | (SIZES if name == "llama" else ())
    model = MODELS[name](**{key: n for key, n in sizes.items() if key in own})
    batch = model.batch(np.random.default_rng(0), sizes.get("size", model.size) - 1)
    calls = {each: stepper(compiled(model, each), model.state, batch) for each in (OURS, BY_HAND)}
    pad = ag.compile(lambda batch, **masks: (batch, masks), pad=pads(model, by_hand=True))
    padded, masks = pad(batch)
    calls[JIT] = stepper(compiled(model, JIT), model.state, padded, **masks)
    seconds = median_seconds(calls, rounds)
    row = {"model": name} | {f"{variant} ms": 1000 * each for variant, each in seconds.items()}
    return row | {"time / best by hand": seconds[OURS] / min(seconds[BY_HAND], seconds[JIT])}


def whole_run(variant: str, batches: int, sizes: dict[str, int]) -> Row:
    longest = sizes.get("size", LONGEST)
    model = llama(**{name: n for name, n in sizes.items() if name != "size"})
    rng, shared, state = np.random.default_rng(0), compiled(model, variant), model.state
    lengths = rng.integers(min(SHORTEST, longest // 2), longest + 1, batches).tolist()
    # Each compilation after the first logs its reason.
    log, logger = BufferingHandler(batches + 1), logging.getLogger("anfgrad")
    logger.addHandler(log)
    logger.setLevel(logging.INFO)
    data, start = [model.batch(rng, length) for length in lengths], time.perf_counter()
    steps = {n: compiled(model, JIT) if variant == JIT else shared for n in lengths}
    for i, (length, tokens) in enumerate(zip(lengths, data, strict=True)):
        state, loss = steps[length](state, tokens)
        # With an executable for every length, Linux runs out of memory maps and the process dies.
        if variant == JIT and length not in lengths[i + 1 :]:
            steps.pop(length).clear_cache()
    row = {"variant": variant, "last loss": float(loss), "seconds": time.perf_counter() - start}
    logger.removeHandler(log)
    logger.setLevel(logging.NOTSET)
    return row | {"compilations": len(set(lengths)) if variant == JIT else 1 + len(log.buffer)}


def main(argv: list[str] | None = None) -> None:
    command = Command("benchmarks.varying", __doc__)
    command.add_argument(
        "--measures", nargs="+", choices=["steps", "run"], default=["steps", "run"]
    )
    command.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    command.add_argument("--batches", type=positive, default=200, help="in the run (default: 200)")
    command.add_rounds()
    command.add_sizes()
    options = command.parse_args(argv)
    report, sizes, targets = Report(options), dict(options.set), []
    if "steps" in options.measures:
        each = (partial(time_steps, name, sizes, options.rounds) for name in options.models)
        report.table("steps", rows := list(map(in_fresh_process, each)))
        for row in rows:
            label = f"{row['model']}: step time / by hand"
            targets.append(target(label, row["time / best by hand"], at_most=1.1))
    if "run" in options.measures:
        ours, jit = (in_fresh_process(whole_run, x, options.batches, sizes) for x in (OURS, JIT))
        report.table("run", [ours, jit])
        targets += [
            target("run: compilations", ours["compilations"], at_most=8),
            target("run: speed / jax.jit", jit["seconds"] / ours["seconds"], at_least=10),
            same_loss("run", [ours["last loss"], jit["last loss"]], LOSS_TOLERANCE),
        ]
    report.table("targets", targets)


if __name__ == "__main__":
    main()
