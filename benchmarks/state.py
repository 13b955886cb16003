"""What state costs a small step: Parameters against flat leaves, and NNX against Flax's own calls.

  jax.jit             on flat leaves, which is the least that a call can cost
  Parameters          anfgrad, on Parameters and an ag.Optimizer
  nnx.jit             on NNX objects, which it walks in every call
  nnx.cached_partial  the same, with the walk cached
  nnx.jit_partial     the same, with the objects flattened once, where Flax has it
  nnx.split once      jax.jit on the leaves of the objects' state; the objects are left out of date
  NNX                 anfgrad, on NNX objects

Every variant takes Adam steps on the same narrow network, so that the call itself is much of the
time. All donate, or update in place.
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
from benchmarks.command import Command, Report, Row, positive, target
from benchmarks.measure import median_seconds
from benchmarks.variants import DONATED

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


def on_leaves(step: Callable[..., Any], leaves: list[jax.Array]) -> Step:
    step = jax.jit(step, donate_argnums=0)

    def run(x: jax.Array) -> jax.Array:
        nonlocal leaves
        leaves, value = step(leaves, x)
        return value

    return run


def with_flat_leaves(layers: nnx.List) -> Step:
    leaves, structure = jax.tree.flatten((weights_of(layers), ADAM.init(weights_of(layers))))

    def step(leaves: list[jax.Array], x: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        weights, state = structure.unflatten(leaves)
        value, grads = jax.value_and_grad(loss)(weights, x)
        updates, state = ADAM.update(grads, state)
        return jax.tree.leaves((optax.apply_updates(weights, updates), state)), value

    return on_leaves(step, leaves)


def with_parameters(layers: nnx.List) -> Step:
    weights = jax.tree.map(ag.Parameter, weights_of(layers))
    optimizer = ag.Optimizer(ADAM, weights)

    @ag.compile
    def step(x: jax.Array) -> jax.Array:
        value, grads = ag.value_and_grad(loss, None, weights=weights)(weights, x)
        optimizer.update(grads)
        return value

    return step


def nnx_step(value_and_grad: Callable) -> Callable[..., jax.Array]:
    def step(layers: nnx.List, optimizer: nnx.Optimizer, x: jax.Array) -> jax.Array:
        value, grads = value_and_grad(lambda layers: loss(weights_of(layers), x))(layers)
        optimizer.update(layers, grads)
        return value

    return step


def objects(layers: nnx.List) -> tuple[nnx.List, nnx.Optimizer]:
    return layers, nnx.Optimizer(layers, ADAM, wrt=nnx.Param)


def with_nnx_jit(layers: nnx.List, bind: Callable[..., Step] = partial) -> Step:
    return bind(nnx.jit(nnx_step(nnx.value_and_grad), donate_argnums=DONATED), *objects(layers))


def with_jit_partial(layers: nnx.List) -> Step:
    # The bound arguments are flattened into one, which is the first.
    step = nnx_step(nnx.value_and_grad)
    return nnx.jit_partial(step, *objects(layers), donate_argnums=0, graph=False)


def with_one_split(layers: nnx.List) -> Step:
    graph, state = nnx.split(objects(layers))
    leaves, structure = jax.tree.flatten(state)

    def step(leaves: list[jax.Array], x: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        merged = nnx.merge(graph, structure.unflatten(leaves))
        value = nnx_step(nnx.value_and_grad)(*merged, x)
        return jax.tree.leaves(nnx.state(merged)), value

    return on_leaves(step, leaves)


def with_anfgrad_on_nnx(layers: nnx.List) -> Step:
    step = ag.compile(nnx_step(ag.value_and_grad), donate_argnums=DONATED)
    return partial(step, *objects(layers))


# These keep the objects up to date, as anfgrad does.
ON_OBJECTS: dict[str, Callable[[nnx.List], Step]] = {
    "nnx.jit": with_nnx_jit,
    "nnx.cached_partial": partial(with_nnx_jit, bind=nnx.cached_partial),
} | ({"nnx.jit_partial": with_jit_partial} if hasattr(nnx, "jit_partial") else {})
VARIANTS = {
    "jax.jit": with_flat_leaves,
    "Parameters": with_parameters,
    **ON_OBJECTS,
    "nnx.split once": with_one_split,
    "NNX": with_anfgrad_on_nnx,
}


def comparison(seconds: dict[str, float]) -> list[Row]:
    def fastest(*names: str) -> str:
        return min(names, key=seconds.__getitem__)

    pairs = [
        ("Parameters", "plain", "jax.jit"),
        ("NNX", "plain", "nnx.jit"),
        ("NNX", "best on objects", fastest(*ON_OBJECTS)),
        ("NNX", "best", fastest(*ON_OBJECTS, "nnx.split once")),
    ]
    return [
        {
            "variant": ours,
            "against": kind,
            "rival": rival,
            "time / rival": seconds[ours] / seconds[rival],
        }
        for ours, kind, rival in pairs
    ]


def main(argv: list[str] | None = None) -> None:
    command = Command("benchmarks.state", __doc__)
    command.add_rounds()
    command.add_argument("--layers", type=positive, default=10, help="(default: %(default)s)")
    options = command.parse_args(argv)
    report = Report(options)

    x = jax.random.normal(jax.random.key(1), (8, WIDTH))
    calls = {name: partial(make(make_layers(options.layers)), x) for name, make in VARIANTS.items()}
    third_losses = [[call() for _ in range(3)][-1] for call in calls.values()]
    np.testing.assert_allclose(third_losses, third_losses[0], rtol=1e-3)
    seconds = median_seconds(calls, options.rounds)
    report.table("times", [{"variant": name, "ms": 1e3 * s} for name, s in seconds.items()])
    report.table("ratios", comparison(seconds))
    targets = [
        target(f"time of {ours} / {theirs}", seconds[ours] / seconds[theirs], at_most=bound)
        for ours, theirs, bound in (("Parameters", "jax.jit", 1.25), ("NNX", "nnx.jit", 0.5))
    ]
    report.table("targets", targets)


if __name__ == "__main__":
    main()
