"""K graphs for single primitives: from our own rules, or derived from JAX's for the rest."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from anfgrad.ad.kgraph import Flags, Flow, Flows, KGraph, assemble, cotangent_types, unmasked
from anfgrad.ad.masks import keeps_zeros, with_mask
from anfgrad.ad.rules import RULES, Rule
from anfgrad.ad.rules.common import keep_where
from anfgrad.ir import ops
from anfgrad.ir.errors import CompileError
from anfgrad.ir.evaluator import bind, zeros
from anfgrad.ir.families import VIEWS
from anfgrad.ir.graph import Atom, Node, Var, is_scalar, selected, single_node, types_of
from anfgrad.ir.importer import trace
from anfgrad.ir.jax_compat import is_alive
from anfgrad.ir.settings import for_our_code, keeping_width
from anfgrad.ir.source import where
from anfgrad.ir.types import TOKEN, is_distributed, is_ref, strong

_MOVES_MASKS = VIEWS | {"concatenate", "stack"}
_FILLS = frozenset({"broadcast_in_dim", "convert_element_type", "pvary"})


class LateRuleError(CompileError):
    """A custom rule had to be traced at its call, and that trace has ended."""

    @classmethod
    def at(cls, node: Node) -> "LateRuleError":
        return cls(
            "this call's custom derivative rule closes over a value of the loop, branch or jitted "
            "function that holds the call, or batches a result that the function itself does not.",
            "Pass that value to the custom function as an argument, or make the call outside.",
            where(node.source),
        )


def leaf_k(node: Node, active: Flags, seeds: Flows) -> KGraph:
    op, types = node.op, types_of(node.inputs)
    if any(is_ref(type) for type in (*selected(types, active), *types_of(node.outputs))):
        raise CompileError(
            "a gradient would have to flow through a JAX ref.",
            "Hold the value in an ag.Parameter, or write it under jax.lax.stop_gradient.",
            where(node.source),
        )
    rule = RULES.get(op.primitive) if isinstance(op, ops.Prim) else None
    if rule and isinstance(op, ops.Prim):
        on_mesh = any(map(is_distributed, (*types, *types_of(node.outputs))))
        if not on_mesh and rule.covers(*types, **op.params):
            with op.context.manager, for_our_code():
                return _own(node, op, rule, active, seeds)
    return with_mask(_derived(node, active, unmasked(seeds)), node, seeds)


def _own(node: Node, op: ops.Prim, rule: Rule, active: Flags, seeds: Flows) -> KGraph:
    seeds = seeds if rule.elementwise or op.name in _MOVES_MASKS else unmasked(seeds)
    value_types = [strong(type) for type in types_of((*node.inputs, *node.outputs))]
    count = len(node.inputs)
    reached = [Flow.ZERO] * count

    def backward(*args: Any) -> list[Any]:
        inputs, outs, given = args[:count], args[count : len(value_types)], args[len(value_types) :]
        rest, cts, masks = iter(given), [], []
        for seed, out in zip(seeds, outs, strict=True):
            cts.append(next(rest) if seed else zeros(out.aval))
            masks.append(next(rest) if seed == Flow.MASKED else lax.full(out.shape, bool(seed)))
        pick = operator.itemgetter(slice(None) if op.primitive.multiple_results else 0)
        ct, out, mask = pick(cts), pick(list(outs)), pick(masks) if Flow.MASKED in seeds else None
        results = []
        for i in selected(range(count), active):
            if (pullback := rule.pullback_for(i)) is None:
                continue
            gradient, new_mask = pullback(ct, out, *inputs, **op.params), mask
            if rule.elementwise:
                if mask is not None and not keeps_zeros(node):
                    gradient = keep_where(mask, gradient)
                if op.name == "select_n":
                    chosen = jnp.broadcast_to(_is_case(inputs[0], i - 1), out.shape)
                    new_mask = chosen if mask is None else chosen & mask
                gradient = _unbroadcast(lax.reduce_sum, gradient, inputs[i].shape)
                if new_mask is not None:
                    new_mask = _unbroadcast(lax.reduce_or, new_mask, inputs[i].shape)
            elif mask is not None:
                weights = pick([flags.astype(gradient.dtype) for flags in masks])
                new_mask = pullback(weights, out, *inputs, **op.params) != 0
            reached[i] = Flow.FULL if new_mask is None else Flow.MASKED
            results += [gradient, new_mask][: reached[i]]
        return results

    graph = trace(backward, [*value_types, *cotangent_types(value_types[count:], seeds)], op.name)
    residuals = [i for i in range(len(value_types)) if graph.params[i] in graph.reads]
    params = (*(graph.params[i] for i in residuals), *graph.params[len(value_types) :])
    return KGraph(None, graph.with_params(params), tuple(residuals), seeds, tuple(reached))


def _is_case(which: Array, case: int) -> Array:
    return (which if case else ~which) if which.dtype == bool else which == case


def _unbroadcast(reduce: Callable[..., Array], value: Array, shape: Sequence[int]) -> Array:
    """Binary primitives broadcast scalars and axes of size one."""
    if value.shape == shape:
        return value
    axes = [i for i, n in enumerate(value.shape) if not shape or n != shape[i]]
    return lax.reshape(reduce(value, axes), shape)


def _derived(node: Node, active: Flags, seeds: Flows) -> KGraph:
    """Trace `jax.vjp` of this one equation. Its pullback is a pytree of residuals."""
    op = node.op.original if isinstance(node.op, ops.Custom) else node.op
    assert isinstance(op, ops.Prim)
    output_types = types_of(node.outputs)
    structure: Any = None

    def equation(inputs: Sequence[Any], *varied: Any) -> tuple[list[Any], list[Any]]:
        rest = iter(varied)
        outputs = bind(op, [next(rest) if a else x for a, x in zip(active, inputs, strict=True)])
        return selected(outputs, seeds[: len(outputs)]), outputs

    def forward(*inputs: Any) -> list[Any]:
        nonlocal structure
        varied = selected(inputs, active)
        _, pullback, outputs = jax.vjp(functools.partial(equation, inputs), *varied, has_aux=True)
        residuals, structure = jax.tree.flatten(pullback)
        return [*outputs, *[None] * output_types.count(TOKEN), *residuals]

    def backward(*args: Any) -> list[Any]:
        residuals, given = args[: -sum(seeds)], args[-sum(seeds) :]
        return list(jax.tree.unflatten(structure, residuals)(list(given)))

    try:
        with op.context.manager, keeping_width(*output_types):
            first = trace(forward, types_of(node.inputs), f"{op.name}_forward")
            if any(a.shape != b.shape for a, b in zip(first.output_types, output_types)):
                raise LateRuleError.at(node)
            types = [*first.output_types[len(seeds) :], *cotangent_types(output_types, seeds)]
            second = trace(backward, types, f"{op.name}_backward")
    except CompileError:
        raise
    except jax.errors.UnexpectedTracerError as error:
        raise LateRuleError.at(node) from error
    except Exception as error:
        raise CompileError(
            f"cannot differentiate `{op.name}`: {str(error).strip() or type(error).__name__}",
            "Give it a rule with jax.custom_vjp, or put its operands under jax.lax.stop_gradient.",
            where(node.source),
        ) from error
    held = (array.value for array in (*first.arrays, *second.arrays))
    if any(isinstance(x, jax.core.Tracer) and not is_alive(x) for x in held):
        raise LateRuleError.at(node)
    # `jax.vjp` fills in zeros where it has no cotangent. Passed on, one might meet an infinity.
    producer = {v: inner for inner in second.nodes for v in inner.outputs}
    is_real = [not _is_zeros(gradient, producer) for gradient in second.outputs]
    flags = iter(is_real)
    reached = unmasked(is_active and next(flags) for is_active in active)
    return assemble(first, second.with_outputs(selected(second.outputs, is_real)), seeds, reached)


def _is_zeros(atom: Atom, producer: Mapping[Var, Node]) -> bool:
    while isinstance(atom, Var) and atom in producer and producer[atom].op.name in _FILLS:
        atom = producer[atom].inputs[0]
    return is_scalar(atom) and bool(atom.scalar == 0)


def barrier_k(node: Node, active: Flags, seeds: Flows) -> KGraph:
    """Cotangents that meet at a barrier going forward meet at one going back."""
    types = cotangent_types(types_of(node.outputs), seeds)
    backward = single_node(ops.Fence(), types, types, None)
    return KGraph(None, backward, (), seeds, seeds)
