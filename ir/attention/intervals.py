"""Interval arithmetic on a graph of scalars, in NumPy at compile time or in JAX at run time.

A floating interval whose ends are NaN holds anything. So each comparison is written to be unsure
of one.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from anfgrad.ir import ops
from anfgrad.ir.graph import Atom, Const, Graph, Node


class Interval(NamedTuple):
    low: Any
    high: Any


def anything(dtype: np.dtype) -> Interval:
    ends: tuple[Any, Any] = (False, True) if dtype == np.bool_ else (np.nan, np.nan)
    if jnp.issubdtype(dtype, jnp.integer):
        ends = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    return Interval(*(np.asarray(end, dtype) for end in ends))


def intervals(graph: Graph, params: Sequence[Interval], xp: ModuleType) -> dict[Atom, Interval]:
    """For each value of the graph. The parameters' ends may be arrays, which broadcast."""
    found: dict[Atom, Interval] = dict(zip(graph.params, params, strict=True))
    for atom in (x for x in graph.reads if isinstance(x, Const)):
        found[atom] = Interval(*[np.asarray(atom.scalar)] * 2)
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            result = _of_node(xp, node, *(found[x] for x in node.inputs))
            for output in node.outputs:
                ends = result or anything(output.type.dtype)
                found[output] = Interval(*(xp.asarray(x).astype(output.type.dtype) for x in ends))
    return found


def _of_node(xp: ModuleType, node: Node, *operands: Interval) -> Interval | None:
    name, dtype = node.op.name, node.outputs[0].type.dtype
    if name == "convert_element_type" and dtype == np.bool_:
        return _differ(xp, operands[0], Interval(0, 0))
    if name == "select_n" and node.inputs[0].type.dtype != np.bool_:
        return None
    if name == "integer_pow" and isinstance(node.op, ops.Prim) and node.op.params["y"] == 2:
        name = "square"
    rules = _LOGICAL if dtype == np.bool_ else _FLOATING
    if jnp.issubdtype(dtype, jnp.integer):
        rules = _INTEGRAL
    if (rule := rules.get(name)) is None:
        return None
    result = rule(xp, *operands)
    if rules is _INTEGRAL and name in _MAY_WRAP:
        rough = rule(xp, *(Interval(*(end.astype(np.float32) for end in x)) for x in operands))
        lowest, highest = (np.float32(0.999 * float(end)) for end in anything(dtype))
        exact = Interval(*(end.astype(dtype) for end in result))
        return _if(xp, (rough.low >= lowest) & (rough.high <= highest), exact, anything(dtype))
    return result


def _if(xp: ModuleType, holds: Any, then: Interval, otherwise: Interval) -> Interval:
    return Interval(*(xp.where(holds, a, b) for a, b in zip(then, otherwise, strict=True)))


def _hull(xp: ModuleType, *points: Any) -> Interval:
    return Interval(reduce(xp.minimum, points), reduce(xp.maximum, points))


def _rising(name: str) -> Callable[..., Interval]:
    return lambda xp, *operands: Interval(*map(getattr(xp, name), *operands))


def _product(xp: ModuleType, x: Interval, y: Interval) -> Interval:
    return _hull(xp, *(a * b for a in x for b in y))


def _magnitude(xp: ModuleType, x: Interval) -> Interval:
    nearest = xp.maximum(xp.maximum(x.low, -x.high), xp.zeros_like(x.low))
    return Interval(nearest, xp.maximum(-x.low, x.high))


def _square(xp: ModuleType, x: Interval) -> Interval:
    return _product(xp, *[_magnitude(xp, x)] * 2)


def _quotient(xp: ModuleType, x: Interval, y: Interval) -> Interval:
    corners = _hull(xp, *(a / b for a in x for b in y))
    return _if(xp, (y.low > 0) | (y.high < 0), corners, anything(x.low.dtype))


def _of_naturals(rule: Callable[[Interval, Interval], Interval]) -> Callable[..., Interval]:
    """NumPy and XLA round a negative quotient differently."""
    return lambda xp, x, y: _if(xp, (x.low >= 0) & (y.low > 0), rule(x, y), anything(x.low.dtype))


def _power(xp: ModuleType, x: Interval, y: Interval) -> Interval:
    return _if(xp, x.low > 0, _hull(xp, *(a**b for a in x for b in y)), anything(x.low.dtype))


def _select(xp: ModuleType, which: Interval, *cases: Interval) -> Interval:
    either = _hull(xp, *cases[0], *cases[-1])
    return _if(xp, which.low, cases[-1], _if(xp, which.high, either, cases[0]))


def _less(_: ModuleType, x: Interval, y: Interval) -> Interval:
    return Interval(x.high < y.low, ~(x.low >= y.high))


def _at_most(_: ModuleType, x: Interval, y: Interval) -> Interval:
    return Interval(x.high <= y.low, ~(x.low > y.high))


def _differ(_: ModuleType, x: Interval, y: Interval) -> Interval:
    return Interval((x.high < y.low) | (x.low > y.high), ~((x.low == y.high) & (x.high == y.low)))


def _negated(_: ModuleType, x: Interval) -> Interval:
    return Interval(~x.high, ~x.low)


Rules = dict[str, Callable[..., Interval]]
_COMMON: Rules = {
    **dict.fromkeys(("convert_element_type", "copy", "name", "stop_gradient"), lambda _, x: x),
    "select_n": _select,
    "max": _rising("maximum"),
    "min": _rising("minimum"),
}
_LOGICAL: Rules = _COMMON | {
    "and": _rising("logical_and"),
    "or": _rising("logical_or"),
    "not": _negated,
    "lt": _less,
    "le": _at_most,
    "gt": lambda xp, x, y: _less(xp, y, x),
    "ge": lambda xp, x, y: _at_most(xp, y, x),
    "ne": _differ,
    "eq": lambda xp, x, y: _negated(xp, _differ(xp, x, y)),
}
_ARITHMETIC: Rules = {
    "add": _rising("add"),
    "sub": lambda _, x, y: Interval(x.low - y.high, x.high - y.low),
    "neg": lambda _, x: Interval(-x.high, -x.low),
    "mul": _product,
    "abs": _magnitude,
    "square": _square,
}
_MAY_WRAP = {*_ARITHMETIC, "convert_element_type"}
_INTEGRAL: Rules = (_COMMON | _ARITHMETIC) | {
    "sign": _rising("sign"),
    "div": _of_naturals(lambda x, y: Interval(x.low // y.high, x.high // y.low)),
    "rem": _of_naturals(lambda x, y: Interval(0 * x.low, y.high - 1)),
}
_FLOATING: Rules = (_COMMON | _ARITHMETIC) | {
    **{name: _rising(name) for name in ("exp", "log", "log1p", "sqrt", "tanh", "floor", "ceil")},
    "div": _quotient,
    "pow": _power,
    "rsqrt": lambda xp, x: Interval(1 / xp.sqrt(x.high), 1 / xp.sqrt(x.low)),
}
