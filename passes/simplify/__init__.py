"""Local rewrites, which the builder applies as it emits each node. One file for each family."""

from anfgrad.ir.builder import rewrite
from anfgrad.ir.graph import Graph
from anfgrad.passes.simplify import arithmetic, control, shapes
from anfgrad.passes.simplify.table import REWRITES

__all__ = ["REWRITES", "arithmetic", "control", "shapes", "simplify"]


def simplify(graph: Graph) -> Graph:
    """Apply every rewrite, and share equal nodes."""
    return rewrite(graph, REWRITES)
