"""A stream of random keys whose position is held in a Parameter."""

import jax

from anfgrad.tracer.guards.read_hooks import with_attribute
from anfgrad.tracer.parameter import Parameter, transaction


class Rng:
    """Gives a new key at each `next()`, inside and outside compiled functions."""

    def __init__(self, seed: int) -> None:
        key = jax.random.key(seed)
        self._impl = jax.random.key_impl(key)
        self.state = Parameter(jax.random.key_data(key), "rng")  # Plain integers can be saved.

    def next(self) -> jax.Array:
        with_attribute(self, "state", read=True, whole=False)  # It may be rebound between steps.
        with transaction([self.state]):
            rest, key = jax.random.split(
                jax.random.wrap_key_data(self.state.value, impl=self._impl)
            )
            self.state.assign(jax.random.key_data(rest))
        return key
