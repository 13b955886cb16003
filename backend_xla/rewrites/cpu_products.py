"""Writes matrix products in the forms that XLA's CPU back end runs fastest.

XLA brings a product with several summed or free axes into one fixed form, by transposes. It fuses
the operands' elementwise producers into those, where they run at a stride and unvectorised. Its
matrix kernels can read either operand transposed, so no transpose needs to move the last axis.
"""

from anfgrad.ir import ops
from anfgrad.ir.analysis.cost import matmul_flops
from anfgrad.ir.builder import Builder, map_graphs, memoised
from anfgrad.ir.graph import Atom, Graph, Node, types_of
from anfgrad.ir.importer import apply
from anfgrad.ir.products import is_of_matrices, matrix_product
from anfgrad.ir.target import Target
from anfgrad.ir.types import is_distributed


def with_fast_products(graph: Graph, is_sharded: bool, target: Target) -> Graph:
    """On several devices, axes are never merged, since any of them may be split."""

    def gains(node: Node) -> bool:
        types = types_of(node.inputs)
        if matmul_flops(node) < target.fewest_product_flops or not is_of_matrices(node.op, types):
            return False
        assert isinstance(node.op, ops.Prim)
        (summed, _), (batch, _) = node.op.params["dimension_numbers"]
        merges = len(summed) > 1 or any(type.ndim > len(batch) + 2 for type in types)
        return not (is_sharded and merges) and not any(map(is_distributed, types))

    @memoised
    def transform(graph: Graph) -> Graph:
        if "dot_general" not in graph.features:
            return graph
        # The axis that is contiguous before a value's transpose, or will be after it.
        comes_last: dict[Atom, int] = {}
        goes_last: dict[Atom, int] = {}
        for node in graph.nodes:
            if isinstance(node.op, ops.Prim) and node.op.name == "transpose":
                order = node.op.params["permutation"]
                comes_last[node.outputs[0]] = order.index(len(order) - 1)
                goes_last[node.inputs[0]] = order[-1]
        builder = Builder(share=False)
        for node in graph.nodes:
            if not gains(node):
                builder.copy(node, map_graphs(node.op, transform))
                continue
            (result,) = node.outputs
            last = [comes_last.get(x, x.type.ndim - 1) for x in node.inputs]
            static = (
                node.op,
                tuple(last),
                goes_last.get(result),
                matmul_flops(node) >= target.fewest_copied_product_flops and not is_sharded,
            )
            product = apply(
                builder, matrix_product, builder.read(node.inputs), node.source, *static
            )
            builder.replace([result], [product])
        return builder.finish_like(graph)

    return transform(graph)
