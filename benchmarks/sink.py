"""Many mlp steps in one call: `ag.sink` against a handwritten `lax.scan` under `jax.jit`.

Both donate the weights and the optimizer state. The table's step is the whole call.
"""

import sys
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import anfgrad as ag
from benchmarks.command import Command, Report, positive, same_loss, target
from benchmarks.measure import race, table
from benchmarks.variants import DONATED, JaxTrainer, arguments, train_step
from benchmarks.workloads import mlp


def make_trainer(variant: str, steps: int) -> JaxTrainer:
    workload = mlp()
    compile, loop = (ag.compile, ag.sink) if variant == "sink" else (jax.jit, jax.lax.scan)
    step = train_step(workload.loss, (ag if variant == "sink" else jax).value_and_grad)

    def body(carry: Any, batch: Any) -> tuple[Any, jax.Array]:
        params, state, loss = step(*carry, batch)
        return (params, state), loss

    @partial(compile, donate_argnums=DONATED)
    def many_steps(params: Any, state: Any, batches: Any) -> tuple[Any, Any, jax.Array]:
        (params, state), losses = loop(body, (params, state), batches)
        return params, state, losses[-1]

    params, state, batch = arguments(workload)
    batches = jax.tree.map(lambda x: jnp.repeat(x[None], steps, axis=0), batch)
    return JaxTrainer(many_steps, (params, state, batches))


def main(argv: list[str] | None = None) -> None:
    command = Command("benchmarks.sink", __doc__)
    command.add_rounds()
    command.add_argument(
        "--steps", type=positive, default=1000, help="in each call (default: %(default)s)"
    )
    options = command.parse_args(argv)
    report = Report(options)
    contenders = {name: partial(make_trainer, name, options.steps) for name in ("sink", "scan")}
    measured = race(contenders, options.rounds)
    report.table("mlp", table(measured))
    if report.has_failures():
        sys.exit(1)
    ratio = measured["sink"]["step ms"] / measured["scan"]["step ms"]
    # Rounding builds up over thousands of steps.
    alike = same_loss("mlp", (row["third loss"] for row in measured.values()), tolerance=1e-2)
    report.table("targets", [target("time of sink / scan", ratio, at_most=1.1), alike])


if __name__ == "__main__":
    main()
