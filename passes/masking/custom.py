"""A custom derivative is masked with its function, since its rule may sum over the padding too."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from anfgrad.ad.custom import all_seeds, custom_k
from anfgrad.ad.kgraph import Flags
from anfgrad.ir import ops
from anfgrad.ir.evaluator import Stager
from anfgrad.ir.graph import Graph, Node, selected
from anfgrad.ir.importer import trace
from anfgrad.ir.jax_compat import custom_vjp, takes_every_cotangent
from anfgrad.ir.lengths import UnmaskableError


def masked_custom(
    node: Node, active: Flags, value: Graph, masked_rule: Callable[[Graph], Graph]
) -> Graph:
    """`value` is the function, masked. Like `masked_rule`'s graphs, it takes the lengths first."""
    op, seeds = node.op, all_seeds(node)
    assert isinstance(op, ops.Custom)
    is_whole = sum(seeds) < 2 or takes_every_cotangent(op.original.primitive, op.original.params)
    if op.effects or not is_whole:
        raise UnmaskableError("this custom derivative has effects, or several results.")
    k, count = custom_k(node, op, active, seeds), len(value.params) - len(node.inputs)
    assert k.forward is not None
    forward, backward = masked_rule(k.forward), masked_rule(k.backward)

    def run_forward(*args: Array) -> tuple[list[Array], Any]:
        results = Stager().run(forward, args)
        known = (*args[count:], *results)
        return results[: len(seeds)], (*args[:count], *(known[i] for i in k.residuals))

    def run_backward(kept: Sequence[Array], cotangents: list[Array]) -> tuple[Array | None, ...]:
        found = iter(Stager().run(backward, [*kept, *selected(cotangents, seeds)]))
        return *[None] * count, *(next(found) if flow else None for flow in k.reached)

    function = custom_vjp(lambda *args: Stager().run(value, args))
    function.defvjp(run_forward, run_backward)
    return trace(function, value.param_types, value.name)
