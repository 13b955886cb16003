"""The JAX state around a call that decides what tracing it would give."""

from collections.abc import Hashable

import jax
from jax.extend.core import find_top_trace

with jax.core.eval_context():
    _NOT_TRACING = find_top_trace(())

_SETTINGS = (
    jax.enable_x64,
    jax.default_matmul_precision,
    jax.default_device,
    jax.default_prng_impl,
    jax.threefry_partitionable,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
)


def is_tracing() -> bool:
    """Whether any transform, ours or JAX's, is running the current code."""
    return find_top_trace(()) is not _NOT_TRACING


def named_settings() -> dict[str, object]:
    return {"mesh": jax.sharding.get_abstract_mesh(), **{s.name: s.value for s in _SETTINGS}}


def settings() -> Hashable:
    return (jax.sharding.get_abstract_mesh(), *[setting.value for setting in _SETTINGS])
