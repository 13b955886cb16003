"""Questions about JAX's shardings."""

import math

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding

from anfgrad.ir.graph import Atom
from anfgrad.ir.types import held_type, nbytes


def committed_sharding(array: object) -> Sharding | None:
    """Where an array is bound to be, or None if JAX may move it freely."""
    is_committed = not isinstance(array, jax.core.Tracer) and getattr(array, "committed", False)
    is_placed = is_committed or isinstance(array, jax.ShapeDtypeStruct)
    return getattr(array, "sharding", None) if is_placed else None


def device_count(sharding: Sharding | None) -> int:
    return getattr(sharding, "num_devices", 1)


def shard_bytes(atom: Atom, sharding: Sharding | None) -> int:
    type = held_type(atom.type)
    if not (nbytes(type) and isinstance(sharding, Sharding)):
        return nbytes(type)
    return math.prod(sharding.shard_shape(type.shape)) * type.dtype.itemsize


def on_mesh(sharding: Sharding | None, mesh: Mesh) -> NamedSharding | None:
    """The same sharding on `mesh`, if its own mesh differs in the types of its axes at most."""
    if not (isinstance(sharding, NamedSharding) and isinstance(theirs := sharding.mesh, Mesh)):
        return None
    is_alike = theirs is mesh or (
        theirs.axis_names == mesh.axis_names and np.array_equal(theirs.device_ids, mesh.device_ids)
    )
    return (
        NamedSharding(mesh, sharding.spec, memory_kind=sharding.memory_kind) if is_alike else None
    )


def constraint(sharding: Sharding | None, mesh: Mesh) -> NamedSharding | None:
    """A sharding that splits an array is the user's choice. A mere copy on each device is not."""
    found = on_mesh(sharding, mesh)
    return None if found is None or found.is_fully_replicated else NamedSharding(mesh, found.spec)
