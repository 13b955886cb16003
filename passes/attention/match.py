"""Recognises attention from the dataflow.

It starts at a product, and gives every value that follows a role, from a table, until the weights
meet the values. A reader that the table lacks ends the match, so nothing else can need the scores.
"""

import enum
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from anfgrad.ir import ops
from anfgrad.ir.analysis.phases import is_jax_backward
from anfgrad.ir.axes import other_axes
from anfgrad.ir.graph import Atom, Graph, Node, Var
from anfgrad.ir.source import brief
from anfgrad.ir.types import is_distributed, size
from anfgrad.passes.attention import layouts
from anfgrad.passes.attention.layouts import Axis, Layout
from anfgrad.passes.attention.scalars import Operand, Origins, Scalars, is_pointwise, without_casts
from anfgrad.passes.simplify.table import setting


class Role(enum.Enum):
    """Each is named as a message names it."""

    SCORE = "scores"
    PEAK = "rows' maxima"
    SHIFTED = "shifted scores"
    NO_PEAK = "shifted scores' maxima"
    POWER = "exponentials"
    SCALED = "scaled exponentials"
    TOTAL = "rows' sums"
    INVERSE = "rows' inverse sums"
    LOG_TOTAL = "rows' log-sums"
    LOG_WEIGHT = "log-weights"
    WEIGHT = "weights"
    MIXED = "unnormalised output"
    OUTPUT = "output"


R, OTHER = Role, None
RETURNED = "are returned"
# An operand from outside is OTHER, or the number that it must be. Any pointwise primitive takes
# scores to scores, and a rearrangement or a cast keeps a role.
_STEPS: dict[tuple[Any, ...], Role] = {
    ("reduce_max", R.SCORE): R.PEAK,
    ("reduce_max", R.SHIFTED): R.NO_PEAK,
    **{("max", -math.inf, peak): peak for peak in (R.PEAK, R.NO_PEAK)},
    **{("stop_gradient", peak): peak for peak in (R.PEAK, R.NO_PEAK)},
    ("sub", R.SCORE, R.PEAK): R.SHIFTED,
    ("sub", R.SHIFTED, R.NO_PEAK): R.SHIFTED,
    ("exp", R.SHIFTED): R.POWER,
    ("exp", R.SCORE): R.POWER,
    ("reduce_sum", R.POWER): R.TOTAL,
    ("reduce_sum", R.SCALED): R.TOTAL,
    ("div", R.POWER, R.TOTAL): R.WEIGHT,
    ("div", 1, R.TOTAL): R.INVERSE,
    ("reciprocal", R.TOTAL): R.INVERSE,
    ("mul", R.POWER, R.INVERSE): R.WEIGHT,
    ("log", R.TOTAL): R.LOG_TOTAL,
    ("sub", R.SHIFTED, R.LOG_TOTAL): R.LOG_WEIGHT,
    ("exp", R.LOG_WEIGHT): R.WEIGHT,
    ("dot_general", R.WEIGHT, OTHER): R.OUTPUT,
    ("dot_general", R.POWER, OTHER): R.MIXED,
    ("dot_general", R.SCALED, OTHER): R.MIXED,
    ("div", R.MIXED, R.TOTAL): R.OUTPUT,
    ("mul", R.MIXED, R.INVERSE): R.OUTPUT,
}
# Dropout, and whatever else is linear in the weights.
for _old, _new in ((R.WEIGHT, R.WEIGHT), (R.POWER, R.SCALED), (R.SCALED, R.SCALED)):
    _STEPS |= {(name, _old, OTHER): _new for name in ("mul", "div")}
    _STEPS |= {("select_n", OTHER, 0, _old): _new, ("select_n", OTHER, _old, 0): _new}
    _STEPS |= {("name", _old): _new}
_STEPS |= {
    (name, *operands[::-1]): role
    for (name, *operands), role in _STEPS.items()
    if name in ("max", "mul", "dot_general")
}


class NotFusedError(Exception):
    """Its message completes "not fused: ..."."""


class Match(NamedTuple):
    last: Node  # The node that gives the output.
    layout: Layout  # The output's.
    batch: tuple[Axis, ...]  # Those that the keys have come first.
    query: Axis
    key: Axis
    depth: tuple[Axis, ...]  # The features of the queries and keys.
    width: tuple[Axis, ...]  # Those of the values.
    operands: tuple[Operand, ...]  # The queries, keys and values, and then the graphs' own.
    score: Graph
    weight: Graph
    precisions: tuple[Any, Any]
    unshifted: np.dtype | None


class Matcher:
    def __init__(
        self, graph: Graph, origins: Origins, readers: Mapping[Atom, Sequence[int]], product: Node
    ) -> None:
        self.graph, self.origins, self._readers, self._product = graph, origins, readers, product
        self.role: dict[Atom, Role] = {}
        self.layout: dict[Atom, Layout] = {}
        self.scalars = Scalars(origins)
        # The positions of the readers that are left: a gradient from JAX may explain them.
        self.unexplained: list[int] = []
        self._key: Axis | None = None
        self.scores: list[Atom] = []  # What each maximum, shift or exponential is of.
        self._unshifted: set[np.dtype | None] = set()
        self.shares: dict[Atom, Var] = {}  # The results of the softmax, or its exponentials.
        self.mixes: list[tuple[Node, Operand, Atom]] = []  # With the values and the weight.

    def match(self) -> Match:
        (scores,) = self._product.outputs
        self.role[scores], self.layout[scores] = R.SCORE, layouts.new_layout(scores.type.shape)
        first = self.scalars.give(scores, self.layout[scores])
        self.scalars.within.add(scores)
        last = None
        for i, node in self.in_order(self._readers[scores], self.role):
            if last or (node.op.name == "integer_pow" and setting(node, "y") == -2):
                self.unexplained.append(i)
            elif self._step(node) is R.OUTPUT:
                last = node
                del self.role[node.outputs[0]]
        for atom in self.graph.outputs:
            if role := self.role.get(atom):
                raise NotFusedError(f"its {role.value} {RETURNED}")
        if last is None or len(self.mixes) > 1:
            raise self.refusal()
        return self._found(first, last)

    def in_order(
        self, positions: Iterable[int], followed: Container[Atom]
    ) -> Iterator[tuple[int, Node]]:
        """These nodes, and the readers of any of their results that the caller has `followed`."""
        pending = set(positions)
        while pending:
            pending.remove(i := min(pending))
            yield i, (node := self.graph.nodes[i])
            pending.update(j for v in node.outputs if v in followed for j in self._readers[v])

    def refusal(self) -> NotFusedError:
        nodes = [self.graph.nodes[i] for i in self.unexplained]
        if any(map(is_jax_backward, nodes)):
            cause = "jax.grad's backward pass does more than scale and mask its scores"
            return NotFusedError(f"{cause}. Use ag.grad")
        if not nodes or nodes[0].op.name == "dot_general":
            return NotFusedError("its weights are applied to more than one array of values")
        role = next(filter(None, map(self.role.get, nodes[0].inputs)))
        return NotFusedError(f"{_named(nodes[0])} reads its {role.value}")

    def _step(self, node: Node) -> Role:
        role, name = self._next_role(node), node.op.name
        inside = [x for x in node.inputs if x in self.role]
        if layouts.is_rearrangement(node):
            layout = layouts.of_result(node, self.layout[inside[0]])
        elif name == "dot_general":
            layout = self._mixed(node, *inside)
        elif name.startswith("reduce_") and not is_pointwise(node):
            layout = self._reduced(node, *inside)
        else:
            layout = layouts.joined([self.layout[x] for x in inside], node.outputs[0].type.ndim)
        (result,) = node.outputs
        is_row = role in (R.PEAK, R.NO_PEAK, R.TOTAL, R.INVERSE, R.LOG_TOTAL)
        if layout is None or not (
            is_row or size(result.type) == layouts.length(layouts.axes_in(layout))
        ):
            raise NotFusedError(f"{_named(node)} mixes or repeats its axes")
        self.role[result], self.layout[result] = role, layout
        self.scalars.within.add(result)
        before = self.role[inside[0]]
        if before is R.SCORE is not role:
            self.scores.append(self.scalar(inside[0]))
        if name == "exp" and role is R.POWER:
            self._unshifted.add(result.type.dtype if before is R.SCORE else None)
        if role in (R.POWER, R.WEIGHT) and role not in map(self.role.get, inside):
            self.shares[result] = self.scalars.give(result, layout)
        if before is R.SCALED and role is R.TOTAL and not self._only_drops_zeros(inside[0]):
            raise NotFusedError(f"{_named(node)} sums exponentials that have been scaled")
        return role

    def _next_role(self, node: Node) -> Role:
        name, roles = node.op.name, [self.role.get(x) for x in node.inputs]
        first = next(filter(None, roles))
        if name == "integer_pow" and setting(node, "y") == -1:
            name = "reciprocal"
        constants = map(self.origins.constant, node.inputs)
        numbers = [
            role if x is None else x.item() for role, x in zip(roles, constants, strict=True)
        ]
        role = _STEPS.get((name, *numbers)) or _STEPS.get((name, *roles))
        if name == "eq" and R.PEAK in roles and node.source and node.source.jax_pass:
            raise NotFusedError("jax.grad differentiates its maximum. Put that under stop_gradient")
        if any(is_distributed(x.type) for x in (*node.inputs, *node.outputs)):
            raise NotFusedError("its arrays have explicit shardings")
        if layouts.is_rearrangement(node):
            role = first
        elif role is None and is_pointwise(node):
            role = R.SCORE if {*roles} <= {R.SCORE, OTHER} else self._after_cast(node, first)
        if role is None or not isinstance(node.op, ops.Prim) or node.op.params.get("accuracy"):
            raise NotFusedError(f"{_named(node)} reads its {first.value}")
        return role

    def _after_cast(self, node: Node, role: Role) -> Role | None:
        """Within a softmax, only one that is no narrower than the scores changes nothing."""
        if node.op.name != "convert_element_type" or not is_float(result := node.outputs[0]):
            return None
        is_narrower = result.type.dtype.itemsize < self.scores[0].type.dtype.itemsize
        if not is_narrower or role in (R.WEIGHT, R.SCALED, R.TOTAL, R.MIXED):
            return role
        return R.SCALED if role is R.POWER else None

    def scalar(self, atom: Atom) -> Atom:
        return self.scalars.of(atom, self.layout[atom])

    def _reduced(self, node: Node, x: Atom) -> Layout:
        layout, axes = self.layout[x], setting(node, "axes")
        over = layouts.axes_in(layout[i] for i in axes)
        if len(over) != 1 or self._key not in (None, *over):
            raise NotFusedError(f"{_named(node)} is not over one axis of keys")
        (self._key,) = over
        self._key.may_split = False
        return tuple(layout[i] for i in other_axes(len(layout), axes))

    def _mixed(self, node: Node, weights: Atom) -> Layout | None:
        side = node.inputs.index(weights)
        values, layout = node.inputs[1 - side], self.layout[weights]
        summed, batch = setting(node, "dimension_numbers")
        own = list(layouts.new_layout(values.type.shape))
        for pair in (summed, batch):
            for ours, theirs in zip(pair[side], pair[1 - side], strict=True):
                own[theirs] = layout[ours]
        self.mixes.append((node, Operand(values, tuple(own)), weights))
        return layouts.of_product(node, [layout, tuple(own)][:: -1 if side else 1])

    def _only_drops_zeros(self, scaled: Atom) -> bool:
        """As `softmax(where=...)` does, which sums only where the score is not -inf."""
        producer = self.scalars.builder.producer
        kept, hidden = (
            producer.get(without_casts(producer, x)) for x in (self.scalar(scaled), self.scores[0])
        )
        return bool(
            kept
            and hidden
            and kept.op.name == hidden.op.name == "select_n"
            and kept.inputs[0] is hidden.inputs[0]
            and without_casts(producer, kept.inputs[2]) in self.shares.values()
            and getattr(without_casts(producer, hidden.inputs[1]), "scalar", 0) == -math.inf
        )

    def _found(self, first: Var, last: Node) -> Match:
        ((mix, values, weights),), key, scalars = self.mixes, self._key, self.scalars
        assert key is not None
        weight, producer = self.scalar(weights), scalars.builder.producer
        if len({without_casts(producer, x) for x in self.scores}) > 1 or len(self._unshifted) > 1:
            raise NotFusedError("its softmax takes its maximum or its sum from other scores")
        side, summed = mix.inputs.index(weights), setting(mix, "dimension_numbers")[0]
        if layouts.axes_in(self.layout[weights][i] for i in summed[side]) != (key,):
            raise NotFusedError(f"{_named(mix)} does not sum over the keys alone")
        queries, keys, depth = self._factors(key)
        scored = self.layout[self._product.outputs[0]]
        width = tuple(x for x in layouts.axes_in(values.layout) if x not in layouts.axes_in(scored))
        others = set(layouts.axes_in((*keys.layout, *values.layout)))
        free = [axis for axis in layouts.axes_in(queries.layout) if axis not in others]
        if not free or key in layouts.axes_in(queries.layout):
            raise NotFusedError("each query has keys or values of its own")
        # Heads that share their keys are beside the queries, and are fewer.
        query = max(reversed(free), key=lambda axis: axis.length)
        query.may_split = False
        factors = [queries, keys, values]
        if not self.unexplained:  # A gradient from JAX is by the operands as they are.
            factors = [self._smallest(x, (query, key, *depth, *width)) for x in factors]
        inputs = [x.array for x in factors]
        if not all(map(is_float, (*inputs, self.scores[0], first, *last.outputs))):
            raise NotFusedError("it is not in floats of 16 bits or more")
        if not all(size(x.type) for x in inputs):
            raise NotFusedError("its heads are empty")
        if not scalars.is_faithful:
            raise NotFusedError(
                "its scores or its mask are rearranged in a way that tiles cannot follow"
            )
        in_order = dict.fromkeys(layouts.axes_in((*factors[1].layout, *scored)))
        batch = tuple(x for x in in_order if x not in (query, key, *layouts.leaves(depth)))
        axes = (*batch, query, key)
        graphs = (scalars.graph(x, weight, axes, "weight") for x in self.shares.values())
        return Match(
            last,
            self.layout[last.outputs[0]],
            batch,
            query,
            key,
            depth,
            width,
            (*factors, *scalars.operands),
            scalars.graph(first, without_casts(producer, self.scores[0]), axes, "score"),
            next(graph for graph in graphs if graph.params[0] in graph.reads),
            (_precision(self._product), _precision(mix)),
            self._unshifted.pop(),
        )

    def _factors(self, key: Axis) -> tuple[Operand, Operand, tuple[Axis, ...]]:
        """The queries, the keys, and the axes that their product sums over."""
        node = self._product
        summed, batch = setting(node, "dimension_numbers")
        depth = layouts.new_layout(node.inputs[0].type.shape[i] for i in summed[0])
        scored = self.layout[node.outputs[0]]
        free, sides = iter(scored[len(batch[0]) :]), []
        for x, its_summed, its_batch in zip(node.inputs, summed, batch, strict=True):
            known = dict(zip((*its_summed, *its_batch), (*depth, *scored), strict=False))
            sides.append(
                Operand(
                    x, tuple(known[i] if i in known else next(free) for i in range(x.type.ndim))
                )
            )
        queries, keys = sides[:: 1 if key in layouts.axes_in(sides[1].layout) else -1]
        return queries, keys, layouts.axes_in(depth)

    def _smallest(self, operand: Operand, needed: Sequence[Axis]) -> Operand:
        """From before its rearrangements, and so before keys are repeated for each head."""
        while (node := self.origins.producer.get(operand.array)) and layouts.is_rearrangement(node):
            if (before := layouts.of_operand(node, operand.layout)) is None:
                break
            dropped = {*layouts.axes_in(operand.layout)}.difference(layouts.axes_in(before))
            if not dropped.isdisjoint(layouts.leaves(needed)):
                break
            operand = Operand(node.inputs[0], before)
        return operand


def is_float(atom: Atom) -> bool:
    return bool(jnp.issubdtype(atom.type.dtype, jnp.floating) and atom.type.dtype.itemsize > 1)


def _precision(product: Node) -> Any:
    """One that serves whichever side an operand is on."""
    precision = setting(product, "precision")
    return max(precision, key=lambda x: x.value) if isinstance(precision, tuple) else precision


def _named(node: Node) -> str:
    is_marked = isinstance(node.op, ops.Call)
    name = "a marked call" if is_marked else f"`{getattr(node.op, 'original', node.op).name}`"
    return name + (f" at {line}" if (line := brief(node.source)) else "")
