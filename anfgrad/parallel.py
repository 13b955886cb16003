"""`Parallel`: the mesh that a step is sharded over, and the strategies that it may take."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, Self

from jax.sharding import AxisType, Mesh

from anfgrad.ir.errors import refuse
from anfgrad.passes.parallel.sharding_plan import Strategy

_ROLES = ("data", "fsdp", "tensor")


class Parallel:
    """How `compile` shards a step over a mesh of devices.

    Args:
        mesh: A `jax.sharding.Mesh`, with Auto or Explicit axes.
        strategy: "data", "fsdp", "tensor" or "auto", or a dict that gives one to each mesh axis.
        batch_argnums: The arguments that hold the batch.
        batch_axis: The axis of their arrays that runs over examples.
        bucket_bytes: Gradients are summed across devices in messages of about this size.
            None leaves it to the kind of device.
    """

    def __init__(
        self,
        mesh: Mesh,
        strategy: str | Mapping[str, str] = "auto",
        *,
        batch_argnums: int | Iterable[int],
        batch_axis: int = 0,
        bucket_bytes: float | None = None,
    ) -> None:
        if not isinstance(mesh, Mesh) or mesh.empty:
            refuse(
                f"`mesh` is {mesh!r}, and not a mesh of devices.",
                'Make one, as in jax.make_mesh((jax.device_count(),), ("devices",)).',
            )
        is_amount = isinstance(bucket_bytes, int | float) and bucket_bytes >= 0
        if not (is_amount or bucket_bytes is None):
            refuse(f"`bucket_bytes` is {bucket_bytes!r}.", "Give a number of bytes.")
        if not isinstance(batch_axis, int):
            refuse(f"`batch_axis` is {batch_axis!r}.", "Give one axis, for all of the batch.")
        self.mesh, self.strategy = mesh, _for_each_axis(strategy, mesh)
        numbers = batch_argnums if isinstance(batch_argnums, Iterable) else (batch_argnums,)
        self.batch_argnums = tuple(numbers)
        if not all(isinstance(number, int) for number in self.batch_argnums):
            refuse(
                f"`batch_argnums` is {batch_argnums!r}.",
                "Give the positions of the arguments that hold the batch, or () if none does.",
            )
        self.batch_axis, self.bucket_bytes = batch_axis, bucket_bytes
        # The passes choose shardings after tracing, so they cannot be part of its types.
        self.auto_mesh = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.shape))

    def candidates(self) -> list[Strategy]:
        choices = [
            (_ROLES if self.mesh.shape[name] > 1 else _ROLES[:1]) if role == "auto" else (role,)
            for name, role in self.strategy.items()
        ]
        return [Strategy(self.auto_mesh, roles) for roles in itertools.product(*choices)]

    def for_stacked_batches(self) -> Self:
        """For the same step, as the body of a loop over one more leading axis."""
        return type(self)(
            self.mesh,
            self.strategy,
            batch_argnums=self.batch_argnums,
            batch_axis=self.batch_axis + (self.batch_axis >= 0),
            bucket_bytes=self.bucket_bytes,
        )

    def __repr__(self) -> str:
        return f"Parallel({self.mesh}, {self.strategy}, batch_argnums={self.batch_argnums})"


def _for_each_axis(strategy: Any, mesh: Mesh) -> dict[str, str]:
    given = strategy if isinstance(strategy, Mapping) else dict.fromkeys(mesh.shape, strategy)
    axes = ", ".join(map(repr, mesh.axis_names))
    for name, role in given.items():
        if name not in mesh.axis_names:
            refuse(f"the mesh has no axis {name!r}.", f"Its axes are {axes}.")
        if role not in (*_ROLES, "auto"):
            refuse(
                f"there is no strategy {role!r}.",
                'Choose "data", "fsdp", "tensor" or "auto", or give a dict with one for each axis.',
            )
    if missing := [name for name in mesh.axis_names if name not in given]:
        refuse(f"the mesh axis {missing[0]!r} has no strategy.", f"Give one to each of {axes}.")
    return {name: given[name] for name in mesh.axis_names}
