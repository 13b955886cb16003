"""Flax NNX objects as pytrees that keep their identity.

An NNX module is a mutable graph. Taken as a plain pytree, it loses its updates and its sharing. So
a `Heap` numbers the objects, and a `Patch` carries new objects, or changes to known ones, from the
heap on one side of a trace to the heap on the other.

`nnx.split` and `nnx.merge` do the same job, but a `split` alone takes longer than a whole small
step, and its graphdef takes 1 for True and 0.0 for -0.0, which would reuse a stale trace.
"""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax.tree_util import PyTreeDef

from anfgrad.ir.errors import CompileError
from anfgrad.ir.source import here
from anfgrad.tracer.leaves import exact_key, is_array
from anfgrad.tracer.nnx.flax_compat import (
    empty_module,
    empty_variable,
    loaded_nnx,
    namespace,
    require_mutable,
)
from anfgrad.tracer.objects import may_become_unequal


@functools.lru_cache(maxsize=1024)
def _is_nnx_class(kind: type) -> bool:
    nnx = loaded_nnx()
    return nnx is not None and issubclass(kind, nnx.Pytree | nnx.Variable)


def is_object(value: object) -> bool:
    return _is_nnx_class(type(value))  # type: ignore[arg-type]


def is_variable(value: object) -> bool:
    return issubclass(type(value), loaded_nnx().Variable)


class LeafKind(enum.Enum):
    OBJECT = enum.auto()
    ARRAY = enum.auto()
    DICT = enum.auto()  # Taken apart here, since JAX would sort its keys.
    STATIC = enum.auto()


class ValueDef(NamedTuple):
    """A value without its arrays, and with numbers in place of its objects."""

    structure: PyTreeDef
    leaves: tuple[tuple[LeafKind, Any, Hashable], ...]


class PatchDef(NamedTuple):
    """The static part of a patch, as a treedef is of a pytree. Objects are given by number."""

    root: int | None  # The object that the patch stands for.
    created: tuple[tuple[type, ValueDef | None], ...]  # Each class, with a Variable's metadata.
    variables: tuple[int, ...]  # The Variables that get a value.
    # Each is an object, an attribute's name and its new value. A name of None means a Variable's
    # metadata, and a value of None deletes the attribute.
    edits: tuple[tuple[int, str | None, ValueDef | None], ...]


@jax.tree_util.register_dataclass
@dataclass
class Patch:
    definition: PatchDef = field(metadata={"static": True})
    values: list[Any]  # One for each of `definition.variables`.
    arrays: list[Any]  # Those in the values of `definition.edits`, in order.


def is_patch(value: object) -> bool:
    return type(value) is Patch


def variable_paths(definition: PatchDef) -> list[str]:
    """The attributes that lead from the root to each of the Variables, as in ".linear.kernel"."""
    paths: dict[int, str] = {}

    def visit(value_def: ValueDef, path: str) -> None:
        for kind, held, _ in value_def.leaves:
            if kind is LeafKind.DICT:
                visit(held, path)
            elif kind is LeafKind.OBJECT and held != definition.root:
                paths.setdefault(held, path)

    for i, name, value_def in definition.edits:  # An object comes after the one that holds it.
        if name is not None and value_def is not None:
            visit(value_def, f"{paths.get(i, '')}.{name}")
    return [paths.get(i, "") for i in definition.variables]


class Contents(NamedTuple):
    """What one object holds at one moment."""

    attributes: dict[str | None, tuple[ValueDef, list[Any]]]
    leaves: list[Any]  # Of a Variable's value.
    structure: PyTreeDef | None  # Likewise. None for a module.


class Heap:
    def __init__(self, objects: Iterable[Any] = ()) -> None:
        self.objects = list(objects)
        self._numbers: dict[int, int] = {}

    def pack(self, tree: Any) -> Any:
        """`tree`, with a patch for each object. Each brings the objects that are new here."""
        return jax.tree.map(lambda x: self.patch(x) if is_object(x) else x, tree, is_leaf=is_object)

    def unpack(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: self.apply(x) if is_patch(x) else x, tree, is_leaf=is_patch)

    def patch(self, root: Any) -> Patch:
        known = len(self.objects)
        return self._with_new_objects(self._number(root), known, [], [])

    def contents(self) -> list[Contents]:
        return list(map(self._contents, self.objects))

    def changes(self, before: Sequence[Contents]) -> Patch:
        """What has happened to the first objects since they had these contents."""
        known, written = len(self.objects), []
        edits: list[tuple[int, str | None, ValueDef | None, list[Any]]] = []
        for i, old in enumerate(before):
            new = self._contents(self.objects[i])
            if new.structure != old.structure or not identical(new.leaves, old.leaves):
                written.append(i)
            edits += [(i, name, None, []) for name in old.attributes if name not in new.attributes]
            for name, (value_def, arrays) in new.attributes.items():
                old_def, old_arrays = old.attributes.get(name, (None, []))
                if value_def != old_def or not identical(arrays, old_arrays):
                    edits.append((i, name, value_def, arrays))
        return self._with_new_objects(None, known, written, edits)

    def apply(self, patch: Patch, *, create: bool = True) -> Any:
        """Make the patch's objects and changes here, and return its root."""
        definition, objects, arrays = patch.definition, self.objects, iter(patch.arrays)
        first_new = len(objects)
        for kind, metadata in definition.created if create else ():
            objects.append(
                empty_module(kind)
                if metadata is None
                else empty_variable(kind, self._build(metadata, arrays))
            )
        for i, value in zip(definition.variables, patch.values, strict=True):
            objects[i].set_raw_value(value)
        for i, name, value_def in definition.edits:
            if name is None:
                assert value_def is not None
                objects[i].set_metadata(self._build(value_def, arrays))
                continue
            if i < first_new:
                require_mutable(objects[i])
            if value_def is None:
                del namespace(objects[i])[name]
            else:
                namespace(objects[i])[name] = self._build(value_def, arrays)
        return None if definition.root is None else objects[definition.root]

    def _number(self, value: Any) -> int:
        for i in range(len(self._numbers), len(self.objects)):
            self._numbers[id(self.objects[i])] = i
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.objects)
            self.objects.append(value)
        return self._numbers[id(value)]

    def _with_new_objects(
        self,
        root: int | None,
        known: int,
        variables: list[int],
        edits: list[tuple[int, str | None, ValueDef | None, list[Any]]],
    ) -> Patch:
        created: list[tuple[type, ValueDef | None]] = []
        while (i := known + len(created)) < len(self.objects):  # Describing one may add more.
            attributes = self._contents(self.objects[i]).attributes
            if None in attributes:
                variables.append(i)
                created.append((type(self.objects[i]), attributes[None][0]))
            else:
                edits += [(i, name, *held) for name, held in attributes.items()]
                created.append((type(self.objects[i]), None))
        definition = PatchDef(
            root, tuple(created), tuple(variables), tuple(edit[:3] for edit in edits)
        )
        values = [self.objects[i].get_raw_value() for i in variables]
        return Patch(definition, values, [array for edit in edits for array in edit[3]])

    def _contents(self, value: Any) -> Contents:
        if is_variable(value):
            metadata = self._describe(value.get_metadata(), None)
            return Contents({None: (metadata, [])}, *jax.tree.flatten(value.get_raw_value()))
        attributes: dict[str | None, tuple[ValueDef, list[Any]]] = {}
        for name, attribute in namespace(value).items():
            arrays: list[Any] = []
            attributes[name] = self._describe(attribute, arrays), arrays
        return Contents(attributes, [], None)

    def _describe(self, value: Any, arrays: list[Any] | None) -> ValueDef:
        """The value's arrays are appended to `arrays`. If that is None, they count as static."""

        def describe(leaf: Any) -> tuple[LeafKind, Any, Hashable]:
            if type(leaf) is dict:
                return LeafKind.DICT, self._describe(list(leaf.values()), arrays), tuple(leaf)
            if is_object(leaf):
                return LeafKind.OBJECT, self._number(leaf), None
            if arrays is not None and is_array(leaf):
                arrays.append(leaf)
                return LeafKind.ARRAY, None, None
            return LeafKind.STATIC, leaf, exact_key(leaf)

        leaves, structure = jax.tree.flatten(value, lambda x: type(x) is dict or is_object(x))
        return ValueDef(structure, tuple(map(describe, leaves)))

    def _build(self, value_def: ValueDef, arrays: Iterator[Any]) -> Any:
        def build(kind: LeafKind, held: Any, key: Any) -> Any:
            if kind is LeafKind.DICT:
                return dict(zip(key, self._build(held, arrays), strict=True))
            if kind is LeafKind.OBJECT:
                return self.objects[held]
            return next(arrays) if kind is LeafKind.ARRAY else held

        return value_def.structure.unflatten([build(*leaf) for leaf in value_def.leaves])


def identical(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def interned(definition: PatchDef, objects: Sequence[Any]) -> PatchDef:
    """One object for all equal definitions, so that signatures compare them by identity.

    Static objects that are equal now, but may not stay so, do not stand in for each other.
    """
    changeable = tuple(map(id, filter(may_become_unequal, _static_parts(definition))))
    try:
        return _first_equal(definition, changeable)
    except TypeError as error:
        names = (
            f"{type(objects[i]).__name__}.{n}" for i, n, f in definition.edits if _unhashable(f)
        )
        raise CompileError(
            f"`{next(names, 'the metadata of a Variable')}` is static, but has an {error}.",
            "Use a tuple, a frozenset or a frozen dataclass.",
            here(),
        ) from None


@functools.lru_cache(maxsize=256)
def _first_equal(definition: PatchDef, changeable: tuple[int, ...]) -> PatchDef:
    return definition


def _static_parts(definition: PatchDef) -> Iterator[Any]:
    pending = [metadata for _, metadata in definition.created]
    pending += [value_def for _, _, value_def in definition.edits]
    nodes: list[PyTreeDef] = []
    while pending:
        if (value_def := pending.pop()) is None:
            continue
        nodes.append(value_def.structure)
        for kind, held, key in value_def.leaves:
            if kind is LeafKind.STATIC:
                yield held
            elif kind is LeafKind.DICT:
                yield from key  # type: ignore[misc]
                pending.append(held)
    while nodes:
        node = nodes.pop()
        if data := node.node_data():
            yield from data[1] if isinstance(data[1], tuple | list) else data[1:]
            nodes += node.children()


def _unhashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return True
    return False
