"""Many mlp steps in one call: `ag.sink` against a handwritten `lax.scan` under `jax.jit`.

The table's step is the whole call.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import anfgrad as ag
from benchmarks.command import Command, Report, positive, target
from benchmarks.measure import race
from benchmarks.variants import JaxTrainer, arguments, train_step
from benchmarks.workloads import mlp


def make_trainer(variant: str, steps: int) -> JaxTrainer:
    workload = mlp()
    step = train_step(workload.loss, (ag if variant == "sink" else jax).value_and_grad)

    def body(carry: Any, batch: Any) -> tuple[Any, jax.Array]:
        params, state, loss = step(*carry, batch)
        return (params, state), loss

    if variant == "sink":
        loop = partial(ag.sink, ag.compile(body))
    else:
        loop = jax.jit(partial(jax.lax.scan, body))

    def many_steps(params: Any, state: Any, batches: Any) -> tuple[Any, Any, jax.Array]:
        (params, state), losses = loop((params, state), batches)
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
    measured, _ = race(contenders, options.rounds)
    report.table("mlp", [{"variant": name} | measured[name].row() for name in contenders])
    ratio = measured["sink"].median / measured["scan"].median
    report.table("targets", [target("time of sink / scan", ratio, at_most=1.1)])


if __name__ == "__main__":
    main()
