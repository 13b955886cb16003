"""What we lean on in Keras, whose layers are no pytrees. Its tests check each fact."""

from types import FunctionType

import jax

from anfgrad.ir.source import library_of
from anfgrad.tracer.objects import instance_fields

_PLAIN = (bool, int, float, str, type(None), FunctionType, jax.Array)
# Keras sets these as it runs, and no result depends on them.
_BOOKKEEPING = frozenset({"_called", "_jax_state_synced", "history", "stop_training"})


def _keras_bases(kind: type) -> frozenset[str]:
    return frozenset(c.__name__ for c in kind.__mro__ if library_of(c.__module__) == "keras")


def is_keras_object(value: object) -> bool:
    """A layer, model, optimizer, loss, metric, variable or dtype policy."""
    return not _keras_bases(type(value)).isdisjoint(("KerasSaveable", "Variable", "DTypePolicy"))


def keras_fields(value: object) -> list[str]:
    """Those that hold its options, its parts and its value, and not the graph of its calls."""
    if "Variable" in _keras_bases(type(value)):
        return ["_value", "_trainable"]
    fields = instance_fields(value).items()
    return [k for k, x in fields if k not in _BOOKKEEPING and (k[0] != "_" or _is_a_part(x))]


def _is_a_part(value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_a_part, value))
    return isinstance(value, _PLAIN) or is_keras_object(value)
