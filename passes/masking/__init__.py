"""From a graph with symbolic lengths to one at a bucket's sizes, which takes the real lengths.

It runs straight after capture, so every later pass sees plain shapes, and the masks as `where`s.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from anfgrad.ad.activity import Activity
from anfgrad.ad.custom import all_seeds, j_inputs
from anfgrad.ad.kgraph import Flags, zero
from anfgrad.ir import ops
from anfgrad.ir.attention import array_type
from anfgrad.ir.builder import Builder
from anfgrad.ir.errors import CompileError
from anfgrad.ir.graph import Atom, Graph, Node, Op, Var, fresh, types_of
from anfgrad.ir.importer import apply, trace
from anfgrad.ir.jax_compat import with_weakness
from anfgrad.ir.lengths import Bucket, UnmaskableError, is_symbolic, symbolic_axes, value_of
from anfgrad.ir.settings import for_our_code
from anfgrad.ir.source import Source, where
from anfgrad.ir.types import TOKEN, Type, is_differentiable, is_distributed
from anfgrad.passes.masking import symbols
from anfgrad.passes.masking.attention import Within, attention_nodes, masked_operand
from anfgrad.passes.masking.custom import masked_custom
from anfgrad.passes.masking.merged import agreed_layouts, reshaped, reshaped_layout, settled
from anfgrad.passes.masking.rules import RULES, by_flows, flows_of
from anfgrad.passes.masking.site import Equation, Layout, Padding, Site, plain
from anfgrad.passes.masking.slices import with_slices

LENGTH = array_type((), np.dtype(np.int32))


class Mask(NamedTuple):
    operation: str
    source: Source


def mask(graph: Graph, bucket: Bucket) -> tuple[Graph, list[Mask]]:
    """The new graph takes a scalar for each length first. Its results' padding is no NaN."""
    masker = _Masker(bucket)
    writer = _Writer(masker, graph, (False,) * len(graph.params), 0)
    results = [
        y if y.type is TOKEN else writer.as_result(y, old.type)
        for y, old in zip(writer.write(), graph.outputs, strict=True)
    ]
    return writer.finish(results), masker.masks


class _Masker:
    """What the graphs of one step share."""

    def __init__(self, bucket: Bucket) -> None:
        self.bucket, self.activity, self.symbols = bucket, Activity(), symbols.Symbols()
        self.lengths = (LENGTH,) * len(bucket.ranges)
        self.masks: list[Mask] = []
        self.graph = functools.cache(self._graph)
        self.equation = functools.cache(self._equation)
        self.snippet = functools.cache(self._snippet)

    def _graph(self, graph: Graph, active: Flags, order: int) -> Graph:
        """The graph will be differentiated `order` times, by some of the `active` parameters."""
        writer = _Writer(self, graph, active, order)
        return writer.finish(writer.write())

    def _equation(self, equation: Equation) -> tuple[Graph, bool]:
        """Its masked form, and whether that took any mask."""
        op, count, sites = equation.op, len(self.lengths), []

        def run(*args: Array) -> Sequence[Array]:
            sites.append(site := Site(self.bucket, args[:count], equation))
            if op.name not in RULES and symbols.in_params({**op.params, "shape": ()}):
                raise site.refusal("where a length varies")
            if any(map(is_distributed, (*equation.inputs, *equation.outputs))):
                raise site.refusal("with explicit shardings")
            results = RULES.get(op.name, by_flows)(site, *args[count:], **op.params)
            return [results] if isinstance(results, Array) else results

        types = [self.bucket.type(type) for type in equation.inputs if type is not TOKEN]
        with for_our_code(*types, *equation.outputs, op):
            graph = trace(run, [*self.lengths, *types])
        shapes = [self.bucket.shape(type.shape) for type in equation.outputs]
        if [type.shape for type in graph.output_types] != shapes:
            raise sites[0].refusal("at these sizes")
        return graph, sites[0].has_masked

    def _snippet(self, fn: Callable[..., Array], types: tuple[Type, ...], *static: Any) -> Graph:
        count = len(self.lengths)

        def run(*args: Array) -> list[Array]:
            return [fn(Padding(self.bucket, args[:count]), *args[count:], *static)]

        with for_our_code(*types):
            return trace(run, [*self.lengths, *types])


class _Writer:
    """Masks one graph. A merged axis is made plain before it enters or leaves another."""

    def __init__(self, masker: _Masker, graph: Graph, active: Flags, order: int) -> None:
        graph = with_slices(graph, masker.bucket)
        self._masker, self._bucket, self._old, self._order = masker, masker.bucket, graph, order
        self._active = masker.activity.values(graph, active)
        self._builder, self._lengths = Builder(share=False), fresh(masker.lengths)
        self._params = fresh(map(self._bucket.type, graph.param_types))
        self._builder.replace(graph.params, self._params)
        self._layouts: dict[Atom, Layout] = {}
        self._versions: dict[tuple[Any, ...], Atom] = {}

    def write(self) -> list[Atom]:
        attentions = attention_nodes(self._old, self._bucket)
        for i, node in enumerate(self._old.nodes):
            if not self._masker.symbols.in_node(node):
                self._builder.copy(node)
                continue
            try:
                self._builder.replace(node.outputs, self._node(node, attentions.get(i)))
            except CompileError as error:
                raise UnmaskableError(error.cause, error.where or where(node.source)) from None
            except (TypeError, ValueError, OverflowError) as error:  # JAX refused our array code.
                cause = f"`{node.op.name}` cannot be masked ({error})."
                raise UnmaskableError(cause, where(node.source)) from None
        return [self._read(y, None) for y in self._old.outputs]

    def finish(self, outputs: Sequence[Atom]) -> Graph:
        return self._builder.finish((*self._lengths, *self._params), outputs, self._old.name)

    def as_result(self, y: Atom, type: Type) -> Atom:
        if is_differentiable(type) and symbolic_axes(type.shape):
            y = self._array_code(Padding.masked, [y], None, plain(type.shape))
        if y.type.weak_type == type.weak_type:
            return y
        return apply(self._builder, with_weakness, [y], None, type.weak_type)

    def _array_code(
        self, fn: Callable[..., Array], args: Sequence[Atom], source: Source, *static: Any
    ) -> Atom:
        """Emit `fn(padding, *args, *static)`."""
        graph = self._masker.snippet(fn, types_of(args), *static)
        return self._builder.inline(graph, [*self._lengths, *args], source)[0]

    def _layout(self, x: Atom) -> Layout:
        return self._layouts.get(x) or plain(x.type.shape)

    def _read(self, x: Atom, source: Source, layout: Layout | None = None) -> Atom:
        (value,), wanted = self._builder.read([x]), layout or plain(x.type.shape)
        held = tuple(own or other for own, other in zip(self._layout(x), wanted, strict=True))
        if held == wanted:
            return value
        if (key := (x, wanted)) not in self._versions:
            is_active = x in self._active
            self._versions[key] = self._array_code(
                reshaped, [value], source, held, wanted, is_active
            )
        return self._versions[key]

    def _node(self, node: Node, within: Within | None) -> Sequence[Atom]:
        op, flags = node.op, tuple(x in self._active for x in node.inputs)
        if isinstance(op, ops.Prim):
            if within:
                return self._in_attention(node, op, flags, within)
            return self._primitive(node, op, flags)
        inputs = [self._read(x, node.source) for x in node.inputs]
        if isinstance(op, ops.Custom):
            return self._builder.inline(self._custom(node, op, flags), [*self._lengths, *inputs])
        if isinstance(op, ops.Zeros):
            op = ops.Zeros(self._bucket.type(op.type))
        elif not isinstance(op, ops.Fence):
            index, operands = op.split_index(inputs)
            op, inputs = self._with_lengths(node, flags), [*index, *self._lengths, *operands]
        if isinstance(node.op, ops.Scan) and is_symbolic(node.op.length):
            self._masker.masks.append(Mask("scan", node.source))
            inputs.append(self._array_code(_real_trips, [], node.source, node.op.length))
        types = map(self._bucket.type, types_of(node.outputs))
        return self._builder.emit(op, inputs, types, node.source)

    def _primitive(self, node: Node, op: ops.Prim, flags: Flags) -> Sequence[Atom]:
        types, given = types_of(node.inputs), list(map(self._layout, node.inputs))
        if op.name in ("reshape", "squeeze"):
            layouts = [settled(given[0], types[0].shape)]
            result = reshaped_layout(self._bucket, layouts[0], node.outputs[0].type.shape)
        else:
            flows = flows_of(op, types, types_of(node.outputs))
            layouts, result = agreed_layouts(node, flows, given, any(flags))
        inputs = [self._read(x, node.source, own) for x, own in zip(node.inputs, layouts)]
        if len(node.outputs) == 1:
            self._layouts[node.outputs[0]] = result
            result = settled(result, node.outputs[0].type.shape)
        equation = Equation(op, types, types_of(node.outputs), tuple(layouts), result, flags)
        graph, has_masked = self._masker.equation(equation)
        self._masker.masks += [Mask(op.name, node.source)] * has_masked
        return self._builder.inline(graph, [*self._lengths, *inputs], node.source)

    def _in_attention(self, node: Node, op: ops.Prim, flags: Flags, within: Within) -> list[Atom]:
        inputs = [self._read(x, node.source) for x in node.inputs]
        *layouts, result = (plain(x.type.shape) for x in (*node.inputs, *node.outputs))
        for i, fill in within.fills.items():
            if (key := (inputs[i], "masked", fill)) not in self._versions:
                masked = self._array_code(
                    masked_operand, [inputs[i]], node.source, layouts[i], fill
                )
                self._versions[key] = masked
            inputs[i] = self._versions[key]
        types = types_of(node.inputs), types_of(node.outputs)
        graph, _ = self._masker.equation(Equation(op, *types, tuple(layouts), result, flags, False))
        outputs = self._builder.inline(graph, [*self._lengths, *inputs], node.source)
        self._masker.masks += [Mask("attention", node.source)] * within.is_result
        if within.is_result and any(flags):
            return [self._array_code(Padding.masked, outputs, node.source, result)]
        return outputs

    def _custom(self, node: Node, op: ops.Custom, flags: Flags) -> Graph:
        value = self._masker.graph(op.graph, (False,) * len(flags), 0)
        if not (any(flags) and any(all_seeds(node))):
            return value

        def masked_rule(graph: Graph) -> Graph:
            active = tuple(self._order > 1 and is_differentiable(x) for x in graph.param_types)
            return self._masker.graph(graph, active, self._order - 1)

        call = masked_custom(node, flags, value, masked_rule)
        return dataclasses.replace(
            call, nodes=tuple(inner._replace(source=node.source) for inner in call.nodes)
        )

    def _with_lengths(self, node: Node, flags: Flags) -> Op:
        """The op of a node that has graphs, or prints, with the lengths as its first operands."""
        op, count, order = node.op, len(self._lengths), self._order
        if isinstance(op, ops.Print):
            shapes = [type.shape for type in types_of(node.inputs)]
            return ops.Print(functools.partial(_print_real, op.write, count, shapes))
        if isinstance(op, ops.J):
            flags, order = tuple(map(bool.__or__, flags, j_inputs(op))), order + 1
        elif isinstance(op, ops.Scan | ops.While):
            flags = self._masker.activity.in_loop(op, flags)
        active = tuple(op.split_index(flags)[1])
        op = op.with_graphs([self._masker.graph(graph, active, order) for graph in op.graphs])
        match op:
            case ops.Call() | ops.Cond():
                return op
            case ops.J():
                return dataclasses.replace(op, wrt=tuple(i + count for i in op.wrt))
            case ops.While():
                return dataclasses.replace(op, consts=op.consts + count)
            case ops.Scan():
                scan = dataclasses.replace(op, consts=op.consts + count)
                size = self._bucket.size(op.length)
                return _skipping(scan, size, node.source) if is_symbolic(op.length) else scan
            case ops.Batched() if not (is_symbolic(op.length) and _mixes_lanes(op, flags)):
                axes = (*[None] * count, *op.axes)
                return ops.Batched(op.graph, axes, self._bucket.size(op.length))
        raise UnmaskableError("this vmap over a gradient cannot be masked along its own axis.")


def _mixes_lanes(op: ops.Batched, active: Flags) -> bool:
    """Whether a padded lane could print, never end, or add to the gradient of what all share."""
    is_shared = any(is_active and axis is None for is_active, axis in zip(active, op.axes))
    return is_shared or bool(op.effects) or ops.While in op.features


def _skipping(op: ops.Scan, length: int, source: Source) -> ops.Scan:
    """A scan whose last operand says which trips are real. The others are not run at all."""
    body, skip, step = op.graph, Builder(), Builder()
    params = fresh(body.param_types)
    _, types = op.split_outputs(body.output_types)
    unchanged = [*op.split_inputs(params)[1], *(zero(skip, type, source) for type in types)]
    branches = skip.finish(params, unchanged, "skipped"), body
    params, is_real = fresh(body.param_types), Var(array_type((), np.dtype(bool)))
    index = apply(step, jnp.astype, [is_real], source, np.dtype(np.int32))
    results = step.emit(ops.Cond(branches), [index, *params], body.output_types, source)
    graph = step.finish([*params, is_real], results, body.name)
    return dataclasses.replace(op, graph=graph, length=length)


def _real_trips(padding: Padding, length: Any) -> Array:
    return padding.indices((length,))[0] < padding.length(length)


def _print_real(write: Callable[..., None], count: int, shapes: Any, *values: Any) -> None:
    lengths = [int(length) for length in values[:count]]
    cuts = (tuple(slice(value_of(n, lengths)) for n in shape) for shape in shapes)
    write(*(x[cut] if cut else x for x, cut in zip(values[count:], cuts)))
