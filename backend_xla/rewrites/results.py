"""Makes a step's results what its caller was promised."""

import jax.numpy as jnp

from anfgrad.backend_xla.boundary import Boundary
from anfgrad.ir.builder import Builder
from anfgrad.ir.evaluator import with_weak_type
from anfgrad.ir.graph import Const, Graph
from anfgrad.ir.importer import apply
from anfgrad.ir.types import TOKEN


def with_own_results(graph: Graph, boundary: Boundary) -> Graph:
    """Give each result a buffer of its own and its traced type, unless it is passed through."""
    builder, outputs, taken = Builder(share=False), [], set()
    builder.nodes += graph.nodes
    params = set(graph.params)
    results = [atom for atom in graph.outputs if atom.type is not TOKEN]
    for i, (atom, type) in enumerate(zip(results, boundary.result_types, strict=True)):
        may_alias = boundary.passed_through[i] and not boundary.out_shardings[i]
        if atom.type.weak_type != type.weak_type:
            atom = apply(builder, with_weak_type, [atom], None, type)
        elif isinstance(atom, Const) or (not may_alias if atom in params else atom in taken):
            atom = apply(builder, jnp.copy, [atom], None)
        taken.add(atom)
        outputs.append(atom)
    return Graph(graph.params, tuple(builder.nodes), tuple(outputs), graph.name)
