"""Which leaves of a pytree are traced, and which are static."""

import enum
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from anfgrad.ir.errors import CompileError
from anfgrad.ir.lengths import is_symbolic
from anfgrad.ir.source import here

NUMBERS = (bool, int, float, complex)


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSU"
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | jax.Ref | jax.core.Tracer)


def traced_flags(leaves: Sequence[Any], structure: PyTreeDef) -> list[bool]:
    """Python numbers are traced as under `jax.jit`, but not inside an Equinox module."""
    flags = [is_array(leaf) for leaf in leaves]
    for i, leaf in enumerate(leaves):
        if not flags[i] and _is_number(leaf):
            flags[i] = not _inside_equinox(structure)[i]
    return flags


def _is_number(leaf: Any) -> bool:
    return is_symbolic(leaf) or (isinstance(leaf, NUMBERS) and not isinstance(leaf, enum.Enum))


@functools.lru_cache(maxsize=256)
def _inside_equinox(structure: PyTreeDef) -> tuple[bool, ...]:
    equinox = sys.modules.get("equinox")

    def walk(node: PyTreeDef) -> list[bool]:
        data = node.node_data()
        if equinox is None or data is None:
            return [False] * node.num_leaves
        if issubclass(data[0], equinox.Module):
            return [True] * node.num_leaves
        return [flag for child in node.children() for flag in walk(child)]

    return tuple(walk(structure))


def exact_key(value: Any) -> tuple[Any, ...]:
    """A key under which 1, 1.0 and True differ, as do 0.0 and -0.0."""
    if isinstance(value, tuple):
        return (type(value), *map(exact_key, value))
    is_inexact = isinstance(value, float | complex | np.inexact)
    return type(value), repr(value) if is_inexact else value


def broadcast_prefix(prefix: Any, structure: PyTreeDef, option: str) -> list[Any]:
    """For each leaf of `structure`, its entry in a tree prefix such as `out_shardings`."""
    pairs = prefix_pairs(prefix, structure.unflatten([0] * structure.num_leaves), option)
    return [entry for entry, subtree in pairs for _ in jax.tree.leaves(subtree)]


def prefix_pairs(
    prefix: Any, tree: Any, option: str, is_entry: Callable[[Any], bool] = lambda _: False
) -> list[tuple[Any, Any]]:
    """Each entry of a tree prefix, with the part of `tree` that it describes."""
    structure: PyTreeDef
    entries, structure = jax.tree.flatten(prefix, is_leaf=lambda x: x is None or is_entry(x))
    try:
        return list(zip(entries, structure.flatten_up_to(tree), strict=True))
    except ValueError as error:
        cause = f"`{option}` is not a tree prefix of what it describes: {error}"
        raise CompileError(cause, "Give one entry for all, or one for each.", here()) from None


class Template:
    """A pytree with holes where its traced leaves were."""

    def __init__(self, leaves: Sequence[Any], structure: PyTreeDef, holes: Sequence[bool]) -> None:
        self.structure = structure
        self.holes = [i for i, hole in enumerate(holes) if hole]
        self.leaves = [None if hole else leaf for leaf, hole in zip(leaves, holes, strict=True)]

    def fill(self, values: Sequence[Any]) -> Any:
        if len(self.holes) == len(self.leaves):
            return self.structure.unflatten(values)
        leaves = list(self.leaves)
        for i, value in zip(self.holes, values, strict=True):
            leaves[i] = value
        return self.structure.unflatten(leaves)


def static_fields(structure: PyTreeDef) -> list[Any]:
    """The objects in the static parts of a pytree, and of its NNX modules."""
    found = {}
    pending: list[Any] = [structure]
    while pending:
        value = pending.pop()
        if isinstance(value, PyTreeDef):
            kind, static = value.node_data() or (None, ())
            pending += [*value.children(), tuple(static) if kind is dict else static]
        elif isinstance(value, tuple):
            pending += value
        else:
            found[id(value)] = value
    return list(found.values())
