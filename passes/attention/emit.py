"""Writes the nodes that take the place of an attention that has been recognised."""

from collections.abc import Sequence
from typing import NamedTuple

from jax import lax

from anfgrad.ad.cut import cut
from anfgrad.ad.kgraph import Flow, KGraph
from anfgrad.ad.subgraphs import Subgraphs
from anfgrad.ir import ops
from anfgrad.ir.attention import Attention, array_type
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Atom, fresh, types_of
from anfgrad.ir.importer import apply
from anfgrad.ir.source import Source
from anfgrad.passes.attention import layouts
from anfgrad.passes.attention.jax_gradients import JaxGradient
from anfgrad.passes.attention.kernel import KernelCall, by_kernel
from anfgrad.passes.attention.layouts import Layout
from anfgrad.passes.attention.match import Match
from anfgrad.passes.attention.scalars import key_word


class Found(NamedTuple):
    """An attention in the user's code, and what became of it."""

    source: Source
    op: Attention | None = None  # None if it is left as it is written.
    kernel: KernelCall | None = None
    reason: str = ""  # Why it is not fused, or not by the target's kernel.


class Fusion:
    """`forward` stands for the match's last node, and `backward` for a gradient from JAX."""

    def __init__(self, match: Match, found: Found, gradient: JaxGradient | None) -> None:
        self.match, self.found, self.gradient = match, found, gradient
        self._pending: tuple[KGraph, list[Atom]] | None = None

    def forward(self, builder: Builder, differentiator: Subgraphs) -> None:
        match, inputs = self.match, builder.read(x.array for x in self.match.operands)
        if self.gradient is None:
            builder.replace(match.last.outputs, [emit(builder, match, self.found, inputs)])
            return
        own, params = Builder(share=False), fresh(types_of(inputs))
        graph = own.finish(params, [emit(own, match, self.found, params)], "attention")
        active = tuple(i in self.gradient.results for i in range(len(inputs)))
        k = cut(differentiator.joint(graph, active, (Flow.FULL,), ops.Cell()), ())
        assert k.forward is not None
        values = (*inputs, *builder.inline(k.forward, inputs, self.found.source))
        builder.replace(match.last.outputs, [values[len(inputs)]])
        self._pending = k, [values[i] for i in k.residuals]

    def backward(self, builder: Builder, source: Source) -> None:
        """The first of JAX's products to come gives all the gradients."""
        if self._pending is None or self.gradient is None:
            return
        (k, residuals), self._pending = self._pending, None
        cotangent, results = self.gradient
        dtype = self.match.last.outputs[0].type.dtype
        given = apply(builder, lax.convert_element_type, builder.read([cotangent]), source, dtype)
        gradients = builder.inline(k.backward, [*residuals, given], source)
        for x, (i, (node, layout)) in zip(gradients, sorted(results.items()), strict=True):
            x = layouts.arranged(builder, x, self.match.operands[i].layout, layout, source)
            x = apply(builder, lax.convert_element_type, [x], source, node.outputs[0].type.dtype)
            builder.replace(node.outputs, [x])


def _wanted_layouts(match: Match) -> list[Layout]:
    """For each operand, and then for the output."""
    batch, query, key = tuple((axis,) for axis in match.batch), (match.query,), (match.key,)
    ends = [(query, match.depth), (key, match.depth), (key, match.width)]
    ends += [*[(query, key)] * (len(match.operands) - 3), (query, match.width)]
    return [(*batch, *end) for end in ends]


def op_of(match: Match) -> Attention:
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


def emit(builder: Builder, match: Match, found: Found, arrays: Sequence[Atom]) -> Atom:
    source, op, kernel, _ = found
    assert op is not None
    wanted, split = _wanted_layouts(match), _examples(match)
    for i in (0, 1, 2, -1) if kernel else ():
        wanted[i] = (match.batch[:split], wanted[i][-2], match.batch[split:], wanted[i][-1])
    inputs = []
    for x, (_, layout, word), own in zip(arrays, match.operands, wanted, strict=False):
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
    own, before = (len({*match.batch} & {*x}) for x in (axes, axes[: axes.index(match.key)]))
    is_grouped = own < len(match.batch)
    return before if before < own or (is_grouped and own < 2) else max(own - 1, 0)
