"""Lets the wrappers of one function share its traces and executables, for as long as it lives."""

import functools
import sys
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any

import jax
import numpy as np

from anfgrad.compiler.options import Options
from anfgrad.dispatch.traces import Traces

# Traces refer to their function, so a table of weak references would keep every function alive.
_ATTRIBUTE = "_anfgrad_traces"
_MOST_OPTIONS, _MOST_KINDS = 4, 32


class _Shelf:
    """The traces of one function, for each of the options that it was last compiled with."""

    generation = 0

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn, self._generation = fn, _Shelf.generation
        self._entries: list[tuple[Options, Traces]] = []

    def traces(self, options: Options) -> Traces:
        entries = self._entries if self._generation == _Shelf.generation else []
        found = next((traces for known, traces in entries if known == options), None)
        found = found or Traces(self.fn, options)
        others = [entry for entry in entries if entry[1] is not found]
        self._entries, self._generation = (
            [(options, found), *others][:_MOST_OPTIONS],
            _Shelf.generation,
        )
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a deep copy of the function takes none of them."""
        return bool, ()


def shared_traces(fn: Callable[..., Any], options: Options) -> Traces:
    if isinstance(fn, FunctionType | functools.partial):
        shelf = vars(fn).get(_ATTRIBUTE)
        if not shelf or shelf.fn is not fn:  # `functools.wraps` copies attributes.
            shelf = vars(fn)[_ATTRIBUTE] = _Shelf(fn)
        return shelf.traces(options)
    module = sys.modules.get(getattr(fn, "__module__", None) or "")
    if getattr(module, getattr(fn, "__name__", ""), None) is fn:  # As `jnp.sin` is.
        return _shelf_for(_Kind(id(fn), fn)).traces(options)
    return Traces(fn, options)


def traces_of_a_kind(module: Callable[..., Any], options: Options) -> Traces | None:
    """For an Equinox module with arrays: those of all modules that differ only in their arrays."""
    equinox = sys.modules.get("equinox")
    if equinox is None or not isinstance(module, equinox.Module):
        return None
    structure: Any
    leaves, structure = jax.tree.flatten(module)
    rest = tuple(None if isinstance(x, jax.Array) else x for x in leaves)
    if all(x is not None for x in rest) or any(isinstance(x, np.ndarray) for x in rest):
        return None
    try:
        return _shelf_for(_Kind((structure, rest), structure.unflatten(rest))).traces(options)
    except TypeError:  # An unhashable leaf cannot be part of a signature.
        return None


class _Kind:
    def __init__(self, key: Hashable, fn: Callable[..., Any]) -> None:
        self.key, self.fn = key, fn

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Kind) and self.key == other.key


@functools.lru_cache(maxsize=_MOST_KINDS)
def _shelf_for(kind: _Kind) -> _Shelf:
    return _Shelf(kind.fn)


def stop_sharing() -> None:
    """Wrappers that are made from now on share nothing with earlier ones."""
    _Shelf.generation += 1
