"""A trace, compiled for a mesh. The program says where its inputs go, and each call moves them."""

import dataclasses
import math
import operator
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, Sharding

from anfgrad.backend_xla.boundary import Boundary
from anfgrad.backend_xla.executables import ExecutableCache
from anfgrad.backend_xla.shardings import constraint, on_mesh
from anfgrad.compiler.budget import Budget
from anfgrad.compiler.closed import Closed
from anfgrad.compiler.distribution import compile_on_mesh
from anfgrad.compiler.options import Options
from anfgrad.compiler.program import Program
from anfgrad.ir.errors import refuse
from anfgrad.ir.graph import Graph
from anfgrad.ir.types import Type
from anfgrad.parallel import Parallel
from anfgrad.passes.parallel.sharding_plan import read_spec
from anfgrad.runtime.execution import Execution
from anfgrad.runtime.mesh_arguments import MeshArguments, process_count
from anfgrad.runtime.placing import placed_on_mesh, relabelled
from anfgrad.tracer.parameter import Parameter
from anfgrad.tracer.signature import Arguments


class MeshExecution(Execution):
    def __init__(
        self,
        closed: Closed,
        boundary: Boundary,
        options: Options,
        executables: ExecutableCache,
        arguments: MeshArguments,
        names: Sequence[str],
    ) -> None:
        assert options.parallel is not None
        self._parallel: Parallel = options.parallel
        mesh, count = self._parallel.auto_mesh, len(closed.touched)
        self._is_asked = [s is not None for s in arguments.broadcast_prefix(options.in_shardings)]
        asked = [
            self._named(sharding) if is_asked else constraint(sharding, mesh)
            for sharding, is_asked in zip(boundary.in_shardings, [False] * count + self._is_asked)
        ]
        outs = [None if s is None else self._named(s) for s in boundary.out_shardings]
        for sharding, type, name in zip(asked[count:], arguments.types, names, strict=True):
            _check_fits(sharding, type, f"`{name}`")
        for sharding, type in zip(outs, boundary.result_types, strict=True):
            _check_fits(sharding, type, "a result")
        boundary = dataclasses.replace(boundary, in_shardings=asked, out_shardings=outs, mesh=mesh)
        super().__init__(closed, boundary, options, executables)
        self._batch = {
            count + i: (axis, name)
            for i, (axis, name) in enumerate(zip(arguments.batch_axes, names, strict=True))
            if axis is not None
        }

    def _named(self, given: Sharding | None) -> NamedSharding:
        if (found := on_mesh(given, self._parallel.auto_mesh)) is None:
            refuse(
                f"the sharding {given} is not on the mesh of `parallel=`.",
                "Give a PartitionSpec, or a NamedSharding on that mesh.",
            )
        return found

    def _suits_devices(self, arguments: Arguments, touched: Sequence[Parameter]) -> bool:
        """Whether every array that the user has split is split as this program takes it."""
        mesh = self._parallel.auto_mesh
        if self._program is None:
            planned = self.boundary.in_shardings
        else:
            planned = self._program.schedule.in_shardings
        inputs = (*(parameter.storage.array for parameter in touched), *arguments.arrays)
        is_asked = [False] * len(touched) + self._is_asked
        for x, ours, is_moved in zip(inputs, planned, is_asked, strict=True):
            theirs = getattr(x, "sharding", None)
            if is_moved or theirs == ours or (found := constraint(theirs, mesh)) is None:
                continue
            if ours is None or not found.is_equivalent_to(ours, x.ndim):
                return False
        return True

    def _search(self, budget: Budget) -> Program:
        with self.on_its_mesh():
            return compile_on_mesh(
                self.closed.graph,
                self.boundary,
                self.executables,
                budget,
                self._parallel,
                self._batch,
                fuse=self.options.fuse,
            )

    def in_shardings(self, arguments: Arguments) -> Sequence[Sharding | None]:
        mesh = self._users_mesh(arguments)
        return [on_mesh(sharding, mesh) for sharding in super().in_shardings(arguments)]

    def prepare(self, arguments: Arguments) -> None:
        if self._execute is None and process_count(self._parallel.mesh) > 1:
            _check_processes_agree(self.program.graph)
        super().prepare(arguments)

    def run(self, arguments: Arguments, touched: Sequence[Parameter]) -> Sequence[Any]:
        assert isinstance(arguments, MeshArguments)
        self.prepare(arguments)
        count, mesh = len(touched), self._users_mesh(arguments)
        planned: Sequence[Any] = self.program.schedule.in_shardings
        for parameter, sharding in zip(touched, planned):
            if parameter.placement != sharding:
                parameter.move(sharding)
        arrays = list(arguments.arrays)
        for i, (x, sharding) in enumerate(zip(arrays, planned[count:], strict=True)):
            if getattr(x, "sharding", None) != sharding:
                type, axis = arguments.types[i], arguments.batch_axes[i]
                arrays[i] = placed_on_mesh(x, type, sharding, axis, self._kept[count + i])
        with self.on_its_mesh():
            results = self.launch(arrays, touched)
        return results if mesh is self._parallel.auto_mesh else relabelled(results, mesh)

    def _users_mesh(self, arguments: Arguments) -> Mesh:
        """Results have Explicit axes only for a caller who works with those already."""
        given, auto = self._parallel.mesh, self._parallel.auto_mesh
        in_use = given.explicit_axes and (
            jax.sharding.get_abstract_mesh() == given.abstract_mesh
            or any(
                getattr(getattr(x, "sharding", None), "mesh", None) is given
                for x in arguments.arrays
            )
        )
        return given if in_use else auto


def _check_fits(sharding: NamedSharding | None, type: Type, name: str) -> None:
    if sharding is None:
        return
    spec, sizes = read_spec(sharding.spec, len(type.shape)), sharding.mesh.shape
    parts = tuple(math.prod(sizes[axis] for axis in axes) for axes in spec)
    if len(parts) > len(type.shape) or any(map(operator.mod, type.shape, parts)):
        refuse(
            f"{name} has shape {type.shape}, which {sharding.spec} cannot cut in {parts} parts.",
            "Split only axes that divide, or give None to leave it to the strategy.",
        )


def _check_processes_agree(graph: Graph) -> None:
    """Collectives are matched by their order alone, so different programs would mix up data."""
    outline = [
        (node.op.name, [atom.type.shape for atom in node.inputs])
        for inner in graph.walk()
        for node in inner.nodes
    ]
    digests = multihost_utils.process_allgather(np.uint32(zlib.crc32(repr(outline).encode())))
    if len(set(digests.tolist())) > 1:
        refuse(
            "the processes have compiled different programs for this step.",
            "Give each the same code, options and shapes, and an equal part of the batch.",
        )
