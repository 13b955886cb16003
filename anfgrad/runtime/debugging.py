"""Honours `jax_debug_nans` and `jax_debug_infs`, for a step as a whole."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array

from anfgrad.backend_xla.schedule import Schedule
from anfgrad.ir.memory_spaces import copied
from anfgrad.ir.source import here
from anfgrad.ir.types import is_differentiable


def is_debugging() -> bool:
    return jax.debug_nans.value or jax.debug_infs.value  # type: ignore[no-any-return]


def run_checked(
    schedule: Schedule, arrays: Sequence[Array], hunt: Callable[[Sequence[Array]], object]
) -> Sequence[Array]:
    """As under `jax.jit`, only the results are checked, and no argument is overwritten.

    If one holds a NaN, `hunt` runs the step again to name the operation that made it.
    """
    wanted = {"nan": (jax.debug_nans.value, np.isnan), "inf": (jax.debug_infs.value, np.isinf)}
    with jax.debug_nans(False), jax.debug_infs(False):
        donated = set(schedule.donated)
        results = schedule([copied(x) if i in donated else x for i, x in enumerate(arrays)])
        floats = [x for x in results if is_differentiable(jax.typeof(x))]
        shards = [np.asarray(shard.data) for x in floats for shard in x.addressable_shards]
        for name, (is_checked, test) in wanted.items():
            if is_checked and any(test(shard).any() for shard in shards):
                if name == "nan":
                    hunt(arrays)
                raise FloatingPointError(
                    f"{here()}: invalid value ({name}) in a result of this call. "
                    "Call it under jax.disable_jit() to see which operation makes it."
                )
    return results
