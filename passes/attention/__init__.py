"""Finds each attention, and fuses it: into the target's kernel, or into a node that runs in tiles.

It runs before layers are shared, while a mask's own graph still lies beside its readers.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from anfgrad.ir import ops
from anfgrad.ir.analysis.phases import is_jax_backward
from anfgrad.ir.attention import Attention, array_type, tiling
from anfgrad.ir.builder import Builder, map_graphs, rewrite
from anfgrad.ir.families import VIEWS, is_barrier, is_elementwise
from anfgrad.ir.graph import Atom, Const, Graph, Node
from anfgrad.ir.importer import apply
from anfgrad.ir.source import Source
from anfgrad.ir.target import Target
from anfgrad.ir.types import nbytes, size
from anfgrad.passes.attention import layouts
from anfgrad.passes.attention.kernel import KernelCall, Unsuited, by_kernel, kernel_call
from anfgrad.passes.attention.layouts import Layout
from anfgrad.passes.attention.match import Match, Matcher, NotFusedError
from anfgrad.passes.attention.scalars import Origins, key_word
from anfgrad.passes.rebuild import cheap_makers, rebuild_where_read

# Under a budget, one layer's scores, or a bias, stay whole only within this share of the allowance.
_WHOLE_SHARE = 1 / 32


class Found(NamedTuple):
    """An attention in the user's code, and what became of it."""

    source: Source
    op: Attention | None = None  # None if it is left as it is written.
    kernel: KernelCall | None = None
    reason: str = ""  # Why it is not fused, or not by the target's kernel.


def fuse_attention(
    graph: Graph, target: Target, allowance: float
) -> tuple[Graph, tuple[Found, ...]]:
    if not {"dot_general", "exp", "reduce_sum"} <= graph.features:
        return graph, ()
    graph, fuser = rewrite(graph, {ops.Call: [_inlined]}, share=False), _Fuser(target, allowance)
    fused = fuser.transform(0, (), graph)
    if fuser.given_masks:
        # A mask that is made outside the loop or the call that holds its attention is moved in.
        again = _Fuser(target, allowance)
        other = again.transform(0, (), rebuild_where_read(graph, min(fuser.given_masks) - 1))
        if sum(again.given_masks) < sum(fuser.given_masks):
            fuser, fused = again, other
    return fused, tuple(fuser.found)


class _Fuser:
    def __init__(self, target: Target, allowance: float) -> None:
        self._target, self._allowance = target, allowance
        self.found: list[Found] = []
        self.given_masks: list[int] = []  # The bytes of each that is a parameter of its graph.
        self.transform = functools.cache(self._transform)

    def _transform(self, order: int, given: tuple[Const | None, ...], graph: Graph) -> Graph:
        """The graph will be differentiated `order` times. Some parameters are `given` constants."""
        if "exp" not in graph.features:
            return graph
        constants: dict[Atom, Const] = {x: c for x, c in zip(graph.params, given) if c}
        builder = Builder(share=False)
        for node in graph.nodes:
            if not (op := node.op).graphs or isinstance(op, ops.Custom):
                builder.copy(node)
                continue
            known = (constants.get(x, x) for x in _invariant_operands(node))
            inner = tuple(x if isinstance(x, Const) else None for x in known)
            within = functools.partial(self.transform, order + isinstance(op, ops.J), inner)
            builder.copy(node, map_graphs(op, within))
        graph = builder.finish_like(graph)
        matches = self._matches(graph, Origins(graph, constants), order)
        fusions = {id(match.last): (match, found) for match, found in matches}
        if not fusions:
            return graph
        builder = Builder(share=False)
        for node in graph.nodes:
            if id(node) in fusions:
                builder.replace(node.outputs, [_emit(builder, *fusions[id(node)])])
            else:
                builder.copy(node)
        return builder.finish_like(graph)

    def _matches(self, graph: Graph, origins: Origins, order: int) -> Iterator[tuple[Match, Found]]:
        readers = defaultdict[Atom, list[int]](list)
        for i, node in enumerate(graph.nodes):
            for atom in node.inputs:
                readers[atom].append(i)
        products = (_scores_of(node, graph, origins, readers) for node in graph.nodes)
        for product in {id(node): node for node in products if node}.values():
            try:
                if order > 1:
                    raise NotFusedError("a higher derivative reads its scores")
                if isinstance(product.op, ops.Call):
                    raise NotFusedError("a mark keeps its scores")
                match = Matcher(graph, origins, readers, product).match()
                self.found.append(self._chosen(graph, match, product.source, order > 0))
            except NotFusedError as reason:
                self.found.append(Found(product.source, reason=str(reason)))
            else:
                squares = (x for x in _squares(match) if x in graph.params)
                self.given_masks += (nbytes(x.type) for x in squares)
                yield match, self.found[-1]

    def _chosen(self, graph: Graph, match: Match, source: Source, has_gradient: bool) -> Found:
        target, op, reason = self._target, _op_of(match), ""
        most = _WHOLE_SHARE * self._allowance
        if large := [x for x in _squares(match) if nbytes(x.type) > most]:
            position: dict[Atom, int] = {v: i for i, n in enumerate(graph.nodes) for v in n.outputs}
            if any(cheap_makers(x, graph.nodes, position) for x in large):
                raise NotFusedError("under this budget, its bias or mask is made in slices with it")
        if target.attention_kernel:
            try:
                found = Found(source, op, kernel_call(op, target))
                if found.kernel and found.kernel.has_mask and math.prod(op.shape[-2:]) > 4 * most:
                    raise Unsuited("needs the whole mask, for which the budget has no room")
                _emit(Builder(), match, found)
                return found
            except Unsuited as error:
                reason = f"cuDNN {error}"
            except (RuntimeError, ValueError) as error:  # JAX's own checks, or no library.
                reason = f"cuDNN is refused by JAX ({str(error).strip().partition(chr(10))[0]})"
        whole = math.prod(op.shape) * op.wide.itemsize
        fits = whole < max(min(most, target.chunk_bytes), target.smallest_chunk_bytes)
        if fits and tiling.is_faster_whole(op, target, has_gradient=has_gradient):
            kept = "keeping its scores is faster, and they fit"
            raise NotFusedError(f"{kept} ({reason})" if reason else kept)
        return Found(source, op, None, reason)


def _inlined(builder: Builder, node: Node) -> Sequence[Atom] | None:
    assert isinstance(node.op, ops.Call)
    return builder.inline(node.op.graph, node.inputs) if node.op.mark is None else None


def _invariant_operands(node: Node) -> Sequence[Any]:
    """For the first parameters of its graphs: the operand, or None if the parameter can differ."""
    if isinstance(op := node.op, ops.J):
        return [None if i in op.wrt else x for i, x in enumerate(node.inputs)]
    if isinstance(op, ops.Batched):
        return [x if axis is None else None for x, axis in zip(node.inputs, op.axes, strict=True)]
    return op.split_index(node.inputs)[1][: getattr(op, "consts", None)]


def _squares(match: Match) -> list[Atom]:
    """The operands that have an entry for each pair of a query and a key."""
    return [
        x.array
        for x in match.operands[3:]
        if {match.query, match.key} <= {*layouts.axes_in(x.layout)}
    ]


def _scores_of(
    node: Node, graph: Graph, origins: Origins, readers: dict[Atom, list[int]]
) -> Node | None:
    """For an `exp` between two products whose rows are reduced, the first of those products."""
    if node.op.name != "exp" or is_jax_backward(node) or node.outputs[0].type.ndim < 2:
        return None
    elements = size(node.outputs[0].type)

    def reached(neighbours: Callable[[Node], Sequence[Node]]) -> list[Node]:
        found, seen = [node], {id(node)}
        for each in found:
            op = each.op
            passes = is_elementwise(each) or is_barrier(op) or op.name in VIEWS or op.name in _PASS
            passes |= _is_kept(each) and not _is_product(each)
            if passes and size(each.outputs[0].type) == elements and len(found) < _FARTHEST:
                found += (fresh := [x for x in neighbours(each) if id(x) not in seen])
                seen.update(map(id, fresh))
        return found

    producer = origins.producer
    before = reached(lambda x: [producer[y] for y in x.inputs if y in producer])
    after = reached(lambda x: [graph.nodes[i] for y in x.outputs for i in readers[y]])
    read = (graph.nodes[i] for x in (*before, *after) for y in x.outputs for i in readers[y])
    is_summed = any(x.op.name in ("reduce_sum", "reduce_max") for x in read)
    if not is_summed or not any(_is_product(x) and not is_jax_backward(x) for x in after):
        return None
    scores = (x for x in before if _is_product(x) and size(x.outputs[0].type) == elements > 0)
    return next(scores, None)


_PASS = ("sharding_constraint", "reshard")
_FARTHEST = 200


def _is_kept(node: Node) -> bool:
    return isinstance(node.op, ops.Call) and isinstance(node.op.mark, ops.Keep)


def _is_product(node: Node) -> bool:
    return node.op.name == "dot_general" or (_is_kept(node) and "dot_general" in node.op.features)


def _wanted_layouts(match: Match) -> list[Layout]:
    """For each operand, and then for the output."""
    batch, query, key = tuple((axis,) for axis in match.batch), (match.query,), (match.key,)
    ends = [(query, match.depth), (key, match.depth), (key, match.width)]
    ends += [*[(query, key)] * (len(match.operands) - 3), (query, match.width)]
    return [(*batch, *end) for end in ends]


def _op_of(match: Match) -> Attention:
    types = []
    for (array, layout, word), wanted in zip(match.operands, _wanted_layouts(match), strict=False):
        own = layouts.axes_in(layout)
        shape = (layouts.length(x for x in layouts.leaves(axes) if x in own) for axes in wanted)
        types.append(array_type(shape, array.type.dtype if word is None else "uint32"))
    return Attention(
        tuple(axis.length for axis in (*match.batch, match.query, match.key)),
        tuple(types),
        match.score,
        match.weight,
        match.precisions,
        match.last.outputs[0].type.dtype,
        match.unshifted,
    )


def _emit(builder: Builder, match: Match, found: Found) -> Atom:
    source, op, kernel, _ = found
    assert op is not None
    wanted, split = _wanted_layouts(match), _examples(match)
    for i in (0, 1, 2, -1) if kernel else ():
        wanted[i] = (match.batch[:split], wanted[i][-2], match.batch[split:], wanted[i][-1])
    inputs = []
    for (array, layout, word), own in zip(match.operands, wanted, strict=False):
        (x,) = builder.read([array])
        x = x if word is None else apply(builder, key_word, [x], source, word)
        inputs.append(layouts.arranged(builder, x, layout, own, source))
    if kernel:
        output = apply(builder, by_kernel, inputs, source, op, kernel, split)
    else:
        output = builder.emit(op, inputs, op.output_types, source)[0]
    return layouts.arranged(builder, output, wanted[-1], match.layout, match.last.source)


def _examples(match: Match) -> int:
    """How many batch axes are those of examples, so that the kernel needs no transposes."""
    axes = layouts.axes_in(match.operands[1].layout)
    before, own = axes.index(match.key), sum(axis in axes for axis in match.batch)
    before = sum(axis in axes[:before] for axis in match.batch)
    is_grouped = own < len(match.batch)
    return before if before < own or (is_grouped and own < 2) else max(own - 1, 0)
