"""Reductions, running sums and sorts: padding becomes what the operation ignores."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from anfgrad.ir.analysis.axis_flow import CUMULATIVE
from anfgrad.ir.lengths import is_symbolic
from anfgrad.passes.masking.rules.moves import flipped
from anfgrad.passes.masking.rules.registry import rule
from anfgrad.passes.masking.site import Site, extreme


def ignored_by(name: str, dtype: Any) -> Any:
    if name.endswith(("max", "min")):
        return extreme(dtype, is_highest=name.endswith("min"))
    return ~np.zeros((), dtype) if name == "reduce_and" else int(name.endswith("prod"))


@rule(*(f"reduce_{name}" for name in ("max", "min", "prod", "and", "or", "xor")))
@rule("argmax", "argmin")
def _reduce(site: Site, x: Array, *, axes: Sequence[int], **_: Any) -> Sequence[Array]:
    fill = ignored_by(site.equation.op.name, x.dtype)
    return site.bind(site.masked(x, site.layouts[0], axes, fill))


@rule(*CUMULATIVE)
def _accumulate(site: Site, x: Array, *, axis: int, reverse: bool) -> Array:
    """Going forward, the padding comes too late to matter, unless a gradient comes back."""
    length, name = site.result_shape[axis], site.equation.op.name
    if not is_symbolic(length) or not (reverse or any(site.active)):
        return site.bind(x)[0]
    # How ties share a gradient depends on their positions from the start.
    flips = reverse and name not in ("cumsum", "cumprod")
    x = flipped(site, x, axis, length) if flips else x
    x = site.masked(x, site.layouts[0], [axis], int(name == "cumprod"))
    y = site.guarded(site.bind(x, reverse=reverse and not flips)[0], [axis])
    return flipped(site, y, axis, length) if flips else y


@rule("sort")
def _sort(site: Site, *operands: Array, dimension: int, num_keys: int, **_: Any) -> Sequence[Array]:
    if (is_real := site.is_real(site.layouts[0], [dimension])) is None:
        return site.bind(*operands)
    return site.bind(~is_real, *operands, num_keys=num_keys + 1, is_stable=True)[1:]


@rule("top_k")
def _top_k(site: Site, x: Array, *, k: Any, axis: int, **_: Any) -> Sequence[Array]:
    """Of equal entries the first wins, so padding loses even to minus infinity."""
    # In its order, a NaN with the sign set is lower still.
    lowest = extreme(x.dtype, is_highest=False)
    lowest = -np.nan if jnp.issubdtype(x.dtype, jnp.floating) else lowest
    values, indices = site.bind(site.masked(x, site.layouts[0], [axis], lowest), k=site.size(k))
    return site.guarded(values, [axis]), indices
