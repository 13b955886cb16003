"""An optax transform whose state is held in Parameters."""

from typing import Any

import jax
import jax.numpy as jnp

from anfgrad.ir.errors import CompileError, refuse
from anfgrad.ir.memory_spaces import on_device
from anfgrad.ir.source import here
from anfgrad.ir.types import is_differentiable
from anfgrad.tracer.guards.read_hooks import with_attribute
from anfgrad.tracer.parameter import Parameter, parameters_of, transaction


class Optimizer:
    """Updates `weights`, a pytree of Parameters, in place. `state` is optax's, as Parameters."""

    def __init__(self, transform: Any, weights: Any) -> None:
        if not hasattr(transform, "init"):
            refuse(
                f"ag.Optimizer takes an optax transform, not a {type(transform).__name__}.",
                "Call it as ag.Optimizer(optax.adam(1e-3), weights).",
            )
        parameters_of(weights)
        self.transform, self.weights = transform, weights
        # A tied weight has its whole gradient at each of its places, and is updated at the first.
        skipped = {p for p in jax.tree.leaves(weights) if not is_differentiable(p.type)}

        def once(parameter: Parameter) -> Parameter | None:
            if parameter in skipped:
                return None
            skipped.add(parameter)
            return parameter

        self._trained = jax.tree.map(once, weights)
        self.state = jax.tree.map_with_path(
            lambda path, value: Parameter(value, f"optimizer{jax.tree_util.keystr(path)}"),
            transform.init(_values(self._trained)),
        )

    def update(self, grads: Any, **extra: Any) -> None:
        """One step, from gradients shaped like `weights`. `extra` goes to the transform."""
        import optax  # It is slow to import, and whoever gets here has done so already.

        for name in ("transform", "state"):  # Either may be rebound between steps.
            with_attribute(self, name, read=True, whole=False)
        grads = self._of_trained(grads)
        with transaction(jax.tree.leaves((self._trained, self.state))):
            values = _values(self._trained)
            updates, state = self.transform.update(grads, _values(self.state), values, **extra)
            new = optax.apply_updates(values, updates), state
            jax.tree.map(_store, (self._trained, self.state), new)

    def _of_trained(self, grads: Any) -> Any:
        def checked(parameter: Parameter | None, gradient: Any) -> Any:
            if parameter is None:
                return None
            if getattr(gradient, "shape", ()) != parameter.shape or gradient is None:
                found = getattr(gradient, "shape", type(gradient).__name__)
                raise ValueError(f"{parameter!r} has a gradient of {found}")
            return gradient

        try:
            return jax.tree.map(checked, self._trained, grads, is_leaf=lambda x: x is None)
        except ValueError as error:
            raise CompileError(
                f"the gradients do not match the optimizer's weights: {error}.",
                "Take them with ag.grad(fn, argnums=None, weights=optimizer.weights).",
                here(),
            ) from None


def _values(parameters: Any) -> Any:
    return jax.tree.map(lambda parameter: on_device(parameter.value), parameters)


def _store(parameter: Parameter, value: Any) -> None:
    """Optax's state may come back wider than it began, as when float32 meets bfloat16."""
    value = jnp.asarray(value)
    for kind in (jnp.inexact, jnp.complexfloating):
        if jnp.issubdtype(value.dtype, kind) and not jnp.issubdtype(parameter.dtype, kind):
            refuse(
                f"the transform gives {value.dtype} for {parameter!r}, which cannot hold it.",
                "Start that state with its final dtype in the transform's `init`, as in 0.0.",
            )
    parameter.assign(jnp.asarray(value, parameter.dtype))
