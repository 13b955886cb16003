"""Which layer each node of an optimizer's update belongs to.

`tree.map` interleaves the leaves of all layers, so this follows the dataflow and not the order.
A node belongs to the one call whose results it works on. Where the gradients are joined, as by
global-norm clipping, a layer's nodes fall into one group before the join and another after it.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from anfgrad.ir import effects, ops
from anfgrad.ir.graph import Atom, Node, Op, Var, types_of
from anfgrad.ir.types import size
from anfgrad.passes.narrow import feeding_calls, is_widening_cast

# A value with at most this many elements, such as a step count or a key, belongs to no layer.
SMALL = 4
# A node's position, and which of its layers is meant, since a loop gives the results of many.
Layer = tuple[int, int]
_NO_LAYER = (-1, 0)
# With how many joins come before, counting the call itself.
Key = tuple[Layer, int]


class _Origin(NamedTuple):
    """Of a value that follows from some call."""

    layer: Layer | None  # None for a large value that was made from small ones.
    joins: int
    latest: int  # The position of the last call that it waits for.


def groups_of(nodes: Sequence[Node], results: Sequence[Atom]) -> list[Key | None]:
    origins: dict[Atom, _Origin] = {}
    key_of = _by_operands(nodes, origins)
    readers: dict[Atom, set[Key | None]] = defaultdict(set, {x: {None} for x in results})
    returned = set(results)
    for i, node in reversed(list(enumerate(nodes))):
        keys = {key for output in node.outputs for key in readers[output]}
        theirs = next(iter(keys)) if len(keys) == 1 and _may_group(node.op) else None
        is_unowned = not any(v in origins and origins[v].layer for v in node.outputs)
        if (own := key_of[i]) is None:
            # One that reads no gradient, as a moment's decay does, goes with its readers.
            key_of[i] = theirs if is_unowned or is_widening_cast(node) else None
        elif theirs and theirs[0] == own[0]:  # Its result would only wait for the join.
            key_of[i] = theirs
        elif keys == {None} and returned.isdisjoint(node.outputs) and _is_small(node):
            # A sum of all layers' norms starts in one of them, which would be unlike the rest.
            key_of[i] = None
        for atom in node.inputs:
            readers[atom].add(key_of[i])
    return key_of


def _by_operands(nodes: Sequence[Node], origins: dict[Atom, _Origin]) -> list[Key | None]:
    feeding = feeding_calls(nodes)
    layers = _gradients_by_layer(nodes, feeding)
    # Calls with gradients of the same types are one layer, though each may run its own way.
    counts = Counter(types_of(own) for found in layers.values() for own in found)
    key_of: list[Key | None] = [None] * len(nodes)
    grouped: set[Atom] = set()
    for i, node in enumerate(nodes):
        if i in layers:
            origins.update(dict.fromkeys(node.outputs, _Origin(_NO_LAYER, 1, i)))
            for number, own in enumerate(layers[i]):
                if counts[types_of(own)] > 1:
                    origins.update(dict.fromkeys(own, _Origin((i, number), 1, i)))
        elif operands := {x: origins[x] for x in node.inputs if x in origins}:
            origin = _origin(node, operands, feeding.isdisjoint(node.outputs))
            origins.update(dict.fromkeys(node.outputs, origin))
            # A gradient's own cast belongs with its one reader, which may come after a join.
            is_first_cast = is_widening_cast(node) and node.inputs[0] not in grouped
            if origin.layer not in (None, _NO_LAYER) and not is_first_cast:
                key_of[i] = origin.layer or _NO_LAYER, origin.joins
                grouped.update(node.outputs)
    return key_of


def _gradients_by_layer(nodes: Sequence[Node], feeding: set[Atom]) -> dict[int, list[list[Var]]]:
    """A result that any call of a layer passes to a later call is no weight's gradient."""
    layers = {i: found for i, node in enumerate(nodes) if (found := _results_by_layer(node))}
    calls = Counter(nodes[i].op for i in layers)
    streams = {
        (kind, j)
        for i, found in layers.items()
        for own in found
        for j, v in enumerate(own)
        for kind in ((nodes[i].op, types_of(own)) if v in feeding else ())
    }

    def gradients(op: Op, own: Sequence[Var]) -> list[Var]:
        kind = op if calls[op] > 1 else types_of(own)  # A lone call goes by those that are like it.
        return [v for j, v in enumerate(own) if (kind, j) not in streams]

    return {i: [gradients(nodes[i].op, own) for own in found] for i, found in layers.items()}


def _origin(node: Node, operands: dict[Atom, _Origin], is_free: bool) -> _Origin:
    latest = max(each.latest for each in operands.values())
    large = [each for x, each in operands.items() if each.layer and size(x.type) > SMALL]
    gives_small = all(size(v.type) <= SMALL for v in node.outputs)
    layers = {
        each.layer or _NO_LAYER for each in large or (operands.values() if gives_small else ())
    }
    # A gradient that several calls add to belongs to the last of them.
    is_sum = node.op.name == "add_any" and len(large) == len(operands) and _NO_LAYER not in layers
    mine = max(layers, default=None)
    if mine and not (is_free and _may_group(node.op) and (len(layers) == 1 or is_sum)):
        mine = _NO_LAYER
    if mine is None or mine == _NO_LAYER or is_sum:
        return _Origin(mine, max(each.joins for each in operands.values()), latest)
    # What is known before the layer's call, as the loss is, holds nothing up.
    waits = (x.joins + (x.layer != mine) for x in operands.values() if x.latest >= mine[0])
    return _Origin(mine, max(waits), latest)


def _is_small(node: Node) -> bool:
    return all(size(x.type) <= SMALL for x in (*node.inputs, *node.outputs))


def _may_group(op: Op) -> bool:
    return not op.effects and op.features.isdisjoint((ops.Call, effects.UNPORTABLE))


def _results_by_layer(node: Node) -> list[Sequence[Var]]:
    """A call's results; or a scan's carries, by the call in its body that gives each."""
    op = node.op
    if isinstance(op, ops.Call):
        return [node.outputs]
    if not (isinstance(op, ops.Scan) and ops.Call in op.features):
        return []
    final: dict[Atom, Var] = dict(zip(op.graph.outputs[: op.carries], node.outputs, strict=False))
    found = (results for inner in op.graph.nodes for results in _results_by_layer(inner))
    return [[final[v] for v in results if v in final] for results in found]
