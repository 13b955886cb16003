"""Says why a function is compiled again, in the names that its author gave to things."""

import logging
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import jax
from jax.tree_util import PyTreeDef

from anfgrad.ir.settings import settings
from anfgrad.ir.source import here
from anfgrad.ir.types import Type, show
from anfgrad.tracer.functions import argument_names
from anfgrad.tracer.guards.guard import Location, is_plain
from anfgrad.tracer.leaves import exact_key, is_array
from anfgrad.tracer.nnx.heap import is_object, is_patch, variable_paths
from anfgrad.tracer.parameter import Parameter
from anfgrad.tracer.signature import Arguments, StaticArgument

logger = logging.getLogger("anfgrad")

PILED_UP = 8  # Recompilations of one function, from which a warning is logged.
_MOST_SHOWN = 3

FOR_SHAPES = "Pad the axes that vary: ag.compile(pad=ag.Pad(...))."
_FOR_STATIC = "Pass what varies as an array, or keep one object for all calls."
_FOR_CAPTURED = "Pass what varies as an argument, or keep it in an ag.Parameter."
_FOR_PLACEMENT = "Put every call's arrays in the same place with jax.device_put."
_FOR_THE_REST = "Give every call the same structure, dtypes and placement."


class Change(NamedTuple):
    text: str
    advice: str = _FOR_THE_REST


class _Leaf(NamedTuple):
    type: Type | None  # None for a static leaf.
    detail: Any  # An array's sharding, a Parameter's index among those passed, or a static value.
    is_parameter: bool = False
    is_committed: bool = False


class Signature:
    """What picked a program, without the arrays of the call."""

    def __init__(self, arguments: Arguments) -> None:
        self.structure, self.settings = arguments.structure, settings()
        order = {parameter: i for i, parameter in enumerate(arguments.parameters)}
        holes = arguments.holes or [True] * len(arguments.leaves)
        self.leaves = [self._leaf(*pair, order) for pair in zip(arguments.leaves, holes)]

    @staticmethod
    def _leaf(leaf: Any, is_traced: bool, order: dict[Parameter, int]) -> _Leaf:
        if isinstance(leaf, Parameter):
            return _Leaf(leaf.type, order[leaf], True)
        if not is_traced:
            return _Leaf(None, leaf.value if isinstance(leaf, StaticArgument) else leaf)
        sharding = None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
        is_committed = sharding is not None and getattr(leaf, "committed", True)
        return _Leaf(jax.typeof(leaf), sharding, is_committed=is_committed)


def static_leaves(
    fn: Callable[..., Any], arguments: Arguments, signature: Signature
) -> list[tuple[Any, str]]:
    """The static arguments that have parts which may change, and their names."""
    static = {
        i: leaf.detail
        for i, leaf in enumerate(signature.leaves)
        if leaf.type is None and not is_plain(leaf.detail)
    }
    names = arguments.names(fn) if static else []
    return [(value, names[i]) for i, value in static.items()]


def of_arguments(
    fn: Callable[..., Any], arguments: Arguments, new: Signature, earlier: Iterable[Signature]
) -> list[Change]:
    """How the call differs from the earlier one that is most like it."""
    args, kwargs = arguments.structure.unflatten(arguments.leaves)
    names = argument_names(fn, len(args))

    def differences(old: Signature) -> list[Change]:
        before, after = _Tree(old.structure, old.leaves), _Tree(new.structure, new.leaves)
        (old_args, old_kwargs), (new_args, new_kwargs) = before.children(), after.children()
        old_keys, keys = old_kwargs.structure.node_data()[1], sorted(kwargs)
        counts = len(old_args.children()), len(args)
        if counts[0] != counts[1] or old_keys != keys:
            forms = [_call_form(*form) for form in zip(counts, (old_keys, keys), strict=True)]
            return [Change(f"it was called with {forms[0]}, and now with {forms[1]}")]
        changes = [
            Change(f"the setting {name} changed from {_brief(was)} to {_brief(now)}")
            for name, was, now in new.settings.changes_since(old.settings)
        ]
        if not changes and old.settings != new.settings:
            changes = [Change("a JAX context changed, such as one from jax.make_user_context")]
        for parts in zip(
            (*names, *keys),
            (*args, *(kwargs[key] for key in keys)),
            (*old_args.children(), *old_kwargs.children()),
            (*new_args.children(), *new_kwargs.children()),
            strict=True,
        ):
            changes += _differences(*parts)
        return changes

    found = min(filter(None, map(differences, earlier)), key=len, default=None)
    return found or [Change("its arguments share Parameters with it, or are placed, in a new way")]


def of_locations(broken: Sequence[Location]) -> list[Change]:
    return [
        Change(
            f"`{location.name}`, which it read, {_became(location.value, location.now())}",
            _FOR_CAPTURED,
        )
        for location in broken
    ]


def summary(changes: Sequence[Change]) -> str:
    more = [f"and {len(changes) - _MOST_SHOWN} more"] if len(changes) > _MOST_SHOWN else []
    return "; ".join([*(change.text for change in changes[:_MOST_SHOWN]), *more])


def log(name: str, count: int, changes: Sequence[Change]) -> None:
    """Log the `count`th recompilation, and warn each time that the count has doubled."""
    reason = summary(changes)
    logger.info("%s: compiling %s again: %s.", here(), name, reason)
    if count >= PILED_UP and count.bit_count() == 1:
        message = "%s: %s has been compiled again %d times, this time because %s. %s"
        logger.warning(message, here(), name, count, reason, changes[0].advice)


def warn_of_leaks(name: str, locations: Sequence[str]) -> None:
    if locations:
        logger.warning(
            "%s: %s assigns a traced value to `%s`. That happens once, while tracing, and leaves a "
            "tracer there. Return the value, or keep it in an ag.Parameter.",
            here(),
            name,
            "`, `".join(locations[:_MOST_SHOWN]),
        )


class _Tree(NamedTuple):
    structure: PyTreeDef
    leaves: list[_Leaf]

    def children(self) -> list["_Tree"]:
        children, start = [], 0
        for child in self.structure.children():
            children.append(_Tree(child, self.leaves[start : start + child.num_leaves]))
            start += child.num_leaves
        return children

    def __str__(self) -> str:
        if (data := self.structure.node_data()) is None:
            return _shown(self.leaves[0])
        kind, static = data
        if kind is type(None):
            return "None"
        if kind is dict:
            return f"a dict with keys {_brief(static)}"
        return f"a {kind.__name__} of {len(self.structure.children())}"


def _differences(name: str, value: Any, old: _Tree, new: _Tree) -> Iterator[Change]:
    before, after = old.structure.node_data(), new.structure.node_data()
    if before is None and after is None:
        if change := _of_leaf(old.leaves[0], new.leaves[0]):
            yield change._replace(text=f"`{name}` {change.text}")
    elif before == after and is_patch(value):
        (old_values, old_arrays), (values, arrays) = old.children(), new.children()
        variables = zip(variable_paths(value.definition), value.values)
        for (suffix, part), *trees in zip(variables, old_values.children(), values.children()):
            yield from _differences(name + suffix, part, *trees)
        for part, *trees in zip(value.arrays, old_arrays.children(), arrays.children()):
            yield from _differences(name, part, *trees)
    elif before == after and len(old.children()) == len(new.children()):
        parts = jax.tree.leaves_with_path(value, is_leaf=lambda part: part is not value)
        for (path, part), *trees in zip(parts, old.children(), new.children(), strict=False):
            yield from _differences(name + jax.tree_util.keystr(path), part, *trees)
    elif is_patch(value):
        yield Change(f"an attribute or the structure of `{name}` changed", _FOR_STATIC)
    elif before and after and before[0] is after[0] is dict:
        keys = _brief(
            [key for key in (*before[1], *after[1]) if (key in before[1]) != (key in after[1])]
        )
        yield Change(f"`{name}` gained or lost the keys {keys}")
    elif before and after and str(old) == str(new):
        yield Change(f"a static field of `{name}` {_became(before[1], after[1])}", _FOR_STATIC)
    else:
        yield Change(f"`{name}` changed from {old} to {new}")


def _of_leaf(old: _Leaf, new: _Leaf) -> Change | None:
    if old.type is None and new.type is None:
        is_same = exact_key(old.detail) == exact_key(new.detail)
        return None if is_same else Change(_became(old.detail, new.detail), _FOR_STATIC)
    if _shown(old) != _shown(new):
        is_ragged = old.type and new.type and old.type.shape != new.type.shape
        text = f"changed from {_shown(old)} to {_shown(new)}"
        return Change(text, FOR_SHAPES if is_ragged else _FOR_THE_REST)
    if old.detail == new.detail:
        if old.is_committed == new.is_committed:
            return None
        if old.is_committed:
            return Change(f"is no longer committed to {new.detail}", _FOR_PLACEMENT)
        cause = "as by a restore or jax.device_put"
        return Change(f"is now committed to {new.detail}, {cause}", _FOR_PLACEMENT)
    if old.is_parameter:
        return Change("aliases other Parameters than before")
    return Change(f"moved from {old.detail or 'the host'} to {new.detail or 'the host'}")


def _shown(leaf: _Leaf) -> str:
    if leaf.type is None:
        return _brief(leaf.detail)
    if leaf.is_parameter:
        return f"a Parameter of {show(leaf.type)}"
    text = show(leaf.type).removesuffix("~")
    if not getattr(leaf.type, "weak_type", False):
        return text
    is_number = leaf.detail is None and not leaf.type.shape
    return f"a Python number ({text})" if is_number else f"a weakly typed {text}"


def _call_form(count: int, keywords: Sequence[str]) -> str:
    return f"{count} positional arguments" + (f" and {', '.join(keywords)}" if keywords else "")


def _became(old: Any, new: Any) -> str:
    if isinstance(new, CodeType):
        return "was replaced"
    if _brief(old) == _brief(new) and not is_plain(new):
        return f"is another {'array' if is_array(new) else type(new).__name__}"
    return f"changed from {_brief(old)} to {_brief(new)}"


class _Brief(reprlib.Repr):
    def repr1(self, x: Any, level: int) -> str:
        if is_array(x) and not is_plain(x):  # Its values may be gone, or on a busy device.
            return f"{x.dtype}{list(x.shape)}"
        if is_object(x):
            return f"a {type(x).__name__}"
        return x.__qualname__ if isinstance(x, FunctionType) else super().repr1(x, level)


_shortened = _Brief()
_shortened.maxother = _shortened.maxstring = 80
_brief = _shortened.repr
