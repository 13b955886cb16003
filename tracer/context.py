"""The JAX state around a call that decides what tracing it would give."""

import contextlib
import contextvars
from collections.abc import Hashable, Iterator

import jax

_SETTINGS = (
    jax.enable_x64,
    jax.default_matmul_precision,
    jax.default_device,
    jax.default_prng_impl,
    jax.threefry_partitionable,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
)


_is_capturing = contextvars.ContextVar("is_capturing", default=False)


def is_capturing() -> bool:
    """Whether one of our transforms is running the current code, even if JAX evaluates it now."""
    return _is_capturing.get()


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    token = _is_capturing.set(True)
    try:
        yield
    finally:
        _is_capturing.reset(token)


def named_settings() -> dict[str, object]:
    return {"mesh": jax.sharding.get_abstract_mesh(), **{s.name: s.value for s in _SETTINGS}}


def settings() -> Hashable:
    return (jax.sharding.get_abstract_mesh(), *[setting.value for setting in _SETTINGS])
