"""Pads the axes that vary between calls up to a few sizes, and gives the function their masks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from anfgrad.ir.errors import refuse
from anfgrad.tracer.functions import positional_names
from anfgrad.tracer.leaves import broadcast_prefix, is_array
from anfgrad.tracer.python_compat import parameters_of


class Pad:
    """One axis whose length varies. It is padded by repeating its last entry.

    Args:
        axes: For each argument that has the axis, its position there, as in `{"x": 0, "y": 0}`.
            For a pytree it is one position, or a tree prefix of them with None for no axis.
        sizes: The lengths to pad up to. A number stands for its multiples, None for powers of two.
        mask: The function's argument that gets a boolean vector, True where the entries are real.
        results: Where the results have the axis, as a tree prefix. Those are cut back to length.
    """

    def __init__(
        self,
        axes: Mapping[str, Any],
        sizes: int | Iterable[int] | None = None,
        *,
        mask: str = "mask",
        results: Any = None,
    ) -> None:
        if not isinstance(axes, Mapping) or not axes or not _are_integers(jax.tree.leaves(axes)):
            refuse(f"ag.Pad is given the axes {axes!r}.", 'Write them as in {"x": 0, "y": 0}.')
        listed = list(sizes) if isinstance(sizes, Iterable) else [1 if sizes is None else sizes]
        if not listed or not _are_integers(listed) or min(listed) < 1:
            refuse(f"ag.Pad is given the sizes {sizes!r}.", "Give positive whole numbers.")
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


class Padder:
    """Applies a function's `Pad`s to its calls."""

    def __init__(self, fn: Callable[..., Any], pads: Sequence[Pad]) -> None:
        self._pads = pads
        parameters = parameters_of(fn)
        self._position = {name: i for i, name in enumerate(positional_names(fn))}
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        masks = [pad.mask for pad in pads]
        if len(set(masks)) < len(masks):
            refuse("two padded axes share the name of a mask.", "Give each ag.Pad its own `mask=`.")
        for name in (*(name for pad in pads for name in pad.axes), *masks):
            if name not in parameters and not takes_any:
                add = f"Add `*, {name}` to its arguments, or choose" if name in masks else "Choose"
                refuse(
                    f"ag.Pad names `{name}`, but the function has no such argument.",
                    f"{add} from ({', '.join(parameters)}).",
                )

    def pad(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any], list[int]]:
        """The padded arguments with the masks among them, and each axis's real length."""
        given: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        lengths = []
        for pad in self._pads:
            if self._slot(pad.mask, given) is not None:
                refuse(
                    f"`{pad.mask}` is passed, but ag.Pad makes it.",
                    "Leave it out of the call, and put it last among the function's arguments.",
                )
            slots = {name: self._slot(name, given) for name in pad.axes}
            trees = {
                slot: _Axes(given[slot], pad.axes[name], name)
                for name, slot in slots.items()
                if slot is not None
            }
            length = _common_length(trees.values(), pad)
            size = pad.size_for(length)
            given.update((slot, tree.resized(size)) for slot, tree in trees.items())
            given[pad.mask] = np.arange(size) < length
            lengths.append(length)
        keywords = {name: value for name, value in given.items() if isinstance(name, str)}
        return [given[i] for i in range(len(args))], keywords, lengths

    def cut(self, result: Any, lengths: Sequence[int]) -> Any:
        for pad, length in zip(self._pads, lengths, strict=True):
            if pad.results is not None:
                tree, size = _Axes(result, pad.results, "results"), pad.size_for(length)
                if wrong := [name for name, found in tree.lengths().items() if found != size]:
                    refuse(
                        f"`{wrong[0]}` does not have the padded length {size} where ag.Pad says.",
                        "Give None in `results=` for what does not have the axis.",
                    )
                result = tree.resized(length)
        return result

    def _slot(self, name: str, given: Mapping[int | str, Any]) -> int | str | None:
        """The keyword or the position by which the call passes this argument, if it does."""
        return next((slot for slot in (name, self._position.get(name)) if slot in given), None)


class _Axes:
    """A pytree, and where its arrays have one axis. Scalars and static leaves have none."""

    def __init__(self, tree: Any, prefix: Any, name: str) -> None:
        self._structure: PyTreeDef
        with_paths, self._structure = jax.tree.flatten_with_path(tree)
        self._leaves = [leaf for _, leaf in with_paths]
        self._axes: dict[int, tuple[int, str]] = {}
        for i, axis in enumerate(broadcast_prefix(prefix, self._structure, f"pad of {name}")):
            path, leaf = with_paths[i]
            if axis is not None and is_array(leaf) and leaf.shape:
                self._axes[i] = axis, name + jax.tree_util.keystr(path)
                if not -len(leaf.shape) <= axis < len(leaf.shape):
                    refuse(
                        f"`{self._axes[i][1]}` has the shape {leaf.shape}, with no axis {axis}.",
                        "Give ag.Pad a tree prefix of axes, with None for this leaf.",
                    )

    def lengths(self) -> dict[str, int]:
        return {name: self._leaves[i].shape[axis] for i, (axis, name) in self._axes.items()}

    def resized(self, size: int) -> Any:
        leaves = list(self._leaves)
        for i, (axis, _) in self._axes.items():
            leaves[i] = _resized(leaves[i], axis, size)
        return self._structure.unflatten(leaves)


def _common_length(trees: Iterable[_Axes], pad: Pad) -> int:
    named = {length: name for tree in trees for name, length in tree.lengths().items()}
    if len(named) != 1:
        found = " and ".join(f"{length} in `{name}`" for length, name in named.items())
        refuse(
            f"the padded axis has length {found}." if named else f"{[*pad.axes]} hold no array.",
            "List in one ag.Pad only the arrays that share that axis.",
        )
    return next(iter(named))


def _resized(array: Any, axis: int, size: int) -> Any:
    """Cut the axis, or pad it with its last entry. Zeros could give NaNs in a log or a norm."""
    shape = list(array.shape)
    length, shape[axis] = shape[axis], size
    if length == size:
        return array
    if isinstance(array, jax.ShapeDtypeStruct):
        return array.update(shape=tuple(shape))
    rows = np.minimum(np.arange(size), length - 1)
    if isinstance(array, jax.core.Tracer) or jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jnp.take(array, rows, axis) if length else jnp.zeros_like(array, shape=shape)
    # On the device, every new length would compile a kernel of its own.
    resized = np.take(np.asarray(array), rows, axis) if length else np.zeros(shape, array.dtype)
    if isinstance(array, jax.Array):
        is_on_one = array.committed and len(array.devices()) == 1
        return jax.device_put(resized, array.sharding if is_on_one else None)
    return resized


def _are_integers(values: Sequence[Any]) -> bool:
    return all(isinstance(value, int | np.integer) for value in values)
