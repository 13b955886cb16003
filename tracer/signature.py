"""A call's arguments, split into arrays for the device and a key that picks the program."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from anfgrad.ir.errors import CompileError, refuse
from anfgrad.ir.graph import selected
from anfgrad.ir.jax_compat import is_single_device, type_and_placement
from anfgrad.ir.settings import settings
from anfgrad.ir.source import here
from anfgrad.ir.types import Type, device_type
from anfgrad.tracer.functions import argument_names, positional_names
from anfgrad.tracer.leaves import Template, exact_key, traced_flags
from anfgrad.tracer.parameter import Parameter
from anfgrad.tracer.python_compat import parameters_of
from anfgrad.tracer.shardings import Shardings


class ArgumentSet:
    """Some of a function's arguments, whether a call passes them by position or by name."""

    def __init__(
        self,
        fn: Callable[..., Any],
        numbers: int | Iterable[int],
        names: str | Iterable[str],
        option: str,
    ) -> None:
        self.numbers = {numbers} if isinstance(numbers, int) else set(numbers or ())
        self.names = {names} if isinstance(names, str) else set(names or ())
        if not self:
            return
        try:
            parameters = list(parameters_of(fn).values())
        except ValueError:  # A builtin may not say. Positions and names then stand as given.
            return
        kinds = {parameter.kind for parameter in parameters}
        positional = positional_names(fn)
        unknown: list[Any] = []
        if inspect.Parameter.VAR_KEYWORD not in kinds:
            unknown += sorted(self.names - {parameter.name for parameter in parameters})
        if inspect.Parameter.VAR_POSITIONAL not in kinds:
            count = len(positional)
            unknown += sorted(n for n in self.numbers if not -count <= n < count)
            self.numbers = {n + count if n < 0 else n for n in self.numbers}
        if unknown:
            refuse(
                f"{unknown[0]!r} is listed as {option}, but the function has no such argument.",
                f"Choose from ({', '.join(parameter.name for parameter in parameters)}).",
            )
        for i, name in enumerate(positional):
            if i in self.numbers or name in self.names:
                self.numbers.add(i)
                self.names.add(name)

    def __bool__(self) -> bool:
        return bool(self.numbers or self.names)

    def has_position(self, i: int, count: int) -> bool:
        return i in self.numbers or i - count in self.numbers

    def chosen(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[dict[int, Any], dict[str, Any]]:
        """Those of a call, by position and by name."""
        by_position = {i: x for i, x in enumerate(args) if self.has_position(i, len(args))}
        return by_position, {name: x for name, x in kwargs.items() if name in self.names}


class StaticArgument:
    """Makes a static argument one leaf, whatever it holds."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Arguments:
    """One call's arguments, flattened.

    `arrays` are the traced ones among `leaves`, and `holes` flags those, or is None if all are
    traced. Calls with equal `key`s can share a trace.
    """

    __slots__ = ("arrays", "described", "holes", "key", "leaves", "parameters", "structure")

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any], static: ArgumentSet) -> None:
        if static:
            count = len(args)
            args = tuple(
                StaticArgument(x) if static.has_position(i, count) else x
                for i, x in enumerate(args)
            )
            kwargs = {k: StaticArgument(x) if k in static.names else x for k, x in kwargs.items()}
        self.structure: PyTreeDef
        leaves, self.structure = jax.tree_util.tree_flatten((args, kwargs))
        self.leaves = self.arrays = leaves
        self.holes: list[bool] | None = None
        self.parameters: list[Parameter] = []
        try:
            described = tuple(map(type_and_placement, leaves))
        except AttributeError:  # Not every leaf is a `jax.Array`.
            self.holes = traced_flags(leaves, self.structure)
            self.arrays = selected(leaves, self.holes)
            described = tuple(map(self._describe, leaves, self.holes, [{}] * len(leaves)))
        self.described = described
        self.key: Hashable = (self.structure, described, settings())

    def _describe(self, leaf: Any, is_traced: bool, seen: dict[Parameter, int]) -> Any:
        if is_traced:
            if isinstance(leaf, jax.core.Tracer):
                return jax.typeof(leaf), None, False
            sharding = getattr(leaf, "sharding", None)
            return jax.typeof(leaf), sharding, getattr(leaf, "committed", sharding is not None)
        if isinstance(leaf, Parameter):
            if leaf not in seen:
                seen[leaf] = len(self.parameters)
                self.parameters.append(leaf)
            return type(leaf), leaf.type, seen[leaf]
        return exact_key(leaf.value if isinstance(leaf, StaticArgument) else leaf)

    @property
    def types(self) -> list[Type]:
        """An array on the host is fetched where it is used, so the function sees a plain one."""
        return [device_type(jax.typeof(array)) for array in self.arrays]

    def settled_key(self) -> Hashable:
        """The key that the call would have if each array were committed to where it will be used.

        It is None unless some are committed, and all to one device.
        """
        pairs = list(zip(self.described, self.leaves, strict=True))
        placements = {part[1:] for part, leaf in pairs if isinstance(leaf, jax.Array)}
        committed = [sharding for sharding, is_committed in placements if is_committed]
        is_single = all(is_single_device(sharding) for sharding, _ in placements)
        if len(committed) != 1 or not is_single:
            return None
        described = (
            (part[0], committed[0], True) if isinstance(leaf, jax.Array) else part
            for part, leaf in pairs
        )
        return self.structure, tuple(described), settings()

    def unplaced_key(self) -> Hashable:
        """Equal for calls that differ only in where their arrays are, and in weak types."""
        static = tuple(x for x, hole in zip(self.described, self.holes or ()) if not hole)
        return self.structure, tuple((x.shape, x.dtype) for x in self.types), static

    def template(self, stand_ins: dict[Parameter, Parameter]) -> Template:
        """`(args, kwargs)`, with holes for `arrays`."""

        def unwrapped(leaf: Any) -> Any:
            if isinstance(leaf, Parameter):
                return stand_ins[leaf]
            return leaf.value if isinstance(leaf, StaticArgument) else leaf

        holes = self.holes or [True] * len(self.leaves)
        return Template(list(map(unwrapped, self.leaves)), self.structure, holes)

    def within(self, chosen: ArgumentSet) -> list[bool]:
        """For each of `arrays`, whether it is part of one of the chosen arguments."""
        args, kwargs = self.structure.children()
        trees = [*args.children(), *kwargs.children()]
        names = kwargs.node_data()[1]
        count = len(trees) - len(names)
        picked = [chosen.has_position(i, count) for i in range(count)]
        picked += [name in chosen.names for name in names]
        return self.of_arrays([p for p, tree in zip(picked, trees) for _ in range(tree.num_leaves)])

    def like_positional(self, for_each_array: Sequence[Any]) -> tuple[Any, ...]:
        """The positional arguments, with these for their arrays and None for their other leaves."""
        items, holes = iter(for_each_array), self.holes or [True] * len(self.leaves)
        args = self.structure.children()[0]
        return args.unflatten([next(items) if hole else None for hole in holes[: args.num_leaves]])

    def without_static(self, for_each_array: Sequence[Any]) -> tuple[Any, Any]:
        """`(args, kwargs)` with these for their arrays, less those that are listed as static."""
        items, holes = iter(for_each_array), self.holes or [True] * len(self.leaves)
        leaves = (
            next(items) if hole else x if isinstance(x, StaticArgument) else None
            for x, hole in zip(self.leaves, holes, strict=True)
        )
        args, kwargs = self.structure.unflatten(leaves)
        named = {
            k: x
            for k, x in kwargs.items()
            if k.isidentifier() and not isinstance(x, StaticArgument)
        }
        return tuple(x for x in args if not isinstance(x, StaticArgument)), named

    def broadcast_prefix(self, in_shardings: Any) -> list[Any]:
        """For each of `arrays`, its entry in a tree prefix of the arguments that are not static."""
        if in_shardings is None:
            return [None] * len(self.arrays)
        return self.shardings(in_shardings).of_arguments()

    def shardings(self, in_shardings: Any) -> Shardings:
        args, _ = self.structure.unflatten(self.leaves)
        template = Template(self.leaves, self.structure, self.holes or [True] * len(self.leaves))
        is_described = [not isinstance(x, StaticArgument) for x in args]
        return Shardings(in_shardings, template, self.types, is_described)

    def of_arrays(self, for_each_leaf: list[Any]) -> list[Any]:
        return selected(for_each_leaf, self.holes) if self.holes else for_each_leaf

    def names(self, fn: Callable[..., Any]) -> list[str]:
        """What the user calls each leaf, as in `params['blocks'][0]`."""
        args, kwargs = self.structure.unflatten(self.leaves)
        named = zip(argument_names(fn, len(args)), args)
        return [
            name + jax.tree_util.keystr(path)
            for name, tree in (*named, *kwargs.items())
            for path, _ in jax.tree.leaves_with_path(tree)
        ]

    def check_hashable(self, fn: Callable[..., Any]) -> None:
        for i, (leaf, is_traced) in enumerate(zip(self.leaves, self.holes or (), strict=False)):
            value = leaf.value if isinstance(leaf, StaticArgument) else leaf
            try:
                hash(None if is_traced else value)
            except TypeError:
                raise CompileError(
                    f"the static argument `{self.names(fn)[i]}` is an unhashable "
                    f"{type(value).__name__}.",
                    "Pass a tuple or a frozen dataclass, or register its class as a pytree.",
                    here(),
                ) from None
