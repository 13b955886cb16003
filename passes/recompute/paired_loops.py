"""Cuts a scan that JAX has differentiated: one loop stacks residuals, and another reads them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from jax import Array, lax

from anfgrad.ad.differentiator import Differentiator
from anfgrad.ad.kgraph import Joint
from anfgrad.ad.scan import stacking_forward
from anfgrad.ir import ops
from anfgrad.ir.builder import Builder
from anfgrad.ir.evaluator import Stager
from anfgrad.ir.graph import Atom, Graph, Node, fresh, selected, types_of
from anfgrad.ir.importer import trace
from anfgrad.ir.types import is_distributed
from anfgrad.passes.recompute.loops import LoopPolicy, block_size
from anfgrad.passes.simplify import REWRITES

_AGAIN: ops.Mark = ops.Recompute()
# Emits what stands for a forward loop, and gives the function that does so for its backward loop.
_PairRewrite = Callable[[Builder, Node, Node], Callable[[], None]]


def with_loops_cut(d: Differentiator, joint: Joint, policy: LoopPolicy) -> Joint:
    """`joint`, with each such pair of loops keeping what the policy says."""
    if policy.levels > 1:
        in_blocks = functools.partial(_in_blocks, policy.levels)
        joint = _with_pairs_rewritten(joint, Builder(REWRITES), in_blocks)
    return _with_pairs_rewritten(
        joint, Builder(share=False), functools.partial(_cut, d, joint, policy)
    )


def _pairs(joint: Joint) -> dict[int, Node]:
    """By the `id` of a forward loop, its backward loop."""
    scans = [
        [(node, node.op) for node in nodes if isinstance(node.op, ops.Scan) and not node.op.effects]
        for nodes in (joint.forward, joint.backward)
    ]
    found: dict[int, Node] = {}
    for first, op in scans[0]:
        stacks = set(first.outputs[op.carries :])
        for i, (second, back) in enumerate(scans[1]):
            is_mirror = (back.length, back.reverse) == (op.length, not op.reverse)
            if is_mirror and not stacks.isdisjoint(back.split_inputs(second.inputs)[2]):
                found[id(first)] = scans[1].pop(i)[0]
                break
    return found


def _with_pairs_rewritten(joint: Joint, builder: Builder, rewrite: _PairRewrite) -> Joint:
    if not (pairs := _pairs(joint)):
        return joint
    rest: dict[int, Callable[[], None]] = {}
    for node in joint.forward:
        if second := pairs.get(id(node)):
            rest[id(second)] = rewrite(builder, node, second)
        else:
            builder.copy(node)
    turn = len(builder.nodes)
    for node in joint.backward:
        rest.get(id(node), functools.partial(builder.copy, node))()
    return Joint.of(
        (joint.params, builder.nodes[:turn], builder.read(joint.outputs)),
        (joint.cotangents, builder.nodes[turn:], builder.read(joint.gradients)),
        joint.name,
    )


def _in_blocks(levels: int, builder: Builder, first: Node, second: Node) -> Callable[[], None]:
    """Each loop as one over blocks of trips. The reshapes of the stacks between them cancel."""
    assert isinstance(first.op, ops.Scan)
    length = first.op.length
    size = block_size(length, levels) if length >= 4 else 1
    atoms = (*first.inputs, *first.outputs, *second.inputs)

    def emit(node: Node) -> None:
        if size == 1 or length % size or any(is_distributed(x.type) for x in atoms):
            return builder.copy(node)
        assert isinstance(node.op, ops.Scan)
        blocked = trace(functools.partial(_blocked, node.op, size), types_of(node.inputs))
        return builder.substitute(node, blocked, node.source)

    emit(first)
    return functools.partial(emit, second)


def _blocked(op: ops.Scan, size: int, *args: Array) -> list[Array]:
    (consts, init, xs), count = op.split_inputs(args), op.length // size

    def block(carried: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
        inner = dataclasses.replace(op, length=size)
        return op.split_outputs(Stager().scan(inner, consts, carried, rows))

    blocks = [x.reshape(count, size, *x.shape[1:]) for x in xs]
    last, ys = lax.scan(block, init, blocks, count, op.reverse)
    return [*last, *(y.reshape(op.length, *y.shape[2:]) for y in ys)]


def _cut(
    d: Differentiator, whole: Joint, policy: LoopPolicy, builder: Builder, first: Node, second: Node
) -> Callable[[], None]:
    op, back = first.op, second.op
    assert isinstance(op, ops.Scan) and isinstance(back, ops.Scan)
    consts, init, xs = back.split_inputs(second.inputs)
    others = [node for node in (*whole.forward, *whole.backward) if node is not second]
    read = {*(x for node in others for x in node.inputs), *whole.outputs, *whole.gradients}
    read.update(first.outputs[: op.carries], consts, init)
    is_output = [v in read for v in first.outputs]

    known = _within_a_trip(first, consts, init, xs)
    trip = _joint_of_a_trip(op.graph, is_output, back.graph, known)
    if policy.levels > 1 and _pairs(trip):
        trip, mark = with_loops_cut(d, trip, policy._replace(levels=policy.levels - 1)), _AGAIN
    else:
        trip = with_loops_cut(d, trip, policy._replace(levels=1))
        mark = _AGAIN if policy.whole else policy.bodies or ops.Cell()
    k = d.cut(trip, mark, op)

    first = first._replace(outputs=tuple(selected(first.outputs, is_output)))
    results = builder.inline(stacking_forward(first, op, k), builder.read(first.inputs))
    builder.replace(first.outputs, results[: len(first.outputs)])
    residuals = results[len(first.outputs) :]

    def backward() -> None:
        own = [x is None for x in known]
        # Whether each operand is a constant, a carry or a stack.
        kinds = [2 * (position >= op.consts) for position in k.residuals]
        kinds += selected([0] * len(consts) + [1] * len(init) + [2] * len(xs), own)
        order = sorted(range(len(kinds)), key=kinds.__getitem__)
        operands = [*residuals, *builder.read(selected(second.inputs, own))]
        body = k.backward.with_params(k.backward.params[i] for i in order)
        loop = dataclasses.replace(back, graph=body, consts=kinds.count(0))
        inputs, types = [operands[i] for i in order], types_of(second.outputs)
        builder.replace(second.outputs, builder.emit(loop, inputs, types, second.source))

    return backward


def _within_a_trip(
    first: Node, consts: Sequence[Atom], init: Sequence[Atom], xs: Sequence[Atom]
) -> list[Atom | None]:
    """For each operand of the backward loop, the value of a forward trip that it is, if any."""
    op = first.op
    assert isinstance(op, ops.Scan)
    fixed, _, rows = op.split_inputs(list(zip(first.inputs, op.graph.params, strict=True)))
    _, stacks = op.split_outputs(list(zip(first.outputs, op.graph.outputs, strict=True)))
    const_of: dict[Atom, Atom] = dict(fixed)
    row_of: dict[Atom, Atom] = dict([*rows, *stacks])
    return [*map(const_of.get, consts), *[None] * len(init), *map(row_of.get, xs)]


def _joint_of_a_trip(
    forward: Graph, is_output: Sequence[bool], backward: Graph, known: Sequence[Atom | None]
) -> Joint:
    builder = Builder(share=False)
    cotangents = fresh(selected(backward.param_types, [x is None for x in known]))
    rest = iter(cotangents)
    gradients = builder.inline(backward, [x or next(rest) for x in known])
    return Joint.of(
        (forward.params, forward.nodes, selected(forward.outputs, is_output)),
        (cotangents, builder.nodes, gradients),
        forward.name,
    )
