"""Which of a step's arguments and results are in the host's memory between calls."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Sharding, make_single_device_sharding

from anfgrad.backend_xla.boundary import Boundary, Hosted
from anfgrad.backend_xla.schedule import Schedule
from anfgrad.backend_xla.shardings import device_count
from anfgrad.compiler.budget import show_bytes
from anfgrad.ir.analysis.successors import updated_state
from anfgrad.ir.errors import refuse
from anfgrad.ir.graph import Graph
from anfgrad.ir.memory_spaces import DEVICE, in_space, is_on_host
from anfgrad.ir.settings import settings
from anfgrad.ir.types import TOKEN, device_type, is_array
from anfgrad.passes.transfers import without_final_sends
from anfgrad.tracer.parameter import Parameter
from anfgrad.tracer.signature import Arguments, ArgumentSet


class AnywhereArguments(Arguments):
    """For a step that offloads. Its first call moves state, which must not change the signature."""

    __slots__ = ()

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any], static: ArgumentSet) -> None:
        super().__init__(args, kwargs, static)
        self.described = tuple(
            _as_if_on_device(*part) if isinstance(leaf, jax.Array) else part
            for part, leaf in zip(self.described, self.leaves, strict=True)
        )
        self.key = (self.structure, self.described, settings())


@functools.lru_cache(maxsize=4096)
def _as_if_on_device(type: Any, sharding: Sharding | None, is_committed: bool) -> tuple[Any, ...]:
    if sharding is None:  # A tracer.
        return type, None, False
    return device_type(type), in_space(sharding, DEVICE), True


def can_move(arguments: Arguments, touched: Sequence[Parameter]) -> list[bool]:
    """For each input, whether it can leave the device though the step does not replace it."""
    return [True] * len(touched) + [not isinstance(x, jax.Array) for x in arguments.arrays]


def with_hosting(
    graph: Graph, boundary: Boundary, free: Sequence[bool] | None
) -> tuple[Graph, Boundary]:
    """Moves what they say of the host's memory to `boundary.host`.

    `free` is what `can_move` gives, or None without `offload=True`.
    """
    graph, sent = without_final_sends(graph)
    inputs, asked = (
        frozenset(i for i, sharding in enumerate(shardings) if is_on_host(sharding))
        for shardings in (boundary.in_shardings, boundary.out_shardings)
    )
    if not (inputs or asked or sent or free is not None):
        return graph, boundary
    params = [x for x in graph.params if x.type is not TOKEN]
    # A result that is given a place has it, and code that fetches an argument sends its own back.
    fetched = {x for node in graph.nodes if node.op.name == "device_put" for x in node.inputs}
    successors = updated_state(graph, boundary.donated)
    pinned = {i for i, j in successors.items() if boundary.out_shardings[j] or params[i] in fetched}
    results = sent.union(asked, (successors[i] for i in inputs - pinned if i in successors))
    movable = frozenset(
        i
        for i, flag in enumerate(free or ())
        if (flag or i in successors) and is_array(params[i].type) and i not in pinned
    )
    ins, outs = (
        [s and in_space(s, DEVICE) for s in shardings]
        for shardings in (boundary.in_shardings, boundary.out_shardings)
    )
    if all(device_count(s) == 1 for s in (*ins, *outs)):  # Transfers commit every array.
        ins = [s or make_single_device_sharding(boundary.device()) for s in ins]
    return graph, dataclasses.replace(
        boundary,
        in_shardings=ins,
        out_shardings=outs,
        result_types=list(map(device_type, boundary.result_types)),
        host=Hosted(inputs, results, movable, successors, free is not None),
    )


def check_host_memory(schedule: Schedule, devices: int) -> None:
    """`devices` are this machine's. Pinned memory cannot be swapped out."""
    if not (needed := schedule.host_bytes * devices):
        return
    if needed > (total := host_memory_bytes()):
        refuse(
            f"the step would keep {show_bytes(needed)} in the host's memory, and this machine has "
            f"{show_bytes(total)}.",
            "Raise `memory_budget`, donate the state, keep less of it or in a narrower type, or "
            "use more machines.",
        )


def host_memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
