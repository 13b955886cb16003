"""The table of rules, and the one for a primitive that only carries or sums the axes that vary."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array

from anfgrad.ir import ops
from anfgrad.ir.analysis.axis_flow import AxisFlow, Kind, axis_flows, lengths
from anfgrad.ir.families import ELEMENTWISE
from anfgrad.ir.graph import Node, fresh
from anfgrad.ir.lengths import UnmaskableError, is_symbolic, symbolic_axes
from anfgrad.ir.types import Type, is_array
from anfgrad.passes.masking.site import Site

Rule = Callable[..., Array | Sequence[Array]]  # `(site, *operands, **params)`
R = TypeVar("R", bound=Rule)
RULES: dict[str, Rule] = {}

# Slicing and sharding leave these whole, so the shared table lacks them. Each carries the leading
# axes of its operands, up to so many at the end.
_CARRY_LEADING_AXES: dict[str, Callable[[Any], int]] = {
    **dict.fromkeys(("random_seed", "random_fold_in", "random_wrap", "random_unwrap"), lambda _: 0),
    **dict.fromkeys(("random_clone", "population_count", "clz"), lambda _: 0),
    **dict.fromkeys(("le_to", "lt_to", "eq_to"), lambda _: 0),
    **dict.fromkeys(("cholesky", "triangular_solve"), lambda _: 2),
    "fft": lambda params: len(params["fft_lengths"]),
}


def rule(*names: str) -> Callable[[R], R]:
    def register(function: R) -> R:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def flows_of(op: ops.Prim, inputs: Iterable[Type], outputs: Iterable[Type]) -> list[AxisFlow]:
    """Those in which an axis that varies is carried or summed."""
    node = Node(op, fresh(inputs), fresh(outputs))
    if op.name in ("reshape", "squeeze") or not node.outputs:
        return []
    flows = _leading_flows(op, node) if op.name in _CARRY_LEADING_AXES else axis_flows(node)
    return [x for x in flows if x.kind is not Kind.MIXED and is_symbolic(lengths(node, x)[0])]


def _leading_flows(op: ops.Prim, node: Node) -> Iterable[AxisFlow]:
    result, shapes = node.outputs[0].type.shape, [x.type.shape for x in node.inputs]
    for axis in range(len(result) - _CARRY_LEADING_AXES[op.name](op.params)):
        has_it = [len(shape) > axis and shape[axis] == result[axis] for shape in shapes]
        yield AxisFlow(tuple(axis if has else None for has in has_it), axis)


def by_flows(site: Site, *operands: Array, **params: Any) -> Sequence[Array]:
    equation = site.equation
    if not all(map(is_array, (*equation.inputs, *equation.outputs))) or equation.op.effects:
        raise site.refusal("where a length varies")
    flows = flows_of(equation.op, equation.inputs, equation.outputs)
    check_covered(site, flows)
    changes = {"shape": site.bucket.shape(params["shape"])} if "shape" in params else {}
    # The gradient by an operand that lacks an axis is a sum along it.
    lacking = [
        [flow for flow in flows if flow.output is not None and flow.inputs[i] is None and is_active]
        for i, is_active in enumerate(site.active)
    ]
    if equation.op.name in ELEMENTWISE:
        return site.bind(*map(_spread, [site] * len(operands), operands, lacking))
    summed_later = [flow for own in lacking for flow in own]
    summed = [*(flow for flow in flows if flow.output is None), *summed_later]
    masked = [
        site.masked(x, layout, [axis for flow in summed if (axis := flow.inputs[i]) is not None])
        for i, (x, layout) in enumerate(zip(operands, site.layouts, strict=True))
    ]
    guards = [flow.output for flow in summed_later if flow.output is not None]
    return [site.guarded(y, guards) for y in site.bind(*masked, **changes)]


def _spread(site: Site, x: Array, lacking: Sequence[AxisFlow]) -> Array:
    """A broadcast, written out so that its cotangent is masked before it is summed."""
    if not lacking:
        return x
    whole = jnp.broadcast_to(x, site.bucket.shape(site.result_shape))
    axes = [flow.output for flow in lacking if flow.output is not None]
    return site.masked(whole, site.equation.result_layout, axes, 1)


def check_covered(site: Site, flows: Sequence[AxisFlow], *handled: Iterable[int]) -> None:
    """Each axis that varies must be in a flow, or `handled` for its operand or the results."""
    shapes = [*site.shapes, *(type.shape for type in site.equation.outputs)]
    for i, shape in enumerate(shapes):
        at = min(i, len(site.shapes))
        known = {(*flow.inputs, flow.output)[at] for flow in flows}
        if not known.union(handled[at] if handled else ()).issuperset(symbolic_axes(shape)):
            raise site.refusal()


@rule("dim_as_value")
def _length(site: Site, *, dim: Any) -> Array:
    if max(map(abs, site.bucket.bounds(dim))) >= 2**31:
        raise UnmaskableError("a number that is made from a length may outgrow 32 bits.")
    return jnp.asarray(site.length(dim)).astype(site.equation.outputs[0].dtype)


@rule("optimization_barrier", "device_put")
def _unchanged(site: Site, *operands: Array, **_: Any) -> Sequence[Array]:
    return site.bind(*operands)
