"""Arrays in the host's memory. JAX marks them both in their types and in their shardings."""

import functools
from typing import Any

import jax
from jax import Array
from jax.sharding import Sharding

HOST, DEVICE = jax.memory.Space.Host, jax.memory.Space.Device
_KINDS: dict[object, str] = {HOST: "pinned_host", DEVICE: "device"}


def is_on_host(placed: object) -> bool:
    """Of a type or a sharding."""
    kind = getattr(placed, "memory_kind", None) or ""
    return kind.endswith("host") or getattr(placed, "memory_space", None) is HOST


def is_host_array(array: object) -> bool:
    return is_on_host(getattr(array, "sharding", None))


@functools.lru_cache(maxsize=4096)
def in_space(sharding: Sharding, space: object) -> Sharding:
    is_there = is_on_host(sharding) == (space is HOST)
    return sharding if is_there else sharding.with_memory_kind(_KINDS[space])


def moved(array: Array, space: object) -> Array:
    """Starts the copy, and does not wait for it."""
    return jax.device_put(array, in_space(array.sharding, space))  # type: ignore[no-any-return]


def on_device(value: Any) -> Any:
    """Any value but an array on the host is as it was."""
    if isinstance(value, jax.core.Tracer):
        return jax.device_put(value, DEVICE) if is_on_host(jax.typeof(value)) else value
    return moved(value, DEVICE) if isinstance(value, Array) and is_host_array(value) else value


def copied(array: Array) -> Array:
    """A buffer of its own, in the same memory."""
    if is_host_array(array):  # A computation on it would need a kernel for the host.
        return jax.device_put(array, array.sharding, may_alias=False)  # type: ignore[no-any-return]
    return jax.numpy.copy(array)
