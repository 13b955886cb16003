"""A call's arguments on a mesh. Where they are now is no part of the signature."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from anfgrad.ir.errors import refuse
from anfgrad.ir.settings import settings
from anfgrad.ir.types import Type
from anfgrad.parallel import Parallel
from anfgrad.tracer.signature import Arguments, ArgumentSet


def process_count(mesh: Mesh) -> int:
    return len({device.process_index for device in mesh.devices.flat})


def is_global(leaf: object) -> bool:
    """Whether it is the whole of an array that several processes share."""
    sharding = getattr(leaf, "sharding", None)
    return sharding is not None and not sharding.is_fully_addressable


class MeshArguments(Arguments):
    __slots__ = ("_types", "batch_axes")

    @classmethod
    def splitter(
        cls, fn: Callable[..., Any], static: ArgumentSet, parallel: Parallel
    ) -> Callable[..., Arguments]:
        batch = ArgumentSet(fn, parallel.batch_argnums, (), "part of the batch")
        processes = process_count(parallel.mesh)
        return functools.partial(cls, fn, static, batch, parallel, processes)

    def __init__(
        self,
        fn: Callable[..., Any],
        static: ArgumentSet,
        batch: ArgumentSet,
        parallel: Parallel,
        processes: int,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> None:
        super().__init__(args, kwargs, static)
        self.batch_axes: list[int | None] = []
        self._types = []
        axis, mesh = parallel.batch_axis, parallel.auto_mesh.abstract_mesh
        for i, (x, in_batch) in enumerate(zip(self.arrays, self.within(batch), strict=True)):
            type = jax.typeof(x)
            shape = list(type.shape)
            is_split = in_batch and bool(shape)
            if is_split and not -len(shape) <= axis < len(shape):
                refuse(
                    f"`{self.of_arrays(self.names(fn))[i]}` has shape {type.shape}, and so no "
                    f"batch axis {axis}.",
                    "Pass it outside the arguments that `batch_argnums` lists.",
                )
            if is_split and processes > 1 and not is_global(x):
                shape[axis] *= processes
            self.batch_axes.append(axis % len(shape) if is_split else None)
            self._types.append(_unplaced(tuple(shape), type.dtype, type.weak_type, mesh))
        static_leaves = [
            described
            for described, is_traced in zip(self.described, self.holes or ())
            if not is_traced
        ]
        holes = tuple(self.holes) if static_leaves and self.holes else ()
        self.key = (self.structure, tuple(self._types), holes, *static_leaves, settings())

    @property
    def types(self) -> list[Type]:
        return self._types


@functools.lru_cache(maxsize=4096)
def _unplaced(
    shape: tuple[int, ...], dtype: DTypeLike, weak_type: bool, mesh: AbstractMesh
) -> Type:
    sharding = NamedSharding(mesh, PartitionSpec())
    return jax.core.ShapedArray(shape, dtype, weak_type, sharding=sharding)
