"""Fit a predator-prey model to noisy observations, through an adaptive-step ODE solver.

The solver is a plain Python loop. How many steps it takes depends on the parameters, and nothing
bounds that number beforehand.

python examples/fit_ode.py [--steps 500]
"""

import argparse

import jax
import jax.numpy as jnp
import optax

import anfgrad as ag

NAMES = ("growth", "predation", "death", "conversion")
TRUE_RATES = (1.5, 1.0, 3.0, 1.0)
FIRST_GUESS = (1.0, 0.7, 2.0, 0.7)
START = (2.0, 1.0)
INTERVAL, OBSERVATIONS, NOISE = 0.25, 12, 0.02
TOLERANCE = 1e-4

optimizer = optax.adam(0.03)


def slope(rates: jax.Array, y: jax.Array) -> jax.Array:
    growth, predation, death, conversion = rates
    prey, predators = y
    return y * jnp.array([growth - predation * predators, conversion * prey - death])


def advance(rates: jax.Array, y: jax.Array, duration: float) -> jax.Array:
    """The Bogacki-Shampine method: third order, with a second-order estimate of its error."""
    left, step = duration, 0.1
    while left > 0:
        step = min(step, left)
        k1 = slope(rates, y)
        k2 = slope(rates, y + step / 2 * k1)
        k3 = slope(rates, y + 3 * step / 4 * k2)
        proposal = y + step * (2 * k1 + 3 * k2 + 4 * k3) / 9
        difference = step * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * slope(rates, proposal)) / 72
        # The choice of step is no part of the model, so it gets no gradient.
        error = jax.lax.stop_gradient(jnp.max(jnp.abs(difference))) / TOLERANCE
        if error <= 1:
            y, left = proposal, left - step
        step *= jnp.clip(0.9 * error ** (-1 / 3), 0.2, 5.0)
    return y


def trajectory(rates: jax.Array) -> jax.Array:
    def observe(y: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        y = advance(rates, y, INTERVAL)
        return y, y

    return jax.lax.scan(observe, jnp.array(START), length=OBSERVATIONS)[1]


def misfit(log_rates: jax.Array, observed: jax.Array) -> jax.Array:
    return jnp.mean((trajectory(jnp.exp(log_rates)) - observed) ** 2)


@ag.compile
def train_step(
    log_rates: jax.Array, state: optax.OptState, observed: jax.Array
) -> tuple[jax.Array, optax.OptState, jax.Array]:
    loss, gradient = ag.value_and_grad(misfit)(log_rates, observed)
    updates, state = optimizer.update(gradient, state)
    return optax.apply_updates(log_rates, updates), state, loss


def fit(steps: int) -> jax.Array:
    exact = ag.compile(trajectory)(jnp.array(TRUE_RATES))
    observed = exact + NOISE * jax.random.normal(jax.random.key(0), exact.shape)
    log_rates = jnp.log(jnp.array(FIRST_GUESS))
    state = optimizer.init(log_rates)
    for step in range(steps):
        log_rates, state, loss = train_step(log_rates, state, observed)
        if step % 50 == 0 or step == steps - 1:
            print(f"step {step:4d}  loss {loss:.5f}")
    return jnp.exp(log_rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=500, help="(default: %(default)s)")
    for name, fitted, true in zip(NAMES, fit(parser.parse_args().steps), TRUE_RATES):
        print(f"{name:>10}  fitted {fitted:.3f}  true {true:.3f}")


if __name__ == "__main__":
    main()
