"""Brings a call's arrays to where its program expects them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, Sharding, make_single_device_sharding

from anfgrad.backend_xla.absent import device_for, is_absent
from anfgrad.backend_xla.boundary import Boundary
from anfgrad.backend_xla.shardings import device_count, on_mesh
from anfgrad.backend_xla.targets import target_of
from anfgrad.ir import ops
from anfgrad.ir.errors import CompileError, refuse
from anfgrad.ir.graph import Graph
from anfgrad.ir.jax_compat import SHARD_MAP
from anfgrad.ir.source import here, where
from anfgrad.ir.target import Target
from anfgrad.ir.types import Type
from anfgrad.parallel import Parallel
from anfgrad.runtime.mesh_arguments import is_global


def on_target(boundary: Boundary, target: Target, parallel: Parallel | None) -> Boundary:
    """The boundary of a step that is compiled for `target`, wherever its inputs are now."""
    device = parallel.mesh.devices.flat[0] if parallel else boundary.device()
    if (found := target_of(device).name) == target.name:
        return boundary
    shardings = (*boundary.in_shardings, *boundary.out_shardings)
    if parallel or any(device_count(sharding) > 1 for sharding in shardings):
        refuse(
            f"the target is {target.name}, but the mesh is of {found} devices.",
            f'Make the mesh from ag.target_devices("{target.name}", count), or leave `target` out.',
        )
    there = make_single_device_sharding(device_for(target))
    outs = [sharding and there for sharding in boundary.out_shardings]
    return dataclasses.replace(boundary, out_shardings=outs, moved_to=there)


def check_named_meshes(graph: Graph, boundary: Boundary) -> None:
    """A step is planned for where its inputs are, so one must be on any absent mesh it names."""
    if boundary.moved_to is None and is_absent(boundary.device()):
        return
    named: list[tuple[Any, str | None]] = []
    if not jax.sharding.get_abstract_mesh().empty:
        named.append((jax.sharding.get_mesh(), here()))
    for node in (node for inner in graph.walk() for node in inner.nodes):
        if isinstance(node.op, ops.Prim) and node.op.name in ("sharding_constraint", SHARD_MAP):
            params = node.op.params
            mesh = getattr(params.get("sharding"), "mesh", params.get("mesh"))
            named.append((mesh, where(node.source) or here()))
    for mesh, line in named:
        if isinstance(mesh, Mesh) and not mesh.empty and is_absent(mesh.devices.flat[0]):
            raise CompileError(
                "the step uses a mesh of devices that are not here, but no argument is on it.",
                "Give its arguments' shapes a `sharding` on that mesh, or give `in_shardings`.",
                line,
            )


def placed(array: Any, sharding: Sharding | None, is_kept: bool) -> Any:
    """JAX may borrow a NumPy array's memory, so one that outlives the call is copied first."""
    return jax.device_put(
        array.copy() if is_kept and isinstance(array, np.ndarray) else array, sharding
    )


def placed_on_mesh(
    array: Any, type: Type, sharding: NamedSharding, batch_axis: int | None, is_kept: bool
) -> Any:
    if batch_axis is None or sharding.is_fully_addressable or is_global(array):
        # Where several processes give a value of their own, JAX checks that it is the same.
        return placed(array, sharding, is_kept)
    slices = sharding.addressable_devices_indices_map(type.shape).values()
    starts = {index[batch_axis].start for index in slices}  # type: ignore[index]
    rows = len(starts) * sharding.shard_shape(type.shape)[batch_axis]
    if rows == array.shape[batch_axis]:
        return jax.make_array_from_process_local_data(sharding, array, type.shape)
    # This process's devices need other processes' examples too, as under tensor parallelism.
    whole = multihost_utils.process_allgather(
        np.moveaxis(np.asarray(array), batch_axis, 0), tiled=True
    )
    whole = np.moveaxis(whole, 0, batch_axis)
    return jax.make_array_from_callback(type.shape, sharding, whole.__getitem__)


def relabelled(arrays: Sequence[Any], mesh: Mesh) -> list[Any]:
    """The same buffers, on a mesh that differs only in the types of its axes."""
    return jax.device_put(list(arrays), [on_mesh(x.sharding, mesh) for x in arrays])  # type: ignore[no-any-return]
