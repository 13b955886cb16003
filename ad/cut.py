"""Cutting a joint graph into a K graph, given which forward nodes the backward pass recomputes."""

from collections.abc import Collection, Sequence

from anfgrad.ad.kgraph import Joint, KGraph, assemble
from anfgrad.ir import ops
from anfgrad.ir.analysis.phases import in_phase
from anfgrad.ir.builder import Builder, memoised
from anfgrad.ir.errors import CompileError
from anfgrad.ir.graph import START, Atom, Graph, Node, Op, free_vars, types_of
from anfgrad.ir.jax_compat import PURE_CALLBACK
from anfgrad.ir.memory_spaces import HOST
from anfgrad.ir.source import Phase, where
from anfgrad.ir.types import TOKEN, is_ref


def cut(
    joint: Joint, recomputed: Collection[int], *, fence: bool = False, replay: bool = False
) -> KGraph:
    """`recomputed` holds positions in `joint.forward`. What else the backward pass reads is kept.

    With `replay`, the sweep that uses the K graph places the fence.
    """
    wanted = (*joint.gradients, *(joint.outputs if replay else ()))
    needed: set[Atom] = set(free_vars(joint.backward, wanted))
    again = []
    for position in sorted(recomputed, reverse=True):
        node = joint.forward[position]
        if any(output in needed and output.type is not TOKEN for output in node.outputs):
            again.append(node._replace(op=silence(node.op)))
            needed.update(node.inputs)
    backward_nodes = in_phase(joint.backward, Phase.BACKWARD, joint.forward)
    nodes = [*in_phase(reversed(again), Phase.RECOMPUTED, joint.forward), *backward_nodes]
    given = set(joint.cotangents)
    free = [var for var in free_vars(nodes, wanted) if var not in given]
    residuals = [var for var in free if var.type is not TOKEN]

    builder = Builder(share=False)
    for token in (var for var in free if var.type is TOKEN):
        builder.replace([token], [START])
    params = (*residuals, *joint.cotangents)
    if fence and not replay and joint.gradients:
        held = [param for param in params if not is_ref(param.type)]
        source = backward_nodes[0].source if backward_nodes else None
        builder.replace(held, builder.emit(ops.Fence(), held, types_of(held), source))
    for node in nodes:
        builder.copy(node)

    name = joint.name
    forward = Graph(joint.params, joint.forward, (*joint.outputs, *residuals), f"{name}_forward")
    backward = builder.finish(params, builder.read(joint.gradients), f"{name}_backward")
    replayed = None
    if replay:
        replayed = Graph(tuple(residuals), tuple(builder.nodes[: len(again)]), (), f"{name}_replay")
        replayed = replayed.with_outputs(builder.read(joint.outputs))
    return assemble(forward, backward, joint.seeds, joint.reached, replayed)


def can_recompute(op: Op) -> bool:
    """Whether the values of `op` can be computed again, with nothing kept or seen twice."""
    if ops.Keep in op.features or PURE_CALLBACK in op.features:
        return False
    if isinstance(op, ops.Prim) and op.name == "device_put" and HOST in op.params["devices"]:
        return False  # A checkpoint's policy has offloaded it, to be kept there.
    return not op.effects or can_silence(op)


def can_silence(op: Op) -> bool:
    """Whether its effects only send things out, as a print does, and bring no value in."""
    is_leaf = isinstance(op, ops.Custom) or not op.graphs
    return not is_leaf and all(_source_of_values(graph) is None for graph in op.graphs)


def _source_of_values(graph: Graph) -> Node | None:
    for inner in graph.walk():
        for node in inner.nodes:
            is_leaf = isinstance(node.op, ops.Custom) or not node.op.graphs
            values = [v for v in node.outputs if v.type is not TOKEN and v in inner.reads]
            if is_leaf and node.op.effects and values:
                return node
    return None


def silence(op: Op) -> Op:
    return op.with_graphs([silenced(graph) for graph in op.graphs]) if op.effects else op


def silenced(graph: Graph) -> Graph:
    """`graph` without its effects, for running it a second time."""
    if node := _source_of_values(graph):
        raise CompileError(
            f"the gradient needs to run this code again, but `{node.op.name}` has an effect and "
            "may give another result.",
            "Compute the value outside the loop or `vjp`, and pass it in.",
            where(node.source),
        )

    @memoised
    def transform(graph: Graph) -> Graph:
        builder = Builder(share=False)
        for node in graph.nodes:
            if not node.op.effects:
                builder.copy(node)
            elif node.op.graphs and not isinstance(node.op, ops.Custom):
                builder.copy(node, node.op.with_graphs([transform(g) for g in node.op.graphs]))
            else:
                builder.replace(_tokens(node.outputs), builder.read(_tokens(node.inputs)))
        return builder.finish_like(graph)

    return transform(graph) if graph.effects else graph


def _tokens(atoms: Sequence[Atom]) -> list[Atom]:
    return [atom for atom in atoms if atom.type is TOKEN]
