"""A value's type is JAX's whole abstract value, or the state token."""

import math
from collections.abc import Hashable
from typing import Any, Protocol, cast

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from anfgrad.ir.memory_spaces import DEVICE, HOST, is_on_host


class Type(Hashable, Protocol):
    """What we read of a `jax.core.ShapedArray`. The token has only a shape, which is empty.

    JAX interns its abstract values, so types compare and hash by identity.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def ndim(self) -> int: ...
    @property
    def dtype(self) -> jnp.dtype: ...
    @property
    def weak_type(self) -> bool: ...
    @property
    def sharding(self) -> NamedSharding: ...
    def update(self, **changes: Any) -> "Type": ...
    def to_ct_aval(self) -> "Type": ...


class _TokenType:
    shape = ()

    def __repr__(self) -> str:
        return "token"


TOKEN = cast(Type, _TokenType())


def is_array(type: Type) -> bool:
    return isinstance(type, jax.core.ShapedArray)


def is_ref(type: Type) -> bool:
    return isinstance(type, jax.ref.AbstractRef)


def held_type(type: Type) -> Type:
    """The type of the array that a ref holds. Any other type is its own."""
    return cast(Type, getattr(type, "inner_aval", type))


def is_differentiable(type: Type) -> bool:
    return is_array(type) and jnp.issubdtype(type.dtype, jnp.inexact)


def is_distributed(type: Type) -> bool:
    """Whether the type itself says how its value is sharded over a mesh."""
    return is_array(type) and not (type.sharding.mesh.empty or type.sharding.mesh.are_all_axes_auto)


def size(type: Type) -> int:
    return math.prod(type.shape) if is_array(type) else 0


def nbytes(type: Type) -> int:
    """Those that it takes of a device's memory."""
    is_there = isinstance(type, jax.core.ShapedArray) and type.memory_space is not HOST
    return math.prod(type.shape) * type.dtype.itemsize if is_there else 0


def device_type(type: Type) -> Type:
    return type.update(memory_space=DEVICE) if is_array(type) and is_on_host(type) else type


def summing_dtype(type: Type) -> jnp.dtype:
    """A sum that the compiler adds is never narrower than float32."""
    is_narrow = jnp.issubdtype(type.dtype, jnp.floating) and type.dtype.itemsize < 4
    return jnp.dtype(jnp.float32) if is_narrow else type.dtype


def strong(type: Type) -> Type:
    return type.update(weak_type=False) if is_array(type) and type.weak_type else type


def interchangeable(a: Type, b: Type) -> bool:
    """Tracing has made every promotion explicit, so weakness matters only at a step's edges."""
    if a is b or not (is_array(a) and is_array(b)):
        return bool(a == b)
    if is_distributed(a) or is_distributed(b):
        return strong(a) is strong(b)
    return bool(a.shape == b.shape and a.dtype == b.dtype and is_on_host(a) == is_on_host(b))


def stacked(type: Type, length: int) -> Type:
    """The type of `length` such values along a new leading axis."""
    spec = type.sharding.spec
    sharding = type.sharding.update(spec=spec.update(partitions=(None, *spec)))
    return type.update(shape=(length, *type.shape), sharding=sharding)


def show(type: Type) -> str:
    if not isinstance(type, jax.core.ShapedArray):
        return str(type)
    return type.str_short(short_dtypes=True) + ("~" if type.weak_type else "")
