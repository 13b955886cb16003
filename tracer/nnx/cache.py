"""Packs the NNX objects of a compiled call, and reuses the work while their structure holds."""

import weakref
from collections.abc import Sequence
from typing import Any

import jax

from anfgrad.tracer.nnx.flax_compat import namespace
from anfgrad.tracer.nnx.heap import Heap, Patch, identical, interned, is_object, is_variable
from anfgrad.tracer.objects import is_pytree_node
from anfgrad.tracer.python_compat import contents_of_all, referents

_CACHED_SNAPSHOTS = 8


class Snapshot:
    """Some objects' patches, which hold for as long as only their Variables' values change."""

    def __init__(self, roots: Sequence[Any]) -> None:
        heap = Heap()
        self._patches = []
        for patch in map(heap.patch, roots):
            variables = [heap.objects[i] for i in patch.definition.variables]
            self._patches.append(
                (interned(patch.definition, heap.objects), variables, patch.arrays)
            )
        self._variables = list(filter(is_variable, heap.objects))
        self._metadata = [variable.get_metadata() for variable in self._variables]
        self._containers = _containers([namespace(x) for x in heap.objects if not is_variable(x)])
        self._dicts = [container for container in self._containers if isinstance(container, dict)]
        self._held = contents_of_all(self._containers, self._dicts)
        # The roots are left out, so that they can die and take this snapshot from the cache.
        given = set(map(id, roots))
        self._inner = [None if id(x) in given else x for x in heap.objects]

    def is_current(self) -> bool:
        held = contents_of_all(self._containers, self._dicts)
        return identical(held, self._held) and self._metadata == [
            variable.get_metadata() for variable in self._variables
        ]

    def patches(self) -> list[Patch]:
        return [
            Patch(definition, [variable.get_raw_value() for variable in variables], arrays)
            for definition, variables, arrays in self._patches
        ]

    def objects(self, roots: Sequence[Any]) -> list[Any]:
        objects = list(self._inner)
        for (definition, _, _), root in zip(self._patches, roots, strict=True):
            assert definition.root is not None
            objects[definition.root] = root
        return objects


def _containers(namespaces: list[dict[str, Any]]) -> list[Any]:
    """The namespaces, and every pytree node within them short of another NNX object.

    It follows referents, as `contents_of_all` does, so that a node's `__dict__` is found too.
    """
    found, pending = {}, list(namespaces)
    while pending:
        value = pending.pop()
        is_node = value is not None and is_pytree_node(value)
        if is_node and not is_object(value) and id(value) not in found:
            found[id(value)] = value
            pending += referents(value)
    return list(found.values())


class SnapshotCache:
    def __init__(self) -> None:
        self._entries: dict[tuple[int, ...], tuple[Snapshot, list[weakref.ref[Any]]]] = {}

    def pack(self, tree: Any) -> tuple[Any, list[Any]]:
        """What `Heap.pack` would give, and that heap's objects."""
        leaves, structure = jax.tree_util.tree_flatten(tree, is_object)
        places = [i for i, leaf in enumerate(leaves) if is_object(leaf)]
        if not places:
            return tree, []
        roots = [leaves[i] for i in places]
        snapshot = self._snapshot(roots)
        for i, patch in zip(places, snapshot.patches(), strict=True):
            leaves[i] = patch
        return jax.tree.unflatten(structure, leaves), snapshot.objects(roots)

    def _snapshot(self, roots: list[Any]) -> Snapshot:
        key, entries = tuple(map(id, roots)), self._entries
        entry = entries.get(key)
        if entry is not None and entry[0].is_current():
            return entry[0]
        snapshot = Snapshot(roots)
        if not any(map(is_variable, roots)):  # Its snapshot would keep a root Variable alive.
            watchers = [weakref.ref(root, lambda _: entries.pop(key, None)) for root in roots]
            entries[key] = snapshot, watchers
            for oldest in list(entries)[:-_CACHED_SNAPSHOTS]:
                entries.pop(oldest, None)
        return snapshot
