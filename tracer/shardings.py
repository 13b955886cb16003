"""What `in_shardings` and `out_shardings` ask of each array, as `jax.jit` or `nnx.jit` reads it."""

from collections.abc import Sequence
from typing import Any

import jax

from anfgrad.ir.errors import refuse
from anfgrad.ir.graph import selected
from anfgrad.ir.types import Type, show
from anfgrad.tracer.leaves import Template, prefix_pairs
from anfgrad.tracer.nnx.calls import Copies, finish
from anfgrad.tracer.nnx.flax_compat import is_graph_prefix, loaded_nnx
from anfgrad.tracer.nnx.heap import is_object, is_variable


class _Slot:
    """Stands for an array, to an NNX filter as well, and collects the sharding asked of it."""

    def __init__(self, type: Type) -> None:
        self.shape, self.dtype, self.ndim = type.shape, type.dtype, type.ndim
        self.is_reached = False
        self.sharding: Any = None
        self._type = type

    def __repr__(self) -> str:
        return show(self._type)

    def ask(self, sharding: Any, label: str) -> None:
        """An NNX Variable may be reached by several entries. None gives way to any other."""
        self.is_reached = True
        if sharding is None:
            return
        if self.sharding is not None and self.sharding != sharding:
            refuse(
                f"{label} is shared, and is given both {self.sharding} and {sharding}.",
                "Give it one sharding, or None in all places but one.",
            )
        self.sharding = sharding


class Shardings:
    """Replays a call on slots, so that the prefixes meet the NNX objects that the user sees."""

    def __init__(
        self, prefix: Any, arguments: Template, types: Sequence[Type], is_described: Sequence[bool]
    ) -> None:
        """`is_described` flags the positional arguments that `prefix` has entries for."""
        self._slots = list(map(_Slot, types))
        self._copies = Copies(arguments.fill(self._slots))
        args = tuple(selected(self._copies.tree[0], is_described))
        self._pairs = _pairs(tuple(prefix) if isinstance(prefix, list) else prefix, args, "in")

    def of_arguments(self) -> list[Any]:
        """One for each array."""
        _ask(self._pairs, "in")
        return [slot.sharding for slot in self._slots]

    def of_results(self, prefix: Any, results: Template, types: Sequence[Type]) -> list[Any]:
        """One for each leaf. What is written to an argument's Variables follows `in_shardings`."""
        slots = {i: _Slot(type) for i, type in zip(results.holes, types)}
        result = finish(results.fill(list(slots.values())), self._copies.heap.objects)
        _ask(self._pairs, "in")
        _ask(_pairs(prefix, result, "out"), "out")
        return [slots[i].sharding if i in slots else None for i in range(len(results.leaves))]


def _pairs(prefix: Any, tree: Any, side: str) -> list[tuple[Any, Any]]:
    def is_entry(entry: Any) -> bool:
        return is_graph_prefix(entry) or (is_object(entry) and is_variable(entry))

    return prefix_pairs(prefix, tree, f"{side}_shardings", is_entry)


def _ask(pairs: Sequence[tuple[Any, Any]], side: str) -> None:
    for entry, tree in pairs:
        for leaf in jax.tree.leaves(tree, is_object):
            if is_object(leaf):
                _ask_of_object(entry, leaf, side)
            elif _is_by_path(entry):
                refuse(
                    f"`{side}_shardings` has an NNX prefix for a value that is no NNX object.",
                    "Give that value a plain sharding, or None.",
                )
            elif isinstance(leaf, _Slot):
                leaf.ask(_value(entry), "an array")


def _ask_of_object(entry: Any, root: Any, side: str) -> None:
    seen = set()
    for path, node in loaded_nnx().iter_graph(root, graph=True):
        holds_arrays = isinstance(node, _Slot) or is_variable(node)
        if not holds_arrays or id(node) in seen:  # Filters see a shared Variable's first path.
            continue
        seen.add(id(node))
        label = f"`{'.'.join(map(str, (type(root).__name__, *path)))}`"
        try:
            prefix = _value(_at_path(entry, path, node))
        except (LookupError, ValueError):
            # `nnx.prefix` of several objects lists what they share only under the first.
            if is_graph_prefix(entry) and all(slot.is_reached for slot in _slots(node)):
                continue
            refuse(
                f"`{side}_shardings` has no entry for {label}.",
                "Give an nnx.StateSharding that ends with `...: None`, to cover all the rest.",
            )
        for sharding, part in _pairs(prefix, _value(node), side):
            for slot in _slots(part):
                slot.ask(sharding, label)


def _is_by_path(entry: Any) -> bool:
    nnx = loaded_nnx()
    return nnx is not None and (isinstance(entry, nnx.StateSharding) or is_graph_prefix(entry))


def _at_path(entry: Any, path: tuple[Any, ...], node: Any) -> Any:
    if not _is_by_path(entry):
        return entry
    if not is_graph_prefix(entry):
        return entry.map_prefix(path, node)
    found = entry.state
    for key in path:
        found = found[key]
    return found


def _value(held: Any) -> Any:
    return held.get_raw_value() if is_object(held) else held


def _slots(tree: Any) -> list[_Slot]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, _Slot)]
