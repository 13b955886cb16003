"""Works out the `pad=` that would have spared a function its compilations."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax

from anfgrad.dispatch.reasons import FOR_SHAPES, Signature
from anfgrad.padding import Pad
from anfgrad.tracer.functions import positional_names
from anfgrad.tracer.signature import Arguments

_FOR_PADDED = "Give ag.Pad fewer sizes, and list every axis that varies."


def padding_advice(
    fn: Callable[..., Any],
    arguments: Arguments,
    new: Signature,
    earlier: Sequence[Signature],
    given: Sequence[Pad],
) -> str:
    """Axes whose lengths have been equal in every call are taken to be one."""
    if given:
        return _FOR_PADDED
    alike = [old for old in earlier if old.structure == new.structure]
    groups = defaultdict[tuple[int, ...], dict[int, list[int]]](lambda: defaultdict(list))
    for i, leaf in enumerate(new.leaves):
        shapes = [getattr(each.leaves[i].type, "shape", ()) for each in (new, *alike)]
        same_rank = (shape for shape in shapes if len(shape) == len(shapes[0]))
        for axis, lengths in enumerate(zip(*same_rank, strict=True)):
            if len(set(lengths)) > 1 and not leaf.is_parameter:
                groups[lengths][i].append(axis)
    args, kwargs = arguments.structure.unflatten(range(len(new.leaves)))
    named = {**dict(zip(positional_names(fn), args)), **kwargs}
    pads = []
    for axes in groups.values():
        prefixes = {name: _prefix(tree, axes, new) for name, tree in named.items()}
        if listed := {name: prefix for name, prefix in prefixes.items() if prefix is not None}:
            pads.append(f"ag.Pad({listed!r}, mask=None)".replace("'", '"'))
    written = pads[0] if len(pads) == 1 else f"[{', '.join(pads)}]"
    return f"Pad the axes that vary: ag.compile(pad={written})." if pads else FOR_SHAPES


def _prefix(positions: Any, axes: dict[int, list[int]], signature: Signature) -> Any:
    """The shortest that says where a tree's leaves have the axis. Scalars need no entry."""

    def entry(i: int) -> Any:
        found = axes.get(i, [None])
        return found[0] if len(found) == 1 else tuple(found)

    arrays = [i for i in jax.tree.leaves(positions) if getattr(signature.leaves[i].type, "ndim", 0)]
    entries = set(map(entry, arrays)) or {None}
    if len(entries) == 1 and not isinstance(only := entries.pop(), tuple):
        return only
    return jax.tree.map(entry, positions)
