"""Makes a large value again wherever it is read, if that is cheap and takes only small inputs.

A mask, a position bias or a rotary table is often built once for all layers. It would then exist
whole for the length of the step. Beside its reader, it fuses or is chunked with it.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from anfgrad.ir import ops
from anfgrad.ir.builder import Builder, map_graphs, memoised
from anfgrad.ir.families import VIEWS, is_elementwise
from anfgrad.ir.graph import Atom, Graph, Node, Op, Var, fresh
from anfgrad.ir.types import is_array, is_distributed, nbytes, size
from anfgrad.passes.extract import extract

_CHEAP = VIEWS | {"iota", "gather", "concatenate", "stack", "pad"}
_MOST_NODES = 48
# The inputs have at most this share of the value's elements.
_SMALL = 1 / 8


class _Recipe(NamedTuple):
    graph: Graph  # From the `inputs` to the value.
    inputs: tuple[Atom, ...]
    is_shared: bool  # Whether it, or a large value that it is made from, has several readers.


def rebuild_where_read(graph: Graph, limit: float, *, within: bool = True) -> Graph:
    """For values of more than `limit` bytes, and in the graphs `within` this one too."""

    def transform(graph: Graph) -> Graph:
        recipes = _recipes(graph, limit)
        if not recipes and not (within and any(node.op.graphs for node in graph.nodes)):
            return graph
        builder, taken = Builder(share=False), _taken_inside(graph, recipes)
        for node in graph.nodes:
            op, inputs = node.op, list(node.inputs)
            if op.graphs and (positions := taken.get(op)):
                op, inputs = _making_its_own(op, inputs, {i: recipes[inputs[i]] for i in positions})
            elif not op.graphs and recipes.keys().isdisjoint(node.outputs):
                shared = {x: recipes[x] for x in inputs if x in recipes and recipes[x].is_shared}
                own = {
                    x: builder.inline(*recipe[:2], node.source)[0] for x, recipe in shared.items()
                }
                inputs = [own.get(x, x) for x in inputs]
            if within and not isinstance(op, ops.Custom):
                op = map_graphs(op, transform_inner) or op
            is_same = op is node.op and inputs == list(node.inputs)
            builder.add(node if is_same else node._replace(op=op, inputs=tuple(inputs)))
        return builder.finish_like(graph)

    transform_inner = memoised(transform)
    return transform(graph)


def _is_cheap(node: Node) -> bool:
    op = node.op
    if op.effects or not all(is_array(v.type) and not is_distributed(v.type) for v in node.outputs):
        return False
    if isinstance(op, ops.Prim) and op.name == "dot_general":  # An outer product.
        return all(node.inputs[0].type.shape[i] == 1 for i in op.params["dimension_numbers"][0][0])
    return op.name in _CHEAP or is_elementwise(node)


def _recipes(graph: Graph, limit: float) -> dict[Atom, _Recipe]:
    position: dict[Atom, int] = {v: i for i, node in enumerate(graph.nodes) for v in node.outputs}
    found: dict[Atom, _Recipe] = {}
    for value in (v for v in position if nbytes(v.type) > limit):
        if nodes := cheap_makers(value, graph.nodes, position):
            is_shared = any(graph.reads[v] > 1 for node in nodes for v in node.outputs)
            found[value] = _Recipe(*extract(nodes, [value], "rebuilt"), is_shared)
    return found


def cheap_makers(value: Atom, nodes: Sequence[Node], position: Mapping[Atom, int]) -> list[Node]:
    """The nodes that make `value` from small ones, in order; or none, if that is not cheap."""
    small, pending = _SMALL * size(value.type), [value]
    steps: set[int] = set()
    while pending:
        i = position.get(pending.pop())
        if i is None or len(steps) > _MOST_NODES or not _is_cheap(nodes[i]):
            return []
        if i not in steps:
            steps.add(i)
            pending += [x for x in nodes[i].inputs if size(x.type) > small]
    return [nodes[i] for i in sorted(steps)]


def _taken_inside(graph: Graph, recipes: Mapping[Atom, _Recipe]) -> dict[Op, set[int]]:
    """The operands that each node with graphs makes for itself. Equal layers stay equal."""
    taken: dict[Op, set[int]] = {}
    for node in graph.nodes if recipes else ():
        if isinstance(op := node.op, ops.Call | ops.Cond | ops.Scan | ops.While):
            _, constants = op.split_index(range(len(node.inputs))[: getattr(op, "consts", None)])
        elif isinstance(op, ops.J):
            constants = [i for i in range(len(op.graph.params)) if i not in op.wrt]
        else:
            continue
        positions = {i for i in constants if node.inputs[i] in recipes}
        taken[op] = taken.get(op, positions) & positions
    return taken


def _making_its_own(
    op: Op, inputs: Sequence[Atom], recipes: Mapping[int, _Recipe]
) -> tuple[Op, list[Atom]]:
    """`op` over the recipes' inputs, in place of the operands at those positions."""
    index, operands = op.split_index(inputs)
    made = {i - len(index): recipe for i, recipe in sorted(recipes.items())}
    small = [x for recipe in made.values() for x in recipe.inputs]

    def making(graph: Graph) -> Graph:
        builder = Builder(share=False)
        params: list[Var] = []
        for i, recipe in made.items():
            params += (own := fresh(recipe.graph.param_types))
            reader = next((n.source for n in graph.nodes if graph.params[i] in n.inputs), None)
            builder.replace([graph.params[i]], builder.inline(recipe.graph, own, reader))
        for node in graph.nodes:
            builder.copy(node)
        params += [param for i, param in enumerate(graph.params) if i not in made]
        return builder.finish(params, builder.read(graph.outputs), graph.name)

    op = op.with_graphs(list(map(making, op.graphs)))
    if isinstance(op, ops.Scan | ops.While):
        op = dataclasses.replace(op, consts=op.consts + len(small) - len(made))
    elif isinstance(op, ops.J):
        wrt = tuple(len(small) + i - sum(j < i for j in made) for i in op.wrt)
        op = dataclasses.replace(op, wrt=wrt)
    return op, [*index, *small, *(x for i, x in enumerate(operands) if i not in made)]
