"""Interprets a step, and names the first operation that made a NaN which reaches its results.

Each NaN element carries the number of the operation that made it. So one that a `where` or a slice
drops is forgotten, and one that survives is traced back however far it has travelled.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from anfgrad.backend_xla.boundary import Boundary
from anfgrad.backend_xla.targets import target_of
from anfgrad.compiler.pipeline import Config, differentiate, prepare
from anfgrad.ir import ops
from anfgrad.ir.analysis.phases import is_jax_backward, phase_of
from anfgrad.ir.carrier import with_tokens, without_tokens
from anfgrad.ir.evaluator import Interpreter, bind, with_weak_type
from anfgrad.ir.families import is_elementwise
from anfgrad.ir.graph import Const, Graph, Node
from anfgrad.ir.importer import without_custom_rules
from anfgrad.ir.source import Phase, here, where
from anfgrad.ir.types import is_differentiable, show

_CLEAN = np.iinfo(np.int32).max


def hunt_nans(graph: Graph, boundary: Boundary) -> Callable[[Sequence[Any]], Sequence[Any]]:
    # Layers are not shared here, since a shared graph has the source lines of only one of them.
    config = Config.of(target_of(boundary.device()), final=False)
    expanded = without_custom_rules(differentiate(prepare(graph, config), config).graph)

    def run(arrays: Sequence[Any]) -> list[Any]:
        hunt = _Hunt()
        results = without_tokens(hunt.run(expanded, with_tokens(arrays, expanded.param_types)))
        if origins := [x.origins.min() for x in results if isinstance(x, _Tainted)]:
            raise FloatingPointError(hunt.origins[min(origins)].message(graph))
        if any(_nans(result).any() for result in results):
            cause = (
                "a result is a NaN that no operation made: an argument, a Parameter or a constant"
            )
            raise FloatingPointError(f"{here()}: {cause} is returned as it is.")
        return list(map(with_weak_type, map(jnp.asarray, results), boundary.result_types))

    return run


class _Tainted(NamedTuple):
    value: Any
    origins: np.ndarray  # For each element, its place in `_Hunt.origins`, or `_CLEAN`.


class _Origin(NamedTuple):
    node: Node
    phase: Phase
    deed: str

    def message(self, captured: Graph) -> str:
        source, part = self.node.source, "the forward pass"
        if self.phase is Phase.BACKWARD or is_jax_backward(self.node):
            names = {
                node.op.name
                for graph in captured.walk()
                for node in graph.nodes
                if source and node.source and node.source.traceback is source.traceback
            }
            part = "the backward pass" + (f" of `{names.pop()}`" if len(names) == 1 else "")
        return f"{where(source) or here()}: in {part}, `{self.node.op.name}` {self.deed}"


class _Hunt(Interpreter):
    def __init__(self) -> None:
        self.origins: list[_Origin] = []
        self._phase = Phase.FORWARD

    def apply(self, node: Node, args: list[Any]) -> list[Any]:
        outer, own = self._phase, phase_of(node)
        self._phase = outer if own is Phase.FORWARD else own
        try:
            if isinstance(node.op, ops.Fence):
                return list(args)
            if isinstance(node.op, ops.Call | ops.Cond | ops.Scan | ops.While):
                return super().apply(node, args)
            return self._leaf(node, args)
        finally:
            self._phase = outer

    def row(self, x: Any, i: int) -> Any:
        return _tainted(x.value[i], x.origins[i]) if isinstance(x, _Tainted) else x[i]

    def stack(self, rows: Sequence[Any]) -> Any:
        origins = [
            x.origins if isinstance(x, _Tainted) else np.full(jnp.shape(x), _CLEAN) for x in rows
        ]
        return _tainted(jnp.stack(_values(rows)), np.stack(origins))

    def _leaf(self, node: Node, args: list[Any]) -> list[Any]:
        results = super().apply(node, _values(args))
        nans = list(map(_nans, results))
        if not any(flags.any() for flags in nans):
            return results
        args = [self._with_origin(node, i, arg) for i, arg in enumerate(args)]
        arriving = {int(n) for x in args if isinstance(x, _Tainted) for n in np.unique(x.origins)}
        suspects = sorted(arriving - {_CLEAN})
        found = [np.full(flags.shape, _CLEAN, np.int32) for flags in nans]

        def blame(number: int, guilty: Sequence[np.ndarray]) -> None:
            for origins, is_nan, flags in zip(found, nans, guilty, strict=True):
                origins[is_nan & flags & (origins == _CLEAN)] = number

        op = node.op
        can_repeat = isinstance(op, ops.Prim) and not op.effects
        if not suspects or (can_repeat and is_elementwise(node)):
            made = _nans_with_only(None, node, args) if suspects else nans
            if any(flags.any() for flags in made):
                blame(self._add(node, _making(node, _values(args), made)), made)
        for number in suspects[:-1] if can_repeat else ():
            blame(number, _nans_with_only(number, node, args))
        if suspects:
            blame(suspects[-1 if can_repeat else 0], nans)
        return list(map(_tainted, results, found))

    def _with_origin(self, node: Node, position: int, arg: Any) -> Any:
        if isinstance(arg, _Tainted) or not (flags := _nans(arg)).any():
            return arg
        atom = node.inputs[position]
        what = "a constant" if isinstance(atom, Const) else "an argument, a Parameter or a constant"
        deed = f"reads a NaN that no operation made. It is in {what} of type {show(atom.type)}."
        return _Tainted(arg, np.where(flags, self._add(node, deed), _CLEAN))

    def _add(self, node: Node, deed: str) -> int:
        self.origins.append(_Origin(node, self._phase, deed))
        return len(self.origins) - 1


def _nans_with_only(number: int | None, node: Node, args: Sequence[Any]) -> list[np.ndarray]:
    """Where the results would be NaN, if all NaNs but those from one origin were ones."""
    assert isinstance(node.op, ops.Prim)
    cleaned = [
        jnp.where((x.origins == _CLEAN) | (x.origins == number), x.value, 1)
        if isinstance(x, _Tainted)
        else x
        for x in args
    ]
    return list(map(_nans, bind(node.op, cleaned)))


def _making(node: Node, args: Sequence[Any], made: Sequence[np.ndarray]) -> str:
    flags = next(flags for flags in made if flags.any())
    index = tuple(map(int, np.argwhere(flags)[0]))
    deed = "made a NaN" + (f" at index {list(index)} of {list(flags.shape)}" if index else "")
    if is_elementwise(node):
        operands = (str(np.broadcast_to(x, flags.shape)[index]) for x in args)
        return f"{deed}, from {' and '.join(operands)}."
    is_infinite = any(_is_inexact(x) and np.isinf(np.asarray(x)).any() for x in args)
    return deed + (", from operands that hold an infinity." if is_infinite else ".")


def _is_inexact(value: Any) -> bool:
    return value is not None and is_differentiable(jax.typeof(value))


def _nans(value: Any) -> np.ndarray:
    return np.asarray(np.isnan(np.asarray(value)) if _is_inexact(value) else False)


def _tainted(value: Any, origins: np.ndarray) -> Any:
    return _Tainted(value, np.asarray(origins)) if (origins != _CLEAN).any() else value


def _values(items: Sequence[Any]) -> list[Any]:
    return [x.value if isinstance(x, _Tainted) else x for x in items]
