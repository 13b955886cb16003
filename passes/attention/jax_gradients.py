"""Recognises the backward pass that `jax.grad` has written for an attention.

The forward pass no longer shows a `stop_gradient`'s or a custom rule's effect. So ours replaces
JAX's only where that is shown, node by node, to be the plain derivative: the softmax's own, with
the same factors and masks on either side of it as the forward pass has.
"""

import enum
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from anfgrad.ir.attention import depending_on
from anfgrad.ir.graph import Atom, Graph, Node, is_scalar
from anfgrad.ir.types import size
from anfgrad.passes.attention import layouts
from anfgrad.passes.attention.layouts import Layout
from anfgrad.passes.attention.match import Match, Matcher, Role, is_float
from anfgrad.passes.attention.scalars import is_pointwise
from anfgrad.passes.simplify.table import setting


class Term(enum.Enum):
    """Of the derivative of `powers / totals`, where `ct` is that of the weights."""

    CT = "ct"
    INVERSE_SQUARE = "totals ** -2"
    SCALED = "ct * totals ** -2"
    WEIGHTED = "ct * totals ** -2 * powers"
    SUMMED = "its sum over each row"
    OF_TOTALS = "minus that"
    QUOTIENT = "ct / totals"
    OF_POWERS = "the sum of the last two"
    OF_SCORES = "that times the powers"
    # From JAX 0.12, OF_TOTALS is the sum over each row of the second of these.
    NEGATED = "-ct / totals"
    NEGATED_WEIGHTED = "-ct / totals * weights"


_STEPS: dict[tuple[Any, ...], Term] = {
    ("mul", Term.CT, Term.INVERSE_SQUARE): Term.SCALED,
    ("mul", Term.SCALED, Role.POWER): Term.WEIGHTED,
    ("reduce_sum", Term.WEIGHTED): Term.SUMMED,
    ("neg", Term.SUMMED): Term.OF_TOTALS,
    ("reduce_sum", Term.OF_TOTALS): Term.OF_TOTALS,
    ("div", Term.CT, Role.TOTAL): Term.QUOTIENT,
    ("neg", Term.QUOTIENT): Term.NEGATED,
    ("mul", Role.WEIGHT, Term.NEGATED): Term.NEGATED_WEIGHTED,
    ("reduce_sum", Term.NEGATED_WEIGHTED): Term.OF_TOTALS,
    ("add_any", Term.QUOTIENT, Term.OF_TOTALS): Term.OF_POWERS,
    ("mul", Term.OF_POWERS, Role.POWER): Term.OF_SCORES,
}


class JaxGradient(NamedTuple):
    cotangent: Atom
    # For the queries, keys and values that get one: the product that gives it, and its layout.
    results: dict[int, tuple[Node, Layout]]


class _Differs(Exception):
    pass


def _require(holds: object) -> None:
    if not holds:
        raise _Differs


def jax_gradient(forward: Matcher, match: Match) -> JaxGradient | None:
    """If it is all that the forward match has left unexplained."""
    try:
        return _Backward(forward, match).match()
    except _Differs:
        return None


class _Backward:
    def __init__(self, forward: Matcher, match: Match) -> None:
        self._forward, self._match = forward, match
        self._term: dict[Atom, Any] = dict(forward.role)
        self._layout, self._scalars = forward.layout, forward.scalars
        self._cotangents: set[Atom] = set()  # Each has the output's layout.
        ((self._mix, _, self._weights),) = forward.mixes
        self._results: dict[int, tuple[Node, Layout]] = {}
        self._has_ct = False

    def match(self) -> JaxGradient:
        for _, node in self._forward.in_order(self._forward.unexplained, self._term):
            self._step(node)
        _require(self._term.keys().isdisjoint(self._forward.graph.outputs))
        _require(self._mix is self._match.last and self._results and self._scalars.is_faithful)
        _require(len(self._cotangents) == 1)
        return JaxGradient(self._cotangents.pop(), self._results)

    def _step(self, node: Node) -> None:
        name, terms = node.op.name, [self._term.get(x) for x in node.inputs]
        if (name, *terms) in (("mul", None, Term.INVERSE_SQUARE), ("div", None, Role.TOTAL)):
            self._follow_back(node.inputs[0])
            terms[0] = Term.CT
        inside = [x for x in node.inputs if x in self._term]
        if name == "dot_general":
            _require(len(inside) == 1)
            return self._product(node, *inside)
        term, layout = _STEPS.get((name, *terms)), None
        is_cast = name == "convert_element_type" and is_float(node.outputs[0])
        if name == "integer_pow" and terms == [Role.TOTAL] and setting(node, "y") == -2:
            term = Term.INVERSE_SQUARE
        elif (layouts.is_rearrangement(node) or is_cast) and isinstance(terms[0], Term):
            term = terms[0]
        elif is_pointwise(node) and {*terms} == {Term.OF_SCORES, None}:
            term = Term.OF_SCORES
        _require(term)
        if Role.WEIGHT in terms:  # The softmax's own result, and not what dropout leaves of it.
            _require(node.inputs[0] in self._forward.shares)
        if name == "reduce_sum":
            own, axes = self._layout[inside[0]], setting(node, "axes")
            over = () if terms == [Term.OF_TOTALS] else (self._match.key,)
            _require(layouts.axes_in(own[i] for i in axes) == over)
            _require(layouts.length(over) * size(node.outputs[0].type) == size(inside[0].type))
            layout = tuple(x for i, x in enumerate(own) if i not in axes)
        elif layouts.is_rearrangement(node):
            layout = layouts.of_result(node, self._layout[inside[0]])
        else:
            layout = layouts.joined([self._layout[x] for x in inside], node.outputs[0].type.ndim)
        _require(layout is not None)
        (result,) = node.outputs
        self._term[result], self._layout[result] = term, layout or ()
        self._scalars.within.add(result)
        if Term.OF_POWERS in terms and term is Term.OF_SCORES:
            self._scalars.give(result, self._layout[result])

    def _follow_back(self, ct: Atom) -> None:
        """To the product of the output's cotangent and the values."""
        _require(not self._has_ct)
        forward, values, before = self._forward, self._match.operands[2], [ct]
        producer = forward.origins.producer
        for node in (producer[x] for x in before if x in producer):
            if is_pointwise(node) or layouts.is_rearrangement(node):
                before += (
                    x for x in node.inputs if size(x.type) == size(ct.type) and x not in before
                )
        found = [n for x in before if (n := producer.get(x)) and n.op.name == "dot_general"]
        _require(len(found) == 1 and values.array in found[0].inputs)
        (product,), chain = found, tuple(producer[x] for x in reversed(before) if x in producer)
        self._scalars.within |= depending_on(Graph((), chain, ()), product.outputs)
        side = product.inputs.index(values.array)
        sides = [values.layout, self._match.layout][:: -1 if side else 1]
        _require((layout := layouts.of_product(product, sides)) is not None)
        self._scalars.give(product.outputs[0], layout or ())
        self._cotangents.add(product.inputs[1 - side])
        powers = next(x for x, role in forward.role.items() if role is Role.POWER)
        _require(ct.type.shape == powers.type.shape)
        self._term[ct], self._layout[ct], self._has_ct = Term.CT, self._layout[powers], True
        _require(self._factors(ct) == self._forward_factors(forward.scalar(self._weights)))

    def _product(self, node: Node, inside: Atom) -> None:
        """One of the three that give a gradient."""
        side, operands = node.inputs.index(inside), self._match.operands
        other = node.inputs[1 - side]
        if self._term[inside] is Term.OF_SCORES:
            _require(self._factors(inside) == self._forward_factors(self._forward.scores[0]))
            options = [(1 - i, x.layout) for i, x in enumerate(operands[:2]) if x.array is other]
        else:
            _require(inside is self._weights)
            self._cotangents.add(other)
            options = [(2, self._match.layout)]
        for position, own in options:
            layout = layouts.of_product(node, [self._layout[inside], own][:: -1 if side else 1])
            wanted = {*layouts.axes_in(operands[position].layout)}
            if layout and {*layouts.axes_in(layout)} == wanted:
                _require(position not in self._results and is_float(node.outputs[0]))
                self._results[position] = node, layout
                return
        raise _Differs

    def _forward_factors(self, scalar: Atom) -> Counter[Hashable]:
        return Counter(self._along(scalar, is_linear=False))

    def _factors(self, array: Atom) -> Counter[Hashable]:
        return Counter(self._along(self._forward.scalar(array), is_linear=True))

    def _along(self, scalar: Atom, *, is_linear: bool) -> Iterable[Hashable]:
        """What a scalar has been multiplied, divided and masked by, since it was given."""
        builder = self._scalars.builder
        varying = depending_on(Graph((), tuple(builder.nodes), ()), self._scalars.given)
        _require(scalar in varying)
        while node := builder.producer.get(scalar):
            name, positions = node.op.name, [i for i, x in enumerate(node.inputs) if x in varying]
            _require(len(positions) == 1 and is_float(scalar))
            (at,) = positions
            scalar, others = node.inputs[at], _without(node.inputs, at)
            if name == "mul" or (name, at) == ("div", 0):
                yield name, *others
            elif name == "select_n" and len(others) == 2:
                _require(not is_linear or (is_scalar(others[1]) and others[1].scalar == 0))
                yield name, others[0], at
            else:
                is_shift = name == "add" or (name, at) == ("sub", 0)
                _require(name == "convert_element_type" or (is_shift and not is_linear))


def _without(atoms: Sequence[Atom], position: int) -> list[Atom]:
    return [x for i, x in enumerate(atoms) if i != position]
