"""Finds each attention, and fuses it: into the target's kernel, or into a node that runs in tiles.

It runs before layers are shared, while a mask's own graph still lies beside its readers.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from anfgrad.ad.subgraphs import Subgraphs
from anfgrad.ir import ops
from anfgrad.ir.attention import tiling
from anfgrad.ir.builder import Builder, map_graphs, rewrite
from anfgrad.ir.graph import Atom, Const, Graph, Node
from anfgrad.ir.source import Source
from anfgrad.ir.target import Target
from anfgrad.ir.types import nbytes
from anfgrad.passes.attention import layouts
from anfgrad.passes.attention.candidates import first_products, readers_in
from anfgrad.passes.attention.emit import Found, Fusion, emit, op_of
from anfgrad.passes.attention.jax_gradients import jax_gradient
from anfgrad.passes.attention.kernel import Unsuited, kernel_call
from anfgrad.passes.attention.match import RETURNED, Match, Matcher, NotFusedError
from anfgrad.passes.attention.scalars import Origins
from anfgrad.passes.interfaces import prune
from anfgrad.passes.rebuild import cheap_makers, rebuild_where_read

__all__ = ["Found", "fuse_attention"]

# Under a budget, one layer's scores, or a bias, stay whole only within this share of the allowance.
_WHOLE_SHARE = 1 / 32


def fuse_attention(
    graph: Graph, target: Target, allowance: float, differentiator: Subgraphs
) -> tuple[Graph, tuple[Found, ...]]:
    if not {"dot_general", "exp", "reduce_sum"} <= graph.features:
        return graph, ()

    def attempt(graph: Graph) -> tuple[Graph, Graph, _Fuser]:
        fuser = _Fuser(target, allowance, differentiator)
        return graph, fuser.transform(0, (), graph), fuser

    def shortfall(tried: tuple[Graph, Graph, _Fuser]) -> tuple[int, int]:
        return sum(found.op is None for found in tried[2].found), sum(tried[2].given_masks)

    best = attempt(rewrite(graph, {ops.Call: [_inlined]}, share=False))
    if any(found.reason.endswith(RETURNED) for found in best[2].found):  # Perhaps to no reader.
        best = min(best, attempt(prune(best[0])), key=shortfall)
    if masks := best[2].given_masks:  # One that is made outside a loop or a call is moved in.
        best = min(best, attempt(rebuild_where_read(best[0], min(masks) - 1)), key=shortfall)
    return best[1], tuple(best[2].found)


class _Fuser:
    def __init__(self, target: Target, allowance: float, differentiator: Subgraphs) -> None:
        self._target, self._allowance, self._differentiator = target, allowance, differentiator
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
        fusions = list(self._fusions(graph, Origins(graph, constants), order))
        forward = {id(x.match.last): x for x in fusions}
        backward = {id(n): x for x in fusions if x.gradient for n, _ in x.gradient.results.values()}
        builder = Builder(share=False)
        for node in graph.nodes if fusions else ():
            if fusion := forward.get(id(node)):
                fusion.forward(builder, self._differentiator)
            elif fusion := backward.get(id(node)):
                fusion.backward(builder, node.source)
            else:
                builder.copy(node)
        return builder.finish_like(graph) if fusions else graph

    def _fusions(self, graph: Graph, origins: Origins, order: int) -> Iterator[Fusion]:
        readers = readers_in(graph)
        for product in first_products(graph, origins, readers):
            try:
                fusion = self._fusion(Matcher(graph, origins, readers, product), product, order)
            except NotFusedError as reason:
                self.found.append(Found(product.source, reason=str(reason)))
            else:
                squares = (x for x in _squares(fusion.match) if x in graph.params)
                self.given_masks += (nbytes(x.type) for x in squares)
                self.found.append(fusion.found)
                yield fusion

    def _fusion(self, matcher: Matcher, product: Node, order: int) -> Fusion:
        if isinstance(product.op, ops.Call):
            raise NotFusedError("a mark keeps its scores")
        match, gradient = matcher.match(), None
        if matcher.unexplained and (gradient := jax_gradient(matcher, match)) is None:
            raise matcher.refusal()
        if (order := order + bool(gradient)) > 1:
            raise NotFusedError("a higher derivative reads its scores")
        return Fusion(
            match, self._chosen(matcher.graph, match, product.source, order > 0), gradient
        )

    def _chosen(self, graph: Graph, match: Match, source: Source, has_gradient: bool) -> Found:
        target, op, reason = self._target, op_of(match), ""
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
                emit(Builder(), match, found, [x.array for x in match.operands])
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
