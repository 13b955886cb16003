"""`Pad`: an axis that varies between calls, and the few sizes that it is padded up to."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from anfgrad.ir.errors import refuse


class Pad:
    """One axis whose length varies. It is padded by repeating its last entry.

    Args:
        axes: For each argument that has the axis, its position there, as in `{"x": 0, "y": 0}`.
            For a pytree it is one position, or a tree prefix of them with None for no axis.
            An array that has the axis twice takes a tuple of positions.
        sizes: The lengths to pad up to. A number stands for its multiples, None for powers of two.
        mask: The function's argument that gets a boolean vector, True where the entries are real.
            With None the function takes no mask: the compiler masks, and cuts the results back.
        results: Where the results have the axis, as a tree prefix. Those are cut back to length.
    """

    def __init__(
        self,
        axes: Mapping[str, Any],
        sizes: int | Iterable[int] | None = None,
        *,
        mask: str | None = "mask",
        results: Any = None,
    ) -> None:
        if not isinstance(axes, Mapping) or not axes or not _are_integers(jax.tree.leaves(axes)):
            refuse(f"ag.Pad is given the axes {axes!r}.", 'Write them as in {"x": 0, "y": 0}.')
        listed = list(sizes) if isinstance(sizes, Iterable) else [1 if sizes is None else sizes]
        if not listed or not _are_integers(listed) or min(listed) < 1:
            refuse(f"ag.Pad is given the sizes {sizes!r}.", "Give positive whole numbers.")
        if mask is None and results is not None:
            refuse("ag.Pad is given `results` with mask=None.", "Leave it out: they are found.")
        self.axes, self.mask, self.results = dict(axes), mask, results
        self.sizes = sorted(listed) if isinstance(sizes, Iterable) else sizes

    def size_for(self, length: int) -> int:
        if self.sizes is None:
            return 1 << max(length - 1, 0).bit_length()
        if not isinstance(self.sizes, list):
            return max(-(-length // self.sizes), 1) * self.sizes
        if length > self.sizes[-1]:
            refuse(
                f"the padded axis of `{next(iter(self.axes))}` has length {length}, and the "
                f"largest size is {self.sizes[-1]}.",
                "Add a size to its ag.Pad, or cut the input.",
            )
        return next(size for size in self.sizes if size >= length)


def _are_integers(values: Sequence[Any]) -> bool:
    return all(isinstance(value, int | np.integer) for value in values)
