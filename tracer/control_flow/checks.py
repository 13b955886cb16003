"""Checks that fail at run time, and the text that they and `print` show."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from anfgrad.tracer.control_flow.branches import stage_branch
from anfgrad.tracer.control_flow.python_types import Tracer
from anfgrad.tracer.control_flow.session import on_this_path
from anfgrad.tracer.control_flow.site import Site

_CONVERSIONS: dict[str | None, Callable[[Any], Any]] = {"r": repr, "s": str, "a": ascii}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Field:
    """One `{value!conversion:spec}` of an f-string, whose value is traced."""

    value: Any
    conversion: str | None = dataclasses.field(metadata={"static": True})
    spec: str = dataclasses.field(metadata={"static": True})

    def __str__(self) -> str:
        convert = _CONVERSIONS.get(self.conversion, lambda value: value)
        return format(convert(self.value), self.spec)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Text:
    """An f-string that is formatted once its traced values are known."""

    pieces: tuple[str | Field, ...]

    def __str__(self) -> str:
        return "".join(map(str, self.pieces))


def holds_tracer(value: Any) -> bool:
    try:
        return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(value))
    except (TypeError, ValueError, RecursionError):  # Not every printable value is a sound pytree.
        return False


def field(value: Any, conversion: str | None, spec: str) -> Field | str:
    piece = Field(value, conversion, spec)
    return piece if holds_tracer(value) else str(piece)


def text(*pieces: str | Field) -> Text | str:
    return str(Text(pieces)) if all(isinstance(p, str) for p in pieces) else Text(pieces)


def text_now(message: Any) -> Any:
    return str(message) if isinstance(message, Text) else message


def check_at_run_time(site: Site, condition: Any, message: Callable[[], Any]) -> None:
    """Stop the program where `condition` is false. The host is called only then."""

    def fail() -> None:
        leaves, structure = jax.tree.flatten(message())
        traced = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, Tracer)}
        static = [None if index in traced else leaf for index, leaf in enumerate(leaves)]

        def report(failed: Any, values: dict[int, Any]) -> None:
            if failed:
                shown = (np.asarray(values[i]) if i in values else s for i, s in enumerate(static))
                raise AssertionError(f"{site.where}: {jax.tree.unflatten(structure, shown)}")

        jax.debug.callback(report, on_this_path()(True), traced)

    stage_branch(site, jnp.asarray(condition), lambda: None, fail, [message])
