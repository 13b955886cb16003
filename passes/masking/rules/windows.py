"""Convolutions and pooling. The padding of an image becomes that of the window."""

from collections.abc import Sequence
from typing import Any

from jax import Array, lax

from anfgrad.ir.axes import dilated
from anfgrad.ir.lengths import Dimension, is_symbolic
from anfgrad.passes.masking.rules.moves import cropped
from anfgrad.passes.masking.rules.reductions import ignored_by
from anfgrad.passes.masking.rules.registry import check_covered, flows_of, rule
from anfgrad.passes.masking.site import Site, extended, extreme


def _aligned(
    site: Site, x: Array, axis: int, low: Dimension, dilation: int, span: int, fill: Any
) -> tuple[Array, tuple[int, int], int]:
    """The image, its padding and its dilation, for windows over `span` entries from `-low`."""
    least, most = site.bucket.bounds(low)
    if least == most:
        return x, (least, max(span - least - dilated(x.shape[axis], dilation), 0)), dilation
    x = extended(x, axis, 0, 0, fill, between=dilation - 1)
    return site.window(x, axis, -low, span, fill), (0, 0), 1


def _require_fixed(site: Site, *settings: Sequence[Dimension]) -> None:
    if any(is_symbolic(n) for setting in settings for n in setting):
        raise site.refusal("with a window, a stride or groups that vary")


@rule("conv_general_dilated")
def _convolve(site: Site, x: Array, kernel: Array, **params: Any) -> Array:
    specs, equation = params["dimension_numbers"], site.equation
    strides, gaps = params["window_strides"], params["rhs_dilation"]
    groups = params["feature_group_count"], params["batch_group_count"]
    _require_fixed(site, strides, gaps, params["lhs_dilation"], groups)
    flows = flows_of(equation.op, equation.inputs, equation.outputs)
    check_covered(site, flows, *(spec[2:] for spec in specs))
    # An example, or a feature of the result, is summed over only in the other's gradient.
    x = site.masked(x, site.layouts[0], None if site.active[1] else specs[0][1:])
    kernel = site.masked(kernel, site.layouts[1], None if site.active[0] else specs[1][1:])
    padding, dilations = list(params["padding"]), list(params["lhs_dilation"])
    shape = site.bucket.shape(site.result_shape)
    for i, (axis, tap, at) in enumerate(zip(*(spec[2:] for spec in specs), strict=True)):
        if any(map(is_symbolic, (site.shapes[0][axis], site.shapes[1][tap], *padding[i]))):
            span = (shape[at] - 1) * strides[i] + dilated(kernel.shape[tap], gaps[i])
            x, padding[i], dilations[i] = _aligned(
                site, x, axis, padding[i][0], dilations[i], span, 0
            )
    (y,) = site.bind(x, kernel, padding=tuple(padding), lhs_dilation=tuple(dilations))
    return site.guarded(cropped(y, shape))


def _windowed_axes(site: Site, image: int, params: Any) -> list[int]:
    windows, strides = params["window_dimensions"], params["window_strides"]
    _require_fixed(site, windows, strides)
    dilations = params.get("base_dilation", [1] * len(windows))
    return [
        i
        for i, (n, padding) in enumerate(zip(site.shapes[image], params["padding"], strict=True))
        if any(map(is_symbolic, (n, *padding)))
        and (max(windows[i], strides[i], dilations[i]) > 1 or any(padding))
    ]


@rule("reduce_window_sum", "reduce_window_max", "reduce_window_min")
def _pool(site: Site, x: Array, **params: Any) -> Array:
    fill, axes = ignored_by(site.equation.op.name, x.dtype), _windowed_axes(site, 0, params)
    x, shape = site.masked(x, site.layouts[0], axes, fill), site.bucket.shape(site.result_shape)
    padding, dilations = list(params["padding"]), list(params["base_dilation"])
    for i in axes:
        window = dilated(params["window_dimensions"][i], params["window_dilation"][i])
        span = (shape[i] - 1) * params["window_strides"][i] + window
        x, padding[i], dilations[i] = _aligned(site, x, i, padding[i][0], dilations[i], span, fill)
    (y,) = site.bind(x, padding=tuple(padding), base_dilation=tuple(dilations))
    return site.guarded(cropped(y, shape), axes)


@rule("select_and_scatter_add")
def _unpool(site: Site, source: Array, x: Array, **params: Any) -> Array:
    """The gradient of a maximum over windows, as `jax.grad` writes it."""
    fill = extreme(x.dtype, is_highest=params["select_prim"] is lax.le_p)
    axes, padding, shape = _windowed_axes(site, 1, params), list(params["padding"]), x.shape
    source = site.masked(source, site.layouts[0], axes)
    x = site.masked(x, site.layouts[1], axes, fill)
    for i in axes:
        span = (source.shape[i] - 1) * params["window_strides"][i] + params["window_dimensions"][i]
        x, padding[i] = site.window(x, i, -padding[i][0], span, fill), (0, 0)
    (y,) = site.bind(source, x, padding=tuple(padding))
    for i in axes:
        y = site.window(y, i, params["padding"][i][0], shape[i])
    return site.guarded(y, axes)
