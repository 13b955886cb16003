"""Plans a `J` by putting marks on the segments of its forward graph, for `ad` to act on."""

import itertools
from collections.abc import Container, Sequence
from typing import NamedTuple, cast

from anfgrad.ad.custom import j_inputs
from anfgrad.ad.differentiator import Differentiator
from anfgrad.ad.kgraph import Flags, Flows, Joint, unmasked
from anfgrad.ir import ops
from anfgrad.ir.graph import Atom, Graph, Node, Var
from anfgrad.ir.jax_compat import PURE_CALLBACK
from anfgrad.passes.extract import as_call
from anfgrad.passes.group import open_lone_calls
from anfgrad.passes.recompute.chain import Option
from anfgrad.passes.recompute.gradients import waiting_bytes
from anfgrad.passes.recompute.loops import LoopPolicy, with_loop_policy, with_mark
from anfgrad.passes.recompute.menus import Menus
from anfgrad.passes.recompute.segmentation import Segmentation, expecting, in_microbatches
from anfgrad.passes.recompute.segments import ways_to_cut
from anfgrad.passes.recompute.sublayers import with_sublayers


def segmentations_of_j(
    op: ops.J, held: Sequence[int], menus: Menus, *, within_layers: bool = False
) -> list[Segmentation]:
    """The gradients of the inputs at the positions `held` all wait for the last of them."""
    graph = open_lone_calls(op.graph)
    if within_layers and (graph := with_sublayers(whole := graph)) is whole:
        return []
    active = menus.differentiator.activity.values(graph, j_inputs(op))
    useful: set[Atom] = {graph.outputs[i] for i in op.seeded}
    for node in reversed(graph.nodes):
        if not useful.isdisjoint(node.outputs):
            useful.update(node.inputs)
    weights = {graph.params[i]: i in held for i in op.wrt}
    ways = ways_to_cut(graph)[-1 if within_layers else 0 :]
    return [_Marked(graph, cuts, menus, active, useful, weights) for cuts in ways]


class _Differentiable(NamedTuple):
    op: ops.Call
    active: Flags
    seeds: Flows
    differentiator: Differentiator

    def joint(self, policy: LoopPolicy, mark: ops.Mark) -> Joint:
        graph = with_loop_policy(self.op.graph, policy)
        # The joint graph depends on the mark only where something cannot be recomputed.
        if not graph.effects and graph.features.isdisjoint((ops.Keep, PURE_CALLBACK)):
            mark = ops.Cell()
        return self.differentiator.joint(graph, self.active, self.seeds, mark, masks_from=0)


class _Marked(Segmentation):
    def __init__(
        self,
        graph: Graph,
        cuts: Sequence[int],
        menus: Menus,
        active: Container[Atom],
        useful: Container[Atom],
        weights: dict[Var, bool],
    ) -> None:
        super().__init__(graph, cuts, menus)
        self.calls = [
            with_mark(graph.nodes[start:stop], self.liveness.exported(start, stop), ops.Cell())
            for start, stop in itertools.pairwise(cuts)
        ]
        self.pieces = [
            _Differentiable(
                cast(ops.Call, call.op),
                tuple(x in active for x in call.inputs),
                unmasked(v in active and v in useful for v in call.outputs),
                menus.differentiator,
            )
            for call in self.calls
        ]
        self.waiting = waiting_bytes(self.calls, weights)

    def planned(self, options: Sequence[Option], lanes: int) -> list[Node]:
        nodes = []
        for option in options:
            span = self.cuts[option.start], self.cuts[option.stop]
            if option.nested:
                inner = in_microbatches(option, self.planned(option.nested, lanes))
                if not (option.microbatches and option.stop == len(self.calls)):
                    mark = ops.Recompute(is_nest=True)
                    inner = [as_call(inner, self.liveness.exported(*span), "nest", mark)]
                nodes += inner
            elif option.choice.mark is None:
                nodes += expecting(option, self.graph.nodes[slice(*span)])
            else:
                call = self.calls[option.start]
                graph = with_loop_policy(call.op.graphs[0], option.choice.policy)
                op = ops.Call(graph, option.choice.mark, self.slice_bytes(option, lanes))
                nodes += expecting(option, [call._replace(op=op)])
        return nodes
