"""Plans a gradient that `jax.grad` made, by cutting its two passes apart again.

The backward pass is JAX's own, with the user's custom rules already in it, and nothing is derived
anew. Only the choice of residuals changes: a segment's forward and backward nodes make one joint
graph, as a segment of a `J` does, and the same menus and cuts serve both.
"""

import functools
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from anfgrad.ad.cut import can_recompute, cut
from anfgrad.ad.differentiator import Differentiator
from anfgrad.ad.kgraph import Joint, KGraph
from anfgrad.ir import effects, ops
from anfgrad.ir.analysis.phases import JaxGradient, jax_gradients
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Atom, Graph, Node, Var, free_vars, fresh, selected
from anfgrad.ir.types import is_ref, nbytes
from anfgrad.passes.extract import extract
from anfgrad.passes.mirror import mirrored_cuts
from anfgrad.passes.narrow import is_widening_cast
from anfgrad.passes.recompute.chain import Option
from anfgrad.passes.recompute.gradients import held_by_a_join
from anfgrad.passes.recompute.loops import LoopPolicy
from anfgrad.passes.recompute.menus import Choice, Menus
from anfgrad.passes.recompute.paired_loops import with_loops_cut
from anfgrad.passes.recompute.segmentation import Segmentation, expecting, in_microbatches
from anfgrad.passes.recompute.segments import ways_to_cut
from anfgrad.passes.simplify import REWRITES


def recoverable_gradients(graph: Graph) -> list[JaxGradient]:
    return [each for each in jax_gradients(graph.nodes) if obstacle(graph, each) is None]


def obstacle(graph: Graph, gradient: JaxGradient) -> Node | None:
    """The node that keeps a gradient from being planned, if any."""
    for i in range(gradient.start, gradient.stop):
        node = graph.nodes[i]
        if (
            (node.op.effects and i >= gradient.turn)
            or not node.op.features.isdisjoint((ops.J, effects.UNPORTABLE))
            or any(is_ref(x.type) for x in (*node.inputs, *node.outputs))
        ):
            return node
    return None


class _Passes(NamedTuple):
    """A segment's two passes, apart from where they stand, so that equal layers are equal."""

    graph: Graph  # `(*inputs, *cotangents) -> (*outputs, *gradients)`
    turn: int  # The number of forward nodes.
    inputs: int
    outputs: int


class _Site(NamedTuple):
    """Some forward and backward nodes of a step, and what they exchange with the rest."""

    forward: Sequence[Node]
    backward: Sequence[Node]
    outputs: tuple[Var, ...]
    gradients: tuple[Var, ...]
    inputs: tuple[Atom, ...] = ()
    cotangents: tuple[Atom, ...] = ()

    def calls(self, k: KGraph, mark: ops.Cell | None, chunk_bytes: float | None) -> "_Site":
        """The same values, from one call for each pass."""
        assert k.forward is not None
        results = (*self.outputs, *fresh(k.forward.output_types[len(self.outputs) :]))
        values = (*self.inputs, *results)
        operands = (*(values[i] for i in k.residuals), *self.cotangents)
        sources = [next((n.source for n in x if n.source), None) for x in self[:2]]
        first = Node(ops.Call(k.forward, mark, chunk_bytes), self.inputs, results, sources[0])
        second = Node(ops.Call(k.backward, mark, chunk_bytes), operands, self.gradients, sources[1])
        return self._replace(forward=[first], backward=[second])


class _Recovered:
    """The `Piece` for some `_Passes`."""

    def __init__(self, passes: _Passes, differentiator: Differentiator) -> None:
        graph, builder = passes.graph, Builder(REWRITES)
        _copy_opened(builder, graph.nodes[: passes.turn])
        turn = len(builder.nodes)
        _copy_opened(builder, graph.nodes[passes.turn :])
        results = builder.read(graph.outputs)
        joint = Joint.of(
            (graph.params[: passes.inputs], builder.nodes[:turn], results[: passes.outputs]),
            (graph.params[passes.inputs :], builder.nodes[turn:], results[passes.outputs :]),
            graph.name,
        )
        self.op = ops.Call(Graph(joint.params, joint.forward, joint.outputs), ops.Cell())
        self._differentiator = differentiator
        self._joint = functools.cache(functools.partial(with_loops_cut, differentiator, joint))
        self.k = functools.cache(self._k)

    def joint(self, policy: LoopPolicy, mark: ops.Mark) -> Joint:
        return self._joint(policy)

    def _k(self, policy: LoopPolicy, mark: ops.Mark) -> KGraph:
        is_fenced = self._differentiator.fences_cells or mark != ops.Cell()
        return self._differentiator.cut(self._joint(policy), mark, fence=is_fenced)

    def gradient_bytes(self) -> list[int]:
        """One that is last widened waits in its narrow type."""
        joint = self._joint(LoopPolicy())
        narrow: dict[Atom, Atom] = {
            n.outputs[0]: n.inputs[0] for n in joint.backward if is_widening_cast(n)
        }
        return [nbytes(narrow.get(x, x).type) for x in joint.gradients]


def _copy_opened(builder: Builder, nodes: Iterable[Node]) -> None:
    for node in nodes:
        if isinstance(node.op, ops.Call) and isinstance(node.op.mark, ops.Cell):
            builder.substitute(node, node.op.graph)
        else:
            builder.copy(node)


class Recovery:
    def __init__(self, menus: Menus) -> None:
        self.menus = menus
        self.piece = functools.cache(lambda passes: _Recovered(passes, menus.differentiator))

    def segmentations(self, graph: Graph, gradient: JaxGradient) -> list[Segmentation]:
        forward = _forward_graph(graph, gradient)
        return [_Recut(graph, gradient, forward, cuts, self) for cuts in ways_to_cut(forward)]

    def with_cells_cut(self, graph: Graph, gradient: JaxGradient) -> Sequence[Node]:
        """With no plan, only shared layers change: each of JAX's residuals would get a buffer."""
        forward = _forward_graph(graph, gradient)
        cells = [i for i, node in enumerate(forward.nodes) if isinstance(node.op, ops.Call)]
        if not cells:
            return graph.nodes[gradient.start : gradient.stop]
        cuts = sorted({0, len(forward.nodes), *cells, *(i + 1 for i in cells)})
        segments = _Recut(graph, gradient, forward, cuts, self)
        marks = [ops.Cell() if start in cells else None for start in cuts[:-1]]
        choices = [Choice(LoopPolicy(), mark) for mark in marks]
        options = [Option(i, i + 1, 0, 0, 0, 0, choice) for i, choice in enumerate(choices)]
        return segments.planned(options, 1)


def _forward_graph(graph: Graph, gradient: JaxGradient) -> Graph:
    """Its outputs are what the step reads after the gradient, and no residual."""
    nodes = graph.nodes[gradient.start : gradient.turn]
    later = set(free_vars(graph.nodes[gradient.stop :], graph.outputs))
    outputs = tuple(v for node in nodes for v in node.outputs if v in later)
    return Graph(free_vars(nodes), nodes, outputs, graph.name)


class _Recut(Segmentation):
    pieces: Sequence[_Recovered]

    def __init__(
        self,
        step: Graph,
        gradient: JaxGradient,
        graph: Graph,
        cuts: Sequence[int],
        recovery: Recovery,
    ) -> None:
        super().__init__(graph, cuts, recovery.menus)
        self._reads, self._backward = step.reads, step.nodes[gradient.turn : gradient.stop]
        self._edges = mirrored_cuts(graph.nodes, cuts, self._backward)
        sites = _exporting_alike([self._site(i, i + 1) for i in range(len(cuts) - 1)])
        made_later: set[Atom] = {v for node in self._backward for v in node.outputs}
        self._sites: list[_Site] = []
        passes: list[_Passes] = []
        for site in reversed(sites):
            site, own = _extracted(site, made_later)
            self._sites.insert(0, site)
            passes.insert(0, own)
            made_later.update(site.outputs)
        self.pieces = list(map(recovery.piece, passes))
        self.calls = [Node(x.op, s.inputs, s.outputs) for x, s in zip(self.pieces, self._sites)]
        self.waiting = self._waiting_bytes(step.nodes[gradient.stop :])

    def _site(self, start: int, stop: int) -> _Site:
        """Of some segments in a row."""
        forward = self.graph.nodes[self.cuts[start] : self.cuts[stop]]
        backward = self._backward[self._edges[stop] : self._edges[start]]
        inside = Counter(x for node in (*forward, *backward) for x in node.inputs)
        outputs, gradients = (
            tuple(v for node in nodes for v in node.outputs if self._reads[v] > inside[v])
            for nodes in (forward, backward)
        )
        return _Site(forward, backward, outputs, gradients)

    def _waiting_bytes(self, later: Sequence[Node]) -> list[int]:
        last = {x: i for i, site in reversed(list(enumerate(self._sites))) for x in site.cotangents}
        leaving = set(free_vars(later)).intersection(v for s in self._sites for v in s.gradients)
        last |= dict.fromkeys(held_by_a_join(later, leaving), -1)
        waiting = [0] * len(self._sites)
        for i, (site, piece) in enumerate(zip(self._sites, self.pieces, strict=True)):
            for gradient, size in zip(site.gradients, piece.gradient_bytes(), strict=True):
                for passed in range(last.get(gradient, i) + 1, i):
                    waiting[passed] += size
        return waiting

    def planned(self, options: Sequence[Option], lanes: int) -> list[Node]:
        forward, backward = self._passes(options)
        return [*forward, *backward]

    def _passes(self, options: Sequence[Option]) -> tuple[list[Node], list[Node]]:
        sites = [self._nest(x) if x.nested else self._segment_by(x) for x in options]
        forward = [node for site in sites for node in site.forward]
        return forward, [node for site in reversed(sites) for node in site.backward]

    def _segment_by(self, option: Option) -> _Site:
        site, (policy, mark, _) = self._sites[option.start], option.choice
        if mark is not None:
            k = self.pieces[option.start].k(policy, mark)
            site = site.calls(k, ops.Cell(), self.slice_bytes(option, 1))
        forward, backward = (expecting(option, nodes) for nodes in site[:2])
        return site._replace(forward=forward, backward=backward)

    def _nest(self, option: Option) -> _Site:
        """Its calls have no mark, and so are inlined."""
        forward, backward = (in_microbatches(option, x) for x in self._passes(option.nested))
        site, inputs = self._site(option.start, option.stop), free_vars(forward)
        if option.microbatches and option.stop == len(self.calls):
            return site._replace(forward=forward, backward=backward)
        known = {*inputs, *(v for node in forward for v in node.outputs)}
        cotangents = tuple(x for x in free_vars(backward) if x not in known)
        joint = Joint.of(
            (inputs, forward, site.outputs), (cotangents, backward, site.gradients), "nest"
        )
        again = [i for i, node in enumerate(joint.forward) if can_recompute(node.op)]
        site = site._replace(inputs=inputs, cotangents=cotangents)
        return site.calls(cut(joint, again, fence=True), None, None)


def _exporting_alike(sites: Sequence[_Site]) -> list[_Site]:
    """Every call of a layer gives what any must, so that the last is like the rest."""
    exported = {v for site in sites for v in (*site.outputs, *site.gradients)}
    calls = [n for s in sites for n in (*s.forward, *s.backward) if isinstance(n.op, ops.Call)]
    wanted = {(n.op, j) for n in calls for j, v in enumerate(n.outputs) if v in exported}
    exported.update(v for n in calls for j, v in enumerate(n.outputs) if (n.op, j) in wanted)

    def among(nodes: Sequence[Node]) -> tuple[Var, ...]:
        return tuple(v for node in nodes for v in node.outputs if v in exported)

    return [s._replace(outputs=among(s.forward), gradients=among(s.backward)) for s in sites]


def _extracted(site: _Site, made_later: Container[Atom]) -> tuple[_Site, _Passes]:
    """Whatever exists only after the segment's forward pass counts as a cotangent."""
    nodes = (*site.forward, *site.backward)
    is_layer = all(isinstance(node.op, ops.Call) for node in nodes)
    name = nodes[0].op.graphs[0].name if is_layer else "segment"
    graph, arguments = extract(nodes, (*site.outputs, *site.gradients), name, lift_scalars=is_layer)
    is_late = [x in made_later for x in arguments]
    is_early = [not flag for flag in is_late]
    inputs, cotangents = (tuple(selected(arguments, flags)) for flags in (is_early, is_late))
    graph = graph.with_params([*selected(graph.params, is_early), *selected(graph.params, is_late)])
    passes = _Passes(graph, len(site.forward), len(inputs), len(site.outputs))
    return site._replace(inputs=inputs, cotangents=cotangents), passes
