"""Finds an axis in the arrays of a pytree, and pads it or cuts it."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from anfgrad.ir.errors import refuse
from anfgrad.tracer.leaves import broadcast_prefix, is_array, prefix_pairs
from anfgrad.tracer.nnx.calls import holds_objects
from anfgrad.tracer.nnx.heap import is_object


class Axes:
    """A pytree, and where its arrays have one axis. Scalars and static leaves have none."""

    def __init__(self, tree: Any, prefix: Any, name: str) -> None:
        self._tree, self._holds_objects = tree, holds_objects(tree)
        self._structure: PyTreeDef
        with_paths, self._structure = jax.tree.flatten_with_path(tree)
        self._leaves = [leaf for _, leaf in with_paths]
        self.places: list[tuple[int, int, str]] = []  # Each leaf's position, axis and name.
        for i, axes in enumerate(_axes_of_leaves(prefix, self._structure, f"pad of {name}")):
            path, leaf = with_paths[i]
            for axis in axes if is_array(leaf) and leaf.shape else ():
                self.places.append((i, axis % len(leaf.shape), name + jax.tree_util.keystr(path)))
                if not -len(leaf.shape) <= axis < len(leaf.shape):
                    refuse(
                        f"`{self.places[-1][2]}` has the shape {leaf.shape}, with no axis {axis}.",
                        "Give ag.Pad a tree prefix of axes, with None for this leaf.",
                    )

    def is_within_an_object(self) -> bool:
        if not self._holds_objects:
            return False
        parts = jax.tree.leaves(self._tree, is_object)
        flags = [is_object(part) for part in parts for _ in jax.tree.leaves(part)]
        return any(flags[i] for i, *_ in self.places)

    def lengths(self) -> list[tuple[str, int]]:
        return [(name, self._leaves[i].shape[axis]) for i, axis, name in self.places]

    def mapped(self, change: Callable[[Any, int, Any], Any], size: Any) -> Any:
        """The tree, with `change(array, axis, size)` for each array that has the axis."""
        leaves = list(self._leaves)
        for i, axis, _ in self.places:
            leaves[i] = change(leaves[i], axis, size)
        tree = self._structure.unflatten(leaves)
        if not self._holds_objects:
            return tree
        return jax.tree.map(_original, self._tree, tree, is_leaf=is_object)


def _original(old: Any, new: Any) -> Any:
    """An NNX object must stay itself, or what the function writes to it is lost."""
    is_same = all(map(operator.is_, jax.tree.leaves(old), jax.tree.leaves(new)))
    return old if is_same else new


def _axes_of_leaves(prefix: Any, structure: PyTreeDef, option: str) -> list[tuple[int, ...]]:
    """A tuple of positions is for one array, or else is a prefix itself."""

    def is_positions(entry: Any) -> bool:
        return type(entry) is tuple and all(isinstance(x, int | np.integer) for x in entry)

    found: list[tuple[int, ...]] = []
    tree = structure.unflatten([0] * structure.num_leaves)
    for entry, part in prefix_pairs(prefix, tree, option, is_positions):
        if is_positions(entry) and type(part) is int:
            found.append(entry)
        else:
            each = broadcast_prefix(entry, jax.tree.structure(part), option)
            found += [() if axis is None else (axis,) for axis in each]
    return found


def resized(array: Any, axis: int, size: int) -> Any:
    """Cut the axis, or pad it with its last entry. Zeros could give NaNs in a log or a norm."""
    shape = list(array.shape)
    length, shape[axis] = shape[axis], size
    if length == size:
        return array
    if isinstance(array, jax.ShapeDtypeStruct):
        return array.update(shape=tuple(shape))
    rows = np.minimum(np.arange(size), length - 1)
    if _stays_on_device(array):
        return jnp.take(array, rows, axis) if length else jnp.zeros_like(array, shape=shape)
    result = np.take(np.asarray(array), rows, axis) if length else np.zeros(shape, array.dtype)
    if isinstance(array, jax.Array):
        keeps_place = array.committed and divides(array.sharding, shape)
        return jax.device_put(result, array.sharding if keeps_place else None)
    return result


def divides(sharding: jax.sharding.Sharding, shape: Sequence[int]) -> bool:
    try:
        sharding.shard_shape(tuple(shape))
    except ValueError:
        return False
    return True


def _stays_on_device(array: Any) -> bool:
    """There each new length compiles a small kernel, but the host need not wait for a card."""
    if isinstance(array, jax.core.Tracer):
        return True
    if not isinstance(array, jax.Array):
        return False
    first, *others = array.devices()
    is_numpy_s = not (jnp.issubdtype(array.dtype, jax.dtypes.prng_key) or array.weak_type)
    return not is_numpy_s or (first.platform != "cpu" and not others)
