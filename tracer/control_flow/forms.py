"""What a variable holds at the end of a traced path, and how the ends of two paths are joined.

A *form* is a value with its arrays taken out. `describe` finds one, `join` finds the form that fits
two paths, `arrays_for` gives one path's arrays in the joined form, and `build` puts them back.
"""

import dataclasses
from collections.abc import Container, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from anfgrad.ir.jax_compat import zeros_of
from anfgrad.ir.source import library_of
from anfgrad.ir.types import Type
from anfgrad.tracer.control_flow import aliases, python_types
from anfgrad.tracer.control_flow.python_types import Tracer
from anfgrad.tracer.leaves import NUMBERS


@dataclasses.dataclass(frozen=True)
class Unusable:
    """Stands in a variable whose paths could not be joined. Reading the variable raises."""

    cause: str
    next_step: str
    only_unbound: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class MaybeBound:
    """Stands in a variable that only some paths have bound. Also a form, when it holds forms."""

    is_bound: Any
    value: Any
    cause: str


@dataclasses.dataclass(frozen=True, eq=False)
class Known:
    """A value that needs nothing from the traced code."""

    value: Any


@dataclasses.dataclass(frozen=True)
class Slot:
    """An array that comes out of the traced code."""

    aval: Type
    origins: frozenset[type]  # The Python types that it has on some path.
    index: int | None = dataclasses.field(default=None, compare=False)  # Among the path's outputs.
    originals: tuple = dataclasses.field(default=(), compare=False)  # NumPy arrays that it may be.


@dataclasses.dataclass(eq=False)
class Tree:
    """One level of a pytree."""

    definition: PyTreeDef
    children: list[Any]
    keys: tuple | None = None  # A dict's own order, which JAX forgets. None if the paths disagree.
    originals: tuple | None = None  # None if nothing else refers to it; else the objects it may be.


UNBOUND = Unusable("", "", only_unbound=True)
DEAD = Known(object())  # A variable on a path where nothing will read it. It joins with any form.
Form = Known | Slot | Tree | MaybeBound | Unusable


class MismatchError(Exception):
    """Its arguments describe the two sides."""


class Describer:
    """Describes the values at the end of one path, and collects the tracers in them."""

    def __init__(self, existing: Container[object]) -> None:
        """The `existing` objects are from before the path, and are not taken apart."""
        self.outputs: list[Any] = []
        self._existing = existing
        self._trees: dict[int, tuple[Any, Tree]] = {}

    def describe(self, value: Any) -> Form:
        if value is DEAD or isinstance(value, Unusable):
            return value
        if isinstance(value, MaybeBound):
            return MaybeBound(
                self.describe(value.is_bound), self.describe(value.value), value.cause
            )
        if value in self._existing:
            return Known(value)
        if isinstance(value, Tracer):
            self.outputs.append(value)
            return Slot(jax.typeof(value), python_types.origins_of(value), len(self.outputs) - 1)
        if id(value) in self._trees:
            tree = self._trees[id(value)][1]
            tree.originals = ()
            return tree
        opened = _open(value)
        if opened is None:
            return Known(value)
        opened.children = [self.describe(child.value) for child in opened.children]
        opened.originals = () if aliases.may_alias(value) else None
        self._trees[id(value)] = value, opened
        return opened


def known(value: Any) -> Form:
    """The form of a value from outside the traced code."""
    if isinstance(value, MaybeBound):
        return MaybeBound(Known(value.is_bound), Known(value.value), value.cause)
    return value if isinstance(value, Unusable) else Known(value)


def _open(value: Any) -> Tree | None:
    """The top level of a pytree, with `Known` children. None for a leaf."""
    if value is None or _is_array(value) or library_of(type(value).__module__) == "anfgrad":
        return None
    visits = iter([False])  # Open the root alone, even if it holds itself.
    try:
        children, definition = jax.tree.flatten(value, is_leaf=lambda _: next(visits, True))
    except (TypeError, ValueError):  # A dict whose keys have no order.
        return None
    if len(children) == 1 and children[0] is value:
        return None
    keys = tuple(value) if type(value) is dict and not aliases.lost_order(value) else None
    return Tree(definition, [Known(child) for child in children], keys, (value,))


def _is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype == bool or jnp.issubdtype(value.dtype, jnp.number)
    return type(value) in NUMBERS or isinstance(value, Tracer | jax.Array)


def _expanded(form: Form) -> Form:
    """A known array as a slot, and a known container as a tree."""
    if not isinstance(form, Known):
        return form
    if _is_array(form.value):
        originals = (form.value,) if isinstance(form.value, np.ndarray) else ()
        return Slot(jax.typeof(form.value), python_types.origins_of(form.value), None, originals)
    return _open(form.value) or form


def loosened(form: Form) -> Form:
    """The form with a slot for every array and number in it."""
    form = _expanded(form)
    if isinstance(form, Tree):
        return dataclasses.replace(form, children=[loosened(child) for child in form.children])
    if isinstance(form, MaybeBound):
        return MaybeBound(loosened(form.is_bound), loosened(form.value), form.cause)
    return form


def is_unbound(form: Form) -> bool:
    return isinstance(form, Unusable) and form.only_unbound


def join(first: Form, second: Form, if_unbound: str) -> Form:
    """The form that fits both. `if_unbound` is the error for a variable that only one binds."""
    if first is DEAD or second is DEAD:
        return second if first is DEAD else first
    for form in (first, second):
        if isinstance(form, Unusable) and not form.only_unbound:
            return form
    if is_unbound(first) and is_unbound(second):
        return first
    if any(isinstance(form, Unusable | MaybeBound) for form in (first, second)):
        a, b = _as_maybe(first), _as_maybe(second)
        flag = join(a.is_bound, b.is_bound, "")
        return MaybeBound(flag, join(a.value, b.value, ""), a.cause or b.cause or if_unbound)
    if isinstance(first, Known) and isinstance(second, Known) and equal(first.value, second.value):
        return first
    x, y = _expanded(first), _expanded(second)
    if isinstance(x, Slot) and isinstance(y, Slot):
        return Slot(_promoted(x, y), x.origins | y.origins, None, x.originals + y.originals)
    if isinstance(x, Tree) and isinstance(y, Tree) and x.definition == y.definition:
        children = [join(*pair, "") for pair in zip(x.children, y.children)]
        shared = [tree.originals for tree in (x, y) if tree.originals is not None]
        originals = tuple({id(o): o for group in shared for o in group}.values())
        keys = x.keys if x.keys == y.keys else None
        return Tree(x.definition, children, keys, originals if shared else None)
    raise MismatchError(_summary(x), _summary(y))


def _as_maybe(form: Form) -> MaybeBound:
    if isinstance(form, MaybeBound):
        return form
    return (
        MaybeBound(Known(False), DEAD, "")
        if is_unbound(form)
        else MaybeBound(Known(True), form, "")
    )


def equal(a: Any, b: Any) -> bool:
    if a is b:
        return True
    plain = type(a) is type(b) and type(a) in (*NUMBERS, str, bytes, range)
    return plain and repr(a) == repr(b)  # == takes -0.0 for 0.0.


def _promoted(first: Slot, second: Slot) -> Type:
    a, b = first.aval, second.aval
    numeric = not any(jnp.issubdtype(aval.dtype, jax.dtypes.extended) for aval in (a, b))
    if a.shape != b.shape or not (numeric or a.dtype == b.dtype):
        raise MismatchError(_summary(first), _summary(second))
    if a.dtype == b.dtype:
        return b if a.weak_type else a
    operands = (aval.dtype.type(0).item() if aval.weak_type else aval.dtype for aval in (a, b))
    with jax.numpy_dtype_promotion("standard"):
        dtype, weak_type = jax.dtypes.result_type(*operands, return_weak_type_flag=True)
    return a.update(dtype=dtype, weak_type=weak_type)


def _summary(form: Form) -> str:
    if isinstance(form, Slot):
        return f"{form.aval.dtype}{list(form.aval.shape)}"
    if isinstance(form, Tree):
        text = str(form.definition).removeprefix("PyTreeDef(").removesuffix(")")
    else:
        text = repr(getattr(form, "value", form))
    return text if len(text) < 80 else f"{text[:77]}..."


def same_form(first: Form, second: Form) -> bool:
    """Whether joining `first` with something, which gave `second`, left it as it was."""
    if isinstance(first, Tree) and isinstance(second, Tree):
        return first.keys == second.keys and all(map(same_form, first.children, second.children))
    if isinstance(first, MaybeBound) and isinstance(second, MaybeBound):
        return same_form(first.is_bound, second.is_bound) and same_form(first.value, second.value)
    return first == second


def slots_of(form: Form) -> list[Slot]:
    if isinstance(form, Tree):
        return [slot for child in form.children for slot in slots_of(child)]
    if isinstance(form, MaybeBound):
        return slots_of(form.is_bound) + slots_of(form.value)
    return [form] if isinstance(form, Slot) else []


def arrays_for(joined: Form, form: Form, outputs: Sequence[Any] = ()) -> list[Any]:
    """One path's arrays for the slots of `joined`, which is `form` joined with others."""
    if isinstance(joined, Known | Unusable):
        return []
    if form is DEAD:
        return [_zeros(slot.aval) for slot in slots_of(joined)]
    if isinstance(joined, MaybeBound):
        maybe = _as_maybe(form)
        flag = arrays_for(joined.is_bound, maybe.is_bound, outputs)
        return flag + arrays_for(joined.value, maybe.value, outputs)
    if isinstance(joined, Tree):
        tree: Any = _expanded(form)
        pairs = zip(joined.children, tree.children)
        return [array for pair in pairs for array in arrays_for(*pair, outputs)]
    value = form.value if isinstance(form, Known) else outputs[form.index]  # type: ignore
    return [_cast(value, joined.aval)]


def _zeros(aval: Type) -> Any:
    is_key = jnp.issubdtype(aval.dtype, jax.dtypes.extended)
    return jnp.zeros(aval.shape, aval.dtype) if is_key else zeros_of(aval)


def _cast(value: Any, aval: Type) -> Any:
    own = jax.typeof(value)
    if (own.dtype, own.weak_type) == (aval.dtype, aval.weak_type):
        return value
    if not aval.weak_type:
        return jnp.asarray(value, aval.dtype)
    with jax.numpy_dtype_promotion("standard"):
        return value * aval.dtype.type(1).item()  # Only arithmetic makes a weak type.


def build(form: Form, arrays: Iterator[Any], name: str, where: str) -> Any:
    """The value of this form, for the variable `name` and the traced condition at `where`."""
    if isinstance(form, Slot):
        array = python_types.mark(next(arrays), form.origins)
        if form.originals:
            aliases.record(
                aliases.JoinedValue(array, form.originals, name, where, lost_order=False)
            )
        return array
    if isinstance(form, MaybeBound):
        is_bound = build(form.is_bound, arrays, name, where)
        return MaybeBound(is_bound, build(form.value, arrays, name, where), form.cause)
    if not isinstance(form, Tree):
        return form.value if isinstance(form, Known) and form is not DEAD else form
    value = form.definition.unflatten([build(c, arrays, name, where) for c in form.children])
    if form.keys is not None:
        value = {key: value[key] for key in form.keys}
    lost_order = type(value) is dict and form.keys is None
    if form.originals is not None or lost_order:
        aliases.record(aliases.JoinedValue(value, form.originals, name, where, lost_order))
    return value
