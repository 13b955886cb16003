"""What state costs a small step: Parameters against flat leaves, and NNX against `nnx.jit`.

Every variant takes Adam steps on the same narrow network, so that the call itself is much of the
time. The first two update in place; neither NNX variant donates.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import anfgrad as ag
from benchmarks.command import Command, Report, positive, target
from benchmarks.measure import median_seconds

WIDTH = 32
ADAM = optax.adam(1e-3)
Step = Callable[[jax.Array], jax.Array]


def make_layers(count: int) -> nnx.List:
    rngs = nnx.Rngs(0)
    return nnx.List([nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(count)])


def weights_of(layers: nnx.List) -> list[tuple[jax.Array, jax.Array]]:
    return [(layer.kernel[...], layer.bias[...]) for layer in layers]


def loss(weights: Any, x: jax.Array) -> jax.Array:
    for kernel, bias in weights:
        x = jnp.tanh(x @ kernel + bias)
    return (x**2).mean()


def with_flat_leaves(layers: nnx.List) -> Step:
    leaves, structure = jax.tree.flatten((weights_of(layers), ADAM.init(weights_of(layers))))

    @partial(jax.jit, donate_argnums=0)
    def step(leaves: list[jax.Array], x: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        weights, state = structure.unflatten(leaves)
        value, grads = jax.value_and_grad(loss)(weights, x)
        updates, state = ADAM.update(grads, state)
        return jax.tree.leaves((optax.apply_updates(weights, updates), state)), value

    def run(x: jax.Array) -> jax.Array:
        nonlocal leaves
        leaves, value = step(leaves, x)
        return value

    return run


def with_parameters(layers: nnx.List) -> Step:
    weights = jax.tree.map(ag.Parameter, weights_of(layers))
    optimizer = ag.Optimizer(ADAM, weights)

    @ag.compile
    def step(x: jax.Array) -> jax.Array:
        value, grads = ag.value_and_grad(loss, None, weights=weights)(weights, x)
        optimizer.update(grads)
        return value

    return step


def with_nnx(layers: nnx.List, compile: Callable, value_and_grad: Callable) -> Step:
    @compile
    def step(layers: nnx.List, optimizer: nnx.Optimizer, x: jax.Array) -> jax.Array:
        value, grads = value_and_grad(lambda layers: loss(weights_of(layers), x))(layers)
        optimizer.update(layers, grads)
        return value

    return partial(step, layers, nnx.Optimizer(layers, ADAM, wrt=nnx.Param))


def main(argv: list[str] | None = None) -> None:
    command = Command("benchmarks.state", __doc__)
    command.add_rounds()
    command.add_argument("--layers", type=positive, default=10, help="(default: %(default)s)")
    options = command.parse_args(argv)
    report = Report(options)

    makers: dict[str, Callable[[nnx.List], Step]] = {
        "jax.jit": with_flat_leaves,
        "Parameters": with_parameters,
        "nnx.jit": partial(with_nnx, compile=nnx.jit, value_and_grad=nnx.value_and_grad),
        "NNX": partial(with_nnx, compile=ag.compile, value_and_grad=ag.value_and_grad),
    }
    x = jax.random.normal(jax.random.key(1), (8, WIDTH))
    calls = {name: partial(make(make_layers(options.layers)), x) for name, make in makers.items()}
    third_losses = [[call() for _ in range(3)][-1] for call in calls.values()]
    np.testing.assert_allclose(third_losses, third_losses[0], rtol=1e-3)
    seconds = median_seconds(calls, options.rounds)
    report.table("times", [{"variant": name, "ms": 1e3 * s} for name, s in seconds.items()])
    targets = [
        target(f"time of {ours} / {theirs}", seconds[ours] / seconds[theirs], at_most=bound)
        for ours, theirs, bound in (("Parameters", "jax.jit", 1.25), ("NNX", "nnx.jit", 0.5))
    ]
    report.table("targets", targets)


if __name__ == "__main__":
    main()
