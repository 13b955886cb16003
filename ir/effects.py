"""The JAX effects that our effectful nodes have while JAX traces them."""

import functools
from collections.abc import Iterable

from jax.extend.core import Primitive

from anfgrad.ir import jax_compat
from anfgrad.ir.jax_compat import Effect

# A feature of graphs that use refs or named axes. JAX must see those equations itself, so such a
# graph cannot travel through a trace as one opaque node.
UNPORTABLE = "unportable"


def read_or_print() -> Effect:
    return jax_compat.debug_effect(ordered=True)


def write() -> Effect:
    """JAX refuses this one where `vmap` would run a branch that is not taken."""
    return jax_compat.io_effect(ordered=True)


@functools.cache
def portable() -> frozenset[Effect]:
    """The effects that an opaque node may have: those of callbacks."""
    kinds = jax_compat.debug_effect, jax_compat.io_effect
    return frozenset(effect(ordered=ordered) for effect in kinds for ordered in (True, False))


def observable(primitive: Primitive, jax_effects: Iterable[Effect]) -> frozenset[Effect]:
    """The effects that matter to order."""
    if primitive.name in jax_compat.UNREPEATABLE:
        return frozenset({primitive})
    return frozenset(e for e in jax_effects if not jax_compat.only_names_an_axis(e))
