"""JAX's settings: which of them select a trace, and those that our own array code runs under.

The settings around a pass need not be those that an equation was traced under, as when a float32
step holds a float64 region. So our array code takes what it needs from the values themselves.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple, ParamSpec, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from anfgrad.ir import jax_compat, ops
from anfgrad.ir.jax_compat import TraceContext

P = ParamSpec("P")
T = TypeVar("T")
_WIDE = frozenset(map(np.dtype, ("float64", "complex128", "int64", "uint64")))


class Settings(NamedTuple):
    """Equal wherever `jax.jit` would reuse both its trace and its executable."""

    context: TraceContext
    mesh: Mesh | None  # With its devices, which the context leaves out. Unknown within a trace.
    generator: str  # `jax.jit` overlooks this one, and would go on drawing from the old.

    def changes_since(self, old: "Settings") -> list[tuple[str, object, object]]:
        """The name, old value and new value of each setting that differs and has a name."""
        was, now = (
            {**each.context.values, "mesh": each.mesh, "jax_default_prng_impl": each.generator}
            for each in (old, self)
        )
        return [(name, was[name], now[name]) for name in was if was[name] != now.get(name)]


def settings() -> Settings:
    context = jax_compat.trace_context()
    mesh = jax.sharding.get_mesh() if context.has_mesh and not jax_compat.is_tracing() else None
    return Settings(context, mesh, jax.default_prng_impl.value)


def cached_by_settings(maxsize: int) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`lru_cache` for a function that traces, and so gives another result under other settings."""

    def decorate(fn: Callable[P, T]) -> Callable[P, T]:
        cached = functools.lru_cache(maxsize)(lambda _, *args, **kwargs: fn(*args, **kwargs))
        return lambda *args, **kwargs: cached(jax_compat.trace_context(), *args, **kwargs)

    return decorate


def is_wide(thing: object) -> bool:
    """Whether a type, a dtype or a primitive's parameters need JAX's 64-bit mode."""
    if isinstance(thing, ops.Prim):
        return any(
            isinstance(value, np.dtype) and value in _WIDE for value in thing.params.values()
        )
    dtype = thing if isinstance(thing, np.dtype) else getattr(thing, "dtype", None)
    return dtype in _WIDE


def keeping_width(*things: object) -> contextlib.AbstractContextManager[object]:
    """JAX would otherwise narrow the 64-bit ones among these to 32 bits, without a word."""
    is_needed = not jax.enable_x64.value and any(map(is_wide, things))
    return jax.enable_x64(True) if is_needed else contextlib.nullcontext()


@contextlib.contextmanager
def for_our_code(*things: Hashable) -> Iterator[None]:
    """A product of ours has its equation's precision, and the user's strictness is not for us."""
    with (
        keeping_width(*things),
        jax.default_matmul_precision(None),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield
