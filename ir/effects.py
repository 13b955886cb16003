"""The JAX effects that our effectful nodes wear while JAX traces them.

`scan`, `cond` and `while` reject an effect class that they do not know, so we borrow two.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.experimental import io_callback
from jax.extend.core import Primitive

# A feature of graphs that use refs or named axes. JAX must see those equations itself, so such a
# graph cannot travel through a trace as one opaque node.
UNPORTABLE = "unportable"

# These give another result on every run, though JAX lists no effect for them.
UNREPEATABLE_PRIMITIVES = frozenset({"rng_uniform"})


def _effect_of(action: Callable[[], Any]) -> Any:
    (effect,) = jax.make_jaxpr(action)().effects
    return effect


@functools.cache
def read_or_print() -> Any:
    return _effect_of(lambda: jax.debug.print("", ordered=True))


@functools.cache
def write() -> Any:
    """JAX refuses this one where `vmap` would run a branch that is not taken."""
    return _effect_of(lambda: io_callback(print, None, ordered=True))


@functools.cache
def portable() -> frozenset[Any]:
    unordered = (lambda: jax.debug.print(""), lambda: io_callback(print, None))
    return frozenset({read_or_print(), write(), *map(_effect_of, unordered)})


def observable(primitive: Primitive, jax_effects: Iterable[Any]) -> frozenset[Any]:
    """The effects that matter to order. Naming an axis is an effect only for JAX's type checker."""
    if primitive.name in UNREPEATABLE_PRIMITIVES:
        return frozenset({primitive})
    return frozenset(e for e in jax_effects if type(e).__name__ != "NamedAxisEffect")
