"""What only the CPU needs. The rewrites here come last, and change spelling, not values."""

from anfgrad.backend_xla.rewrites.cpu_convolutions import fast_convolution
from anfgrad.backend_xla.rewrites.cpu_products import with_fast_products
from anfgrad.ir.builder import rewrite
from anfgrad.ir.graph import Graph


def respell_for_cpu(graph: Graph, *, is_spread: bool = False) -> Graph:
    graph = with_fast_products(graph, is_spread=is_spread)
    if is_spread:
        return graph
    return rewrite(graph, {"conv_general_dilated": [fast_convolution]}, share=False)
