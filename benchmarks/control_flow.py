"""Python control flow against handwritten lax, and loop gradients against Equinox's.

Both loop gradients keep the same number of checkpoints, and learn the trip count at run time.
Memory is the growth of resident memory in a call, in a fresh process, and is held to the
checkpoints' own size. These functions have no state to donate.
"""

from collections.abc import Callable
from functools import partial

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import anfgrad as ag
from anfgrad.ad.while_loop import CHECKPOINTS
from benchmarks.command import Command, Report, Row, positive, target
from benchmarks.measure import in_fresh_process, mebibytes, median_seconds, resident_growth


def relax(x: jax.Array, w: jax.Array) -> jax.Array:
    return x + 1e-3 * jnp.tanh(w - x)


def python_if(x: jax.Array, w: jax.Array) -> jax.Array:
    for _ in range(8):
        x = jnp.tanh(x @ w) if x.sum() > 0 else jnp.sin(x @ w.T)
    return x


def lax_if(x: jax.Array, w: jax.Array) -> jax.Array:
    for _ in range(8):
        x = lax.cond(x.sum() > 0, lambda x: jnp.tanh(x @ w), lambda x: jnp.sin(x @ w.T), x)
    return x


def python_while(w: jax.Array, trips: jax.Array) -> jax.Array:
    x, trip = jnp.zeros_like(w), 0
    while trip < trips:
        x, trip = relax(x, w), trip + 1
    return x.sum()


def lax_while(w: jax.Array, trips: jax.Array, loop: Callable = lax.while_loop) -> jax.Array:
    start = jnp.zeros_like(w), 0
    return loop(lambda c: c[1] < trips, lambda c: (relax(c[0], w), c[1] + 1), start)[0].sum()


def gradient(variant: str) -> Callable[[jax.Array, jax.Array], jax.Array]:
    if variant == "anfgrad":
        return ag.compile(ag.grad(python_while))
    checkpointed = partial(eqxi.while_loop, kind="checkpointed", checkpoints=CHECKPOINTS)
    return jax.jit(jax.grad(partial(lax_while, loop=checkpointed)))


def weights(floats: int) -> jax.Array:
    return jax.random.normal(jax.random.key(1), (floats,))


def gradient_mib(floats: int, trips: int) -> float | None:
    function, w = gradient("anfgrad"), weights(floats)
    # Compiled on one trip, so that memory which a long call takes and keeps is counted too.
    jax.block_until_ready(function(w, jnp.int32(1)))
    return mebibytes(resident_growth(partial(function, w, jnp.int32(trips))))


def memory_target(mib: float, floats: int) -> Row:
    """However many trips there are. Resident memory moves by a few MiB between processes."""
    checkpoints = CHECKPOINTS * 4 * floats / 2**20
    return target("MiB for the gradient at 10x the trips", mib, at_most=checkpoints + 8)


def main(argv: list[str] | None = None) -> None:
    command = Command("benchmarks.control_flow", __doc__)
    command.add_rounds()
    command.add_argument("--trips", type=positive, default=10_000, help="(default: %(default)s)")
    command.add_argument("--floats", type=positive, default=4096, help="(default: %(default)s)")
    options = command.parse_args(argv)
    report = Report(options)

    square = jax.random.normal(jax.random.key(0), (256, 256)) / 16
    w = weights(options.floats)
    trips, more_trips = jnp.int32(options.trips), jnp.int32(10 * options.trips)
    ours, equinox = gradient("anfgrad"), gradient("equinox")
    pairs = {
        "if": (ag.compile(python_if), jax.jit(lax_if), (square, square)),
        "while": (ag.compile(python_while), jax.jit(lax_while), (w, trips)),
        "gradient": (ours, equinox, (w, trips)),
    }
    seconds = {}
    for name, (converted, baseline, args) in pairs.items():
        np.testing.assert_allclose(converted(*args), baseline(*args), rtol=1e-3, atol=1e-4)
        calls = {name: partial(converted, *args), f"{name} baseline": partial(baseline, *args)}
        if converted is ours:
            calls["gradient, 10x the trips"] = partial(ours, w, more_trips)
        seconds |= median_seconds(calls, options.rounds)
    report.table("times", [{"case": n, "ms": 1e3 * s} for n, s in sorted(seconds.items())])

    def against_baseline(name: str) -> float:
        return seconds[name] / seconds[f"{name} baseline"]

    growth = seconds["gradient, 10x the trips"] / seconds["gradient"]
    targets = [
        target("time of if / lax.cond", against_baseline("if"), at_most=1.05),
        target("time of while / lax.while_loop", against_baseline("while"), at_most=1.05),
        target("time of gradient / Equinox", against_baseline("gradient"), at_most=1.1),
        target("time of gradient at 10x the trips", growth, at_most=15),
    ]
    if (mib := in_fresh_process(gradient_mib, options.floats, 10 * options.trips)) is not None:
        targets.append(memory_target(mib, options.floats))
    report.table("targets", targets)


if __name__ == "__main__":
    main()
