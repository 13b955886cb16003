"""Convolution. Each operand's cotangent is one more convolution, with the axes in new roles.

A spec in the dimension numbers lists (batch, feature, *spatial) for the image and the result, and
(output feature, input feature, *spatial) for the kernel.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from jax import Array, lax

from anfgrad.ad.rules.common import cast, reverse_window_padding, zeros_like
from anfgrad.ad.rules.registry import define
from anfgrad.ir.axes import dilated, has_plain_precision


def _swap_roles(spec: Sequence[int]) -> tuple[int, ...]:
    return (spec[1], spec[0], *spec[2:])


def _move_groups(x: Array, groups: int, source: int, target: int) -> Array:
    """Cuts axis `source` into equal groups, and lays them end to end along axis `target`."""
    if groups == 1:
        return x
    shape = list(x.shape)
    shape[source] //= groups
    split = lax.reshape(x, [*shape[:source], groups, *shape[source:]])
    order = [axis for axis in range(split.ndim) if axis != source]
    order.insert(target, source)
    shape[target] *= groups
    return lax.reshape(lax.transpose(split, order), shape)


def _spans(
    image: Array, kernel: Array, ct: Array, params: dict[str, Any]
) -> Iterator[tuple[int, int, int, int]]:
    """For each spatial axis: the three dilated spans, and the padding before the image."""
    image_spec, kernel_spec, out_spec = params["dimension_numbers"]
    for i, (before, _) in enumerate(params["padding"]):
        yield (
            dilated(image.shape[image_spec[i + 2]], params["lhs_dilation"][i]),
            dilated(kernel.shape[kernel_spec[i + 2]], params["rhs_dilation"][i]),
            dilated(ct.shape[out_spec[i + 2]], params["window_strides"][i]),
            before,
        )


def _image(ct: Array, out: Array, image: Array, kernel: Array, **params: Any) -> Array:
    if 0 in (ct.size, image.size, kernel.size):
        return zeros_like(image)
    image_spec, kernel_spec, out_spec = params["dimension_numbers"]
    # Groups of either kind come back as groups of features. At most one count exceeds 1.
    groups = params["feature_group_count"] * params["batch_group_count"]
    mirrored = lax.rev(_move_groups(kernel, groups, *kernel_spec[:2]), kernel_spec[2:])
    result = lax.conv_general_dilated(
        ct,
        cast(mirrored, ct.dtype),
        window_strides=params["lhs_dilation"],
        padding=[reverse_window_padding(*spans) for spans in _spans(image, kernel, ct, params)],
        lhs_dilation=params["window_strides"],
        rhs_dilation=params["rhs_dilation"],
        dimension_numbers=lax.ConvDimensionNumbers(out_spec, _swap_roles(kernel_spec), image_spec),
        feature_group_count=groups,
        precision=params["precision"],
    )
    result = _move_groups(result, params["batch_group_count"], image_spec[1], image_spec[0])
    return cast(result, image.dtype)


def _kernel(ct: Array, out: Array, image: Array, kernel: Array, **params: Any) -> Array:
    """Slides `ct` over the image, and sums over the batch as if it were the features."""
    if 0 in (ct.size, image.size, kernel.size):
        return zeros_like(kernel)
    image_spec, kernel_spec, out_spec = map(_swap_roles, params["dimension_numbers"])
    result = lax.conv_general_dilated(
        cast(image, ct.dtype),
        ct,
        window_strides=params["rhs_dilation"],
        padding=[
            (before, kernel_span + ct_span - 1 - image_span - before)
            for image_span, kernel_span, ct_span, before in _spans(image, kernel, ct, params)
        ],
        lhs_dilation=params["lhs_dilation"],
        rhs_dilation=params["window_strides"],
        dimension_numbers=lax.ConvDimensionNumbers(image_spec, out_spec, kernel_spec),
        feature_group_count=params["batch_group_count"],
        batch_group_count=params["feature_group_count"],
        precision=params["precision"],
    )
    return cast(result, kernel.dtype)


define(lax.conv_general_dilated_p, _image, _kernel, covers=has_plain_precision)
