"""All that the tracer takes from Flax, both NNX and linen, without Flax's promise.

tests/tracer/nnx/test_flax_compat.py checks each fact, so a Flax that changes one fails there. Flax
is never imported here: a program that has not imported it has none of its objects.
"""

import sys
import traceback
from typing import Any

import jax

from anfgrad.tracer.objects import ATTRIBUTE, Part, attributes, instance_fields, unnamed


def loaded_nnx() -> Any:
    """`flax.nnx`, or None if the user has not imported it."""
    return sys.modules.get("flax.nnx")


def namespace(module: object) -> dict[str, Any]:
    """All the state of an NNX module, with Flax's own bookkeeping. Writing here skips its checks.

    The bookkeeping is a pytree. Unflattening that ties the module to the trace that is running, as
    `nnx.merge` does.
    """
    return vars(module)


def is_bookkeeping(name: str) -> bool:
    """Whether this entry of a module's `namespace` is Flax's own, and no attribute of the model."""
    return name.startswith("_pytree__")


def empty_module(kind: type) -> Any:
    """An NNX module that is complete once its `namespace` is filled."""
    return object.__new__(kind)


def empty_variable(kind: Any, metadata: dict[str, Any]) -> Any:
    """A Variable of the running trace, made without its hooks, that awaits `set_raw_value`."""
    return kind.from_metadata(None, metadata)


def require_mutable(module: object) -> None:
    """Raise Flax's error if the module is from an outer trace. Only `setattr` checks that."""
    base = loaded_nnx().Pytree
    base.__setattr__(module, "anfgrad_probe", None)
    base.__delattr__(module, "anfgrad_probe")


def is_graph_prefix(entry: Any) -> bool:
    """Whether `nnx.prefix` made it in graph mode. Its `.state` then nests its values by path."""
    return type(entry).__name__ == "TreeState" and type(entry).__module__.startswith("flax.")


def refused_objects(error: Exception) -> list[object] | None:
    """None, unless Flax raised `error` for a change to an object from an outer trace.

    Then these are the `self` of each frame, innermost first, and that object is among them.
    """
    if type(error).__name__ != "TraceContextError":
        return None
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return [frame.f_locals.get("self") for frame in reversed(frames)]


def linen_state(value: Any) -> list[Part] | None:
    """A linen module's or scope's fields, variables and count of keys drawn. None for the rest.

    Its other attributes are bookkeeping, which any call changes.
    """
    linen = sys.modules.get("flax.linen")
    if linen and isinstance(value, linen.Module):
        fields = instance_fields(value)
        own = {name: fields.get(name) for name in value.__dataclass_fields__ if name != "parent"}
        return [*attributes(own), *unnamed(type(value)), *(linen_state(value.scope) or [])]
    if linen and isinstance(value, sys.modules["flax.core"].Scope):
        variables = jax.tree.leaves_with_path(value.root.variables())
        parts = [(".variables{}", jax.tree_util.keystr(path), leaf) for path, leaf in variables]
        return [*parts, (ATTRIBUTE, "rng_counters", _total(value.root.rng_counters))]
    return None


def _total(counters: dict[Any, Any] | int) -> int:
    return sum(map(_total, counters.values())) if isinstance(counters, dict) else counters
