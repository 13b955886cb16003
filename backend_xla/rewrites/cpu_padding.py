"""Crops a convolution's image, where its padding would.

With features last, XLA's CPU kernel reads outside the image if an axis has negative padding at its
start. The image gradient of a convolution with wide padding is such a convolution too.
"""

from collections.abc import Sequence

from jax import Array, lax

from anfgrad.ir import ops
from anfgrad.ir.builder import Builder, rewrite
from anfgrad.ir.evaluator import bind
from anfgrad.ir.graph import Atom, Graph, Node
from anfgrad.ir.importer import apply


def without_negative_padding(graph: Graph) -> Graph:
    return rewrite(graph, {"conv_general_dilated": [_crop_first]}, share=False)


def _crop_first(builder: Builder, node: Node) -> Sequence[Atom] | None:
    assert isinstance(node.op, ops.Prim)
    if all(before >= 0 for before, _ in node.op.params["padding"]):
        return None
    return [apply(builder, _of_cropped_image, node.inputs, node.source, node.op)]


def _of_cropped_image(image: Array, kernel: Array, op: ops.Prim) -> Array:
    axes = op.params["dimension_numbers"].lhs_spec[2:]
    edges, padding, dilation = [(0, 0, 0)] * image.ndim, [], []
    for axis, (before, after), spacing in zip(
        axes, op.params["padding"], op.params["lhs_dilation"], strict=True
    ):
        if before >= 0:
            padding.append((before, after))
            dilation.append(spacing)
        elif spacing == 1 and -before < image.shape[axis]:
            image = lax.slice_in_dim(image, -before, None, axis=axis)
            padding.append((0, after))
            dilation.append(1)
        else:  # XLA can take a dilated axis with no padding for one of groups, and then aborts.
            edges[axis] = (before, after, spacing - 1)
            padding.append((0, 0))
            dilation.append(1)
    if any(map(any, edges)):
        image = lax.pad(image, lax.full((), 0, image.dtype), edges)
    op = op.with_params(padding=tuple(padding), lhs_dilation=tuple(dilation))
    return bind(op, [image, kernel])[0]  # type: ignore[no-any-return]
