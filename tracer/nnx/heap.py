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

from anfgrad.ir.errors import CompileError
from anfgrad.ir.source import here
from anfgrad.tracer.leaves import exactly, is_array
from anfgrad.tracer.nnx.flax_compat import (
    empty_module,
    empty_variable,
    loaded_nnx,
    namespace,
    require_mutable,
)


@functools.lru_cache(maxsize=1024)
def _is_nnx_class(kind: type) -> bool:
    nnx = loaded_nnx()
    return nnx is not None and issubclass(kind, nnx.Pytree | nnx.Variable)


def is_object(value: Any) -> bool:
    return _is_nnx_class(type(value))  # type: ignore[arg-type]


def is_variable(value: Any) -> bool:
    return issubclass(type(value), loaded_nnx().Variable)


class Leaf(enum.Enum):
    OBJECT = enum.auto()
    ARRAY = enum.auto()
    DICT = enum.auto()  # Taken apart here, since JAX would sort its keys.
    STATIC = enum.auto()


class Form(NamedTuple):
    """A value without its arrays, and with numbers in place of its objects."""

    structure: Any
    leaves: tuple[tuple[Leaf, Any, Hashable], ...]


class Layout(NamedTuple):
    root: int | None  # The object that the patch stands for.
    created: tuple[tuple[type, Form | None], ...]  # Each class, with a Variable's metadata.
    variables: tuple[int, ...]  # Those that get a value.
    # An object, an attribute or None for its metadata, and the new value or None to delete it.
    edits: tuple[tuple[int, str | None, Form | None], ...]


@jax.tree_util.register_dataclass
@dataclass
class Patch:
    layout: Layout = field(metadata={"static": True})
    values: list[Any]  # Of the layout's variables.
    arrays: list[Any]  # Of its edits.


def is_patch(value: Any) -> bool:
    return type(value) is Patch


class Contents(NamedTuple):
    """What one object holds at one moment."""

    attributes: dict[str | None, tuple[Form, list[Any]]]
    leaves: list[Any]  # Of a Variable's value.
    structure: Any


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
        edits: list[tuple[int, str | None, Form | None, list[Any]]] = []
        for i, old in enumerate(before):
            new = self._contents(self.objects[i])
            if new.structure != old.structure or not identical(new.leaves, old.leaves):
                written.append(i)
            edits += [(i, name, None, []) for name in old.attributes if name not in new.attributes]
            for name, (form, arrays) in new.attributes.items():
                old_form, old_arrays = old.attributes.get(name, (None, []))
                if form != old_form or not identical(arrays, old_arrays):
                    edits.append((i, name, form, arrays))
        return self._with_new_objects(None, known, written, edits)

    def apply(self, patch: Patch, *, create: bool = True) -> Any:
        """Make the patch's objects and changes here, and return its root."""
        layout, objects, arrays = patch.layout, self.objects, iter(patch.arrays)
        first_new = len(objects)
        for kind, metadata in layout.created if create else ():
            objects.append(
                empty_module(kind)
                if metadata is None
                else empty_variable(kind, self._build(metadata, arrays))
            )
        for i, value in zip(layout.variables, patch.values, strict=True):
            objects[i].set_raw_value(value)
        for i, name, form in layout.edits:
            if name is None:
                assert form is not None
                objects[i].set_metadata(self._build(form, arrays))
                continue
            if i < first_new:
                require_mutable(objects[i])
            if form is None:
                del namespace(objects[i])[name]
            else:
                namespace(objects[i])[name] = self._build(form, arrays)
        return None if layout.root is None else objects[layout.root]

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
        edits: list[tuple[int, str | None, Form | None, list[Any]]],
    ) -> Patch:
        created: list[tuple[type, Form | None]] = []
        while (i := known + len(created)) < len(self.objects):  # Each may bring more.
            attributes = self._contents(self.objects[i]).attributes
            if None in attributes:
                variables.append(i)
                created.append((type(self.objects[i]), attributes[None][0]))
            else:
                edits += [(i, name, *held) for name, held in attributes.items()]
                created.append((type(self.objects[i]), None))
        layout = Layout(root, tuple(created), tuple(variables), tuple(edit[:3] for edit in edits))
        values = [self.objects[i].get_raw_value() for i in variables]
        return Patch(layout, values, [array for edit in edits for array in edit[3]])

    def _contents(self, value: Any) -> Contents:
        if is_variable(value):
            metadata = self._form(value.get_metadata(), None)
            return Contents({None: (metadata, [])}, *jax.tree.flatten(value.get_raw_value()))
        attributes: dict[str | None, tuple[Form, list[Any]]] = {}
        for name, attribute in namespace(value).items():
            arrays: list[Any] = []
            attributes[name] = self._form(attribute, arrays), arrays
        return Contents(attributes, [], None)

    def _form(self, value: Any, arrays: list[Any] | None) -> Form:
        """The arrays go to `arrays`. With None, they are static."""

        def describe(leaf: Any) -> tuple[Leaf, Any, Hashable]:
            if type(leaf) is dict:
                return Leaf.DICT, self._form(list(leaf.values()), arrays), tuple(leaf)
            if is_object(leaf):
                return Leaf.OBJECT, self._number(leaf), None
            if arrays is not None and is_array(leaf):
                arrays.append(leaf)
                return Leaf.ARRAY, None, None
            return Leaf.STATIC, leaf, exactly(leaf)

        leaves, structure = jax.tree.flatten(value, lambda x: type(x) is dict or is_object(x))
        return Form(structure, tuple(map(describe, leaves)))

    def _build(self, form: Form, arrays: Iterator[Any]) -> Any:
        def build(kind: Leaf, held: Any, key: Any) -> Any:
            if kind is Leaf.DICT:
                return dict(zip(key, self._build(held, arrays), strict=True))
            if kind is Leaf.OBJECT:
                return self.objects[held]
            return next(arrays) if kind is Leaf.ARRAY else held

        return form.structure.unflatten([build(*leaf) for leaf in form.leaves])


def identical(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def interned(layout: Layout, objects: Sequence[Any]) -> Layout:
    """Equal layouts as one object, which a signature then compares in no time."""
    try:
        return _first_equal(layout)
    except TypeError as error:
        names = (f"{type(objects[i]).__name__}.{n}" for i, n, f in layout.edits if _unhashable(f))
        raise CompileError(
            f"`{next(names, 'the metadata of a Variable')}` is static, but has an {error}.",
            "Use a tuple, a frozenset or a frozen dataclass.",
            here(),
        ) from None


@functools.lru_cache(maxsize=256)
def _first_equal(layout: Layout) -> Layout:
    return layout


def _unhashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return True
    return False
