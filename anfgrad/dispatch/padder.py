"""Applies a function's `Pad`s to its calls."""

import bisect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from anfgrad.ir.errors import refuse
from anfgrad.ir.lengths import Dimension
from anfgrad.padding import Pad
from anfgrad.parallel import Parallel
from anfgrad.runtime.resizing import Axes, resized
from anfgrad.tracer.functions import positional_names
from anfgrad.tracer.python_compat import parameters_of
from anfgrad.tracer.signature import ArgumentSet

Call = tuple[list[Any], dict[str, Any]]
_Given = dict[int | str, Any]  # A call's arguments, by position and by name.


class Padder:
    def __init__(
        self, fn: Callable[..., Any], pads: Sequence[Pad], parallel: Parallel | None = None
    ) -> None:
        """With `parallel`, a batch's sizes are rounded up until they divide among its devices."""
        self.pads = pads
        parameters = parameters_of(fn)
        self._position = {name: i for i, name in enumerate(positional_names(fn))}
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        masks = [pad.mask for pad in pads if pad.mask]
        if len(set(masks)) < len(masks):
            refuse("two padded axes share the name of a mask.", "Give each ag.Pad its own `mask=`.")
        for name in (*(name for pad in pads for name in pad.axes), *masks):
            if name not in parameters and not takes_any:
                add = f"Add `*, {name}` to its arguments, give mask=None, or choose"
                refuse(
                    f"ag.Pad names `{name}`, but the function has no such argument.",
                    f"{add if name in masks else 'Choose'} from ({', '.join(parameters)}).",
                )
        self._multiples = {pad: _devices_along(pad, fn, parallel) for pad in pads}

    def size_for(self, pad: Pad, length: int) -> int:
        return -(-pad.size_for(length) // self._multiples[pad]) * self._multiples[pad]

    def range_of(self, pad: Pad, length: int) -> tuple[int, int]:
        """The least length that is padded to the same size, and that size."""
        size, shorter = self.size_for(pad, length), range(1, length)
        return bisect.bisect_left(shorter, size, key=lambda n: self.size_for(pad, n)) + 1, size

    def pad(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Call, list[int]]:
        """The padded call, with any masks among its keywords, and each axis's real length."""
        given, lengths, taken = _given(args, kwargs), [], set[tuple[str, int]]()
        for pad in self.pads:
            if pad.mask and self._slot(pad.mask, given) is not None:
                refuse(
                    f"`{pad.mask}` is passed, but ag.Pad makes it.",
                    "Leave it out of the call, and put it last among the function's arguments.",
                )
            trees = self._trees(pad, given)
            places = {(name, axis) for tree in trees.values() for _, axis, name in tree.places}
            if not pad.mask and (twice := places & taken):
                name, axis = twice.pop()
                refuse(f"two ag.Pads name axis {axis} of `{name}`.", "List it in one of them.")
            taken |= places
            if not pad.mask and any(tree.is_within_an_object() for tree in trees.values()):
                refuse(
                    f"ag.Pad finds its axis within an NNX object of {[*pad.axes]}.",
                    "Give None for that object, and pass the arrays that vary beside it.",
                )
            lengths.append(length := _common_length(trees.values(), pad))
            size = self.size_for(pad, length)
            given.update((slot, tree.mapped(resized, size)) for slot, tree in trees.items())
            if pad.mask:
                given[pad.mask] = np.arange(size) < length
        return _call(given), lengths

    def symbolic(
        self, args: Sequence[Any], kwargs: dict[str, Any], dimensions: Sequence[Dimension]
    ) -> Call:
        """The call, with only the shapes of its padded arrays, and these for their lengths."""
        given = _given(args, kwargs)
        for pad, dimension in zip(self.pads, dimensions, strict=True):
            trees = self._trees(pad, given).items()
            given.update((slot, tree.mapped(_with_length, dimension)) for slot, tree in trees)
        return _call(given)

    def names(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[str]:
        """For each axis, where it is found first."""
        each = (self._trees(pad, _given(args, kwargs)).values() for pad in self.pads)
        places = [[place for tree in trees for place in tree.places] for trees in each]
        return [f"axis {own[0][1]} of `{own[0][2]}`" if own else "absent" for own in places]

    def cut(self, result: Any, lengths: Sequence[int]) -> Any:
        for pad, length in zip(self.pads, lengths, strict=True):
            if pad.results is not None:
                tree, size = Axes(result, pad.results, "results"), self.size_for(pad, length)
                if wrong := [name for name, found in tree.lengths() if found != size]:
                    refuse(
                        f"`{wrong[0]}` does not have the padded length {size} where ag.Pad says.",
                        "Give None in `results=` for what does not have the axis.",
                    )
                result = tree.mapped(resized, length)
        return result

    def _trees(self, pad: Pad, given: _Given) -> dict[int | str, Axes]:
        slots = ((name, self._slot(name, given)) for name in pad.axes)
        return {at: Axes(given[at], pad.axes[name], name) for name, at in slots if at is not None}

    def _slot(self, name: str, given: Mapping[int | str, Any]) -> int | str | None:
        """The keyword or the position by which the call passes this argument, if it does."""
        return next((slot for slot in (name, self._position.get(name)) if slot in given), None)


def _given(args: Sequence[Any], kwargs: dict[str, Any]) -> _Given:
    return {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]


def _call(given: _Given) -> Call:
    keywords = {name: value for name, value in given.items() if isinstance(name, str)}
    return [given[i] for i in range(len(given) - len(keywords))], keywords


def _devices_along(pad: Pad, fn: Callable[..., Any], parallel: Parallel | None) -> int:
    if parallel is None:
        return 1
    batch = ArgumentSet(fn, parallel.batch_argnums, (), "part of the batch").names
    if parallel.batch_axis not in jax.tree.leaves([pad.axes.get(name) for name in batch]):
        return 1
    roles = parallel.strategy
    return math.prod(n for name, n in parallel.mesh.shape.items() if roles[name] != "tensor")


def _common_length(trees: Iterable[Axes], pad: Pad) -> int:
    named = {length: name for tree in trees for name, length in tree.lengths()}
    if not (named or pad.mask):  # The arguments are optional, and this call has none.
        return 1
    if len(named) != 1:
        found = " and ".join(f"{length} in `{name}`" for length, name in named.items())
        refuse(
            f"the padded axis has length {found}." if named else f"{[*pad.axes]} hold no array.",
            "List in one ag.Pad only the arrays that share that axis.",
        )
    return next(iter(named))


def _with_length(array: Any, axis: int, dimension: Dimension) -> jax.ShapeDtypeStruct:
    type = jax.typeof(array)
    shape, sharding = list(type.shape), None if type.sharding.mesh.empty else type.sharding
    shape[axis] = dimension
    return jax.ShapeDtypeStruct(shape, type.dtype, sharding=sharding, weak_type=type.weak_type)
