"""`sink`: many steps in one call on the device."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.tree_util import PyTreeDef

from anfgrad.compiler.options import Options
from anfgrad.dispatch.function import CompiledFunction
from anfgrad.ir.errors import refuse
from anfgrad.ir.graph import selected
from anfgrad.tracer.control_flow.conversion import convert
from anfgrad.tracer.leaves import Template, traced_flags
from anfgrad.tracer.nnx.calls import Copies, Originals
from anfgrad.tracer.nnx.heap import identical, is_patch


def sink(step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, batches: Any) -> tuple[Any, Any]:
    """Run `step(carry, batch) -> (carry, out)` over the leading axis of `batches`.

    Returns the last carry and the stacked outs. A compiled `step`'s memory budget applies.
    """
    return _loop_of(step)(carry, batches)


@functools.lru_cache(maxsize=16)
def _loop_of(step: Callable[[Any, Any], tuple[Any, Any]]) -> CompiledFunction:
    options = Options()
    if isinstance(step, CompiledFunction):
        options = step.options.for_any_arguments()
        step = step.fn

    def sunk(carry: Any, batches: Any) -> tuple[Any, Any]:
        originals, keeps_objects = Originals(carry), False
        structure: PyTreeDef
        leaves, structure = jax.tree.flatten(originals.packed)
        holes = traced_flags(leaves, structure)
        template = Template(leaves, structure, holes)

        def body(arrays: list[Any], batch: Any) -> tuple[list[Any], Any]:
            nonlocal keeps_objects
            copies = Copies(template.fill(arrays))
            before = copies.heap.contents()
            result = convert(step)(copies.tree, batch)
            is_pair = isinstance(result, tuple | list) and len(result) == 2
            returned = Originals(result[0] if is_pair else None)
            keeps_objects = identical(returned.heap.objects, copies.heap.objects)
            loses_updates = not keeps_objects and jax.tree.leaves(copies.heap.changes(before))
            new_structure: PyTreeDef
            new, new_structure = jax.tree.flatten(returned.packed)
            static = [not hole for hole in holes]
            if (
                not is_pair
                or loses_updates
                or new_structure != structure
                or selected(new, static) != selected(leaves, static)
            ):
                refuse(
                    "the step given to `sink` does not return a carry like the one that it takes.",
                    "Return (carry, out), with the carry's structure and static leaves unchanged, "
                    "and with the NNX objects that the step updates.",
                )
            return selected(new, holes), result[1]

        arrays, outs = lax.scan(body, selected(leaves, holes), batches)
        last = template.fill(arrays)
        if not keeps_objects:
            return Copies(last).tree, outs
        return jax.tree.map(
            lambda x: originals.heap.apply(x, create=False) if is_patch(x) else x,
            last,
            is_leaf=is_patch,
        ), outs

    return CompiledFunction(sunk, options)
