"""Printing of run-time values."""

import builtins
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from anfgrad.ir import ops
from anfgrad.ir.carrier import carry
from anfgrad.ir.jax_compat import is_tracing
from anfgrad.ir.lengths import is_symbolic
from anfgrad.ir.types import TOKEN
from anfgrad.tracer.control_flow.session import on_this_path
from anfgrad.tracer.parameter import Parameter


def print(*values: Any, **options: Any) -> None:
    """The builtin `print`, of run-time values: once for each execution, in program order."""
    leaves, build = _flatten(values)
    leaves = [leaf.value if isinstance(leaf, Parameter) else leaf for leaf in leaves]
    kinds: list[Callable[[Any], Any]] = [int if is_symbolic(leaf) else _on_host for leaf in leaves]
    leaves = [jnp.asarray(leaf) if is_symbolic(leaf) else leaf for leaf in leaves]
    is_traced = [isinstance(leaf, jax.core.Tracer) for leaf in leaves]
    known = [None if traced else leaf for leaf, traced in zip(leaves, is_traced, strict=True)]

    def write(is_taken: Any, *arrays: Any) -> None:
        if not is_taken:  # Under `vmap`, every lane runs every branch.
            return
        rest = iter(arrays)
        shown = [next(rest) if traced else x for x, traced in zip(known, is_traced, strict=True)]
        builtins.print(*build(kind(x) for kind, x in zip(kinds, shown)), **options)

    if is_tracing():
        traced = [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]
        carry(ops.Print(write), [on_this_path()(np.True_), *traced, None], [TOKEN])
    else:
        jax.effects_barrier()
        write(True)


def _flatten(tree: Any) -> tuple[list[Any], Callable[[Iterator[Any]], Any]]:
    """The leaves, and what builds the tree from others. Dicts keep their order, unlike JAX's."""
    parts, structure = jax.tree.flatten(tree, is_leaf=lambda x: type(x) is dict)
    leaves: list[Any] = []
    builders: list[Callable[[Iterator[Any]], Any]] = []
    for part in parts:
        inner, build = _flatten_dict(part) if type(part) is dict else ([part], next)
        leaves += inner
        builders.append(build)
    return leaves, lambda rest: jax.tree.unflatten(structure, [build(rest) for build in builders])


def _flatten_dict(items: dict[Any, Any]) -> tuple[list[Any], Callable[[Iterator[Any]], Any]]:
    keys, (leaves, build) = list(items), _flatten(list(items.values()))
    return leaves, lambda rest: dict(zip(keys, build(rest), strict=True))


def _on_host(value: Any) -> Any:
    is_plain = isinstance(value, jax.Array) and isinstance(value.dtype, np.dtype)
    return np.asarray(value) if is_plain else value
