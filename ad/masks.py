"""Cotangent masks, which keep the NaNs of a `where`'s unselected side out of a gradient."""

import dataclasses

import numpy as np

from anfgrad.ad.kgraph import Flow, Flows, KGraph, cotangent_types
from anfgrad.ad.rules.common import keep_where
from anfgrad.ir import ops
from anfgrad.ir.builder import Builder
from anfgrad.ir.families import is_elementwise
from anfgrad.ir.graph import Atom, Const, Graph, Node, Var, is_scalar, types_of
from anfgrad.ir.importer import apply

_LINEAR = frozenset({"add", "add_any", "sub", "neg", "convert_element_type", "copy", "select_n"})


def keeps_zeros(node: Node) -> bool:
    """Whether a zero cotangent stays zero through `node`, whatever NaNs its operands hold."""
    name = node.op.name
    if name not in ("mul", "div"):
        return name in _LINEAR
    factors = node.inputs if name == "mul" else node.inputs[1:]
    known = [atom.scalar for atom in factors if is_scalar(atom)]
    return any(np.isfinite(factor) and factor != 0 for factor in known)


def with_mask(k: KGraph, node: Node, seeds: Flows) -> KGraph:
    """A derived K graph, made to carry the mask in `seeds` if that changes no finite gradient."""
    if seeds != (Flow.MASKED,) or not is_elementwise(node):
        return k
    backward = k.backward
    if any(gradient.type.shape != node.outputs[0].type.shape for gradient in backward.outputs):
        return k
    if isinstance(node.op, ops.Custom) and not _scales_each_element(backward):
        return k
    builder, mask = Builder(share=False), Var(cotangent_types(types_of(node.outputs), seeds)[1])
    results: list[Atom] = []
    for gradient in builder.inline(backward, backward.params):
        results += [apply(builder, keep_where, [mask, gradient], node.source), mask]
    backward = builder.finish((*backward.params, mask), results, backward.name)
    reached = tuple(Flow.MASKED if flow else Flow.ZERO for flow in k.reached)
    return dataclasses.replace(k, backward=backward, seeds=seeds, reached=reached)


def _scales_each_element(backward: Graph) -> bool:
    """Whether each gradient is a multiple of the cotangent at its index.

    A user's rule need not be, even for an elementwise function: it may centre, or add a penalty.
    """
    multiples: set[Atom] = {backward.params[-1]}

    def is_multiple(atom: Atom) -> bool:
        return atom in multiples or (isinstance(atom, Const) and atom.scalar == 0)

    for node in backward.nodes:
        name, flags = node.op.name, [is_multiple(atom) for atom in node.inputs]
        if name in ("mul", "div"):
            holds = flags[0] or (name == "mul" and flags[1])
        elif name == "broadcast_in_dim":
            holds = flags[0] and isinstance(node.inputs[0], Const)
        else:
            holds = name in _LINEAR and all(flags[name == "select_n" :])
        if holds:
            multiples.update(node.outputs)
    return all(map(is_multiple, backward.outputs))
