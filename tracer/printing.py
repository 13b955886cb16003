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
    leaves, structure = jax.tree.flatten(values)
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


def _on_host(value: Any) -> Any:
    is_plain = isinstance(value, jax.Array) and isinstance(value.dtype, np.dtype)
    return np.asarray(value) if is_plain else value
