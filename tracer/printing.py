"""Printing of run-time values."""

import builtins
from typing import Any

import jax
import numpy as np

from anfgrad.ir import ops
from anfgrad.ir.carrier import carry
from anfgrad.ir.types import TOKEN
from anfgrad.tracer.context import is_tracing
from anfgrad.tracer.parameter import Parameter


def print(*values: Any, **options: Any) -> None:
    """The builtin `print`, of run-time values: once for each execution, in program order."""
    leaves, structure = jax.tree.flatten(_in_order(values))
    leaves = [leaf.value if isinstance(leaf, Parameter) else leaf for leaf in leaves]
    is_traced = [isinstance(leaf, jax.core.Tracer) for leaf in leaves]
    known = [None if traced else leaf for leaf, traced in zip(leaves, is_traced, strict=True)]

    def write(*arrays: Any) -> None:
        rest = iter(arrays)
        shown = [next(rest) if traced else x for x, traced in zip(known, is_traced, strict=True)]
        builtins.print(*jax.tree.unflatten(structure, map(_on_host, shown)), **options)

    if is_tracing():
        traced = [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]
        carry(ops.Print(write), [*traced, None], [TOKEN])
    else:
        jax.effects_barrier()
        write()


@jax.tree_util.register_pytree_node_class
class _Ordered:
    """A dict that comes back from flattening in its own order, where JAX would sort it."""

    def __init__(self, items: dict[Any, Any]) -> None:
        self.items = items

    def tree_flatten(self) -> tuple[Any, Any]:
        return _in_order(list(self.items.values())), tuple(self.items)

    @classmethod
    def tree_unflatten(cls, keys: Any, values: Any) -> dict[Any, Any]:
        return dict(zip(keys, values, strict=True))


def _in_order(tree: Any) -> Any:
    return jax.tree.map(
        lambda x: _Ordered(x) if type(x) is dict else x, tree, is_leaf=lambda x: type(x) is dict
    )


def _on_host(value: Any) -> Any:
    is_plain = isinstance(value, jax.Array) and isinstance(value.dtype, np.dtype)
    return np.asarray(value) if is_plain else value
