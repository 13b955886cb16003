"""The planner's options to run some segments in a row on a few examples at a time.

A run that ends the chain takes each slice forward and straight back, and so repeats no work. Any
other keeps only its input, and runs forward again on each slice when its turn comes.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anfgrad.ad.kgraph import Joint
from anfgrad.ir import ops
from anfgrad.ir.graph import Atom, Graph, Node, Var
from anfgrad.ir.target import Target
from anfgrad.ir.types import nbytes, size
from anfgrad.passes.microbatch import slicer_for, window_for
from anfgrad.passes.microbatch.resize import Resizer, Window, Writer
from anfgrad.passes.microbatch.slicing import LATE, SUMMED, WHOLE, Asked, Slicing, State, States
from anfgrad.passes.recompute.chain import Option, Segment, peak_of, seconds_of

_RUN_LENGTHS = (1, 2, 4, 8, 16)
# Each segment of a run has a launch for each pass, and a slice has two more of its own.
_LAUNCHES_FOR_A_SLICE = 2


class Entry(NamedTuple):
    """How the examples lie in a segment's operands, or failing that in its results."""

    given: States
    asked: Asked
    shape: tuple[int, ...]  # Of the run's activations.


class JointSlicer:
    def __init__(self, target: Target) -> None:
        self._slicer = functools.cache(functools.partial(slicer_for, target=target))
        self._found: dict[tuple[int, Entry], Slicing | None] = {}

    def slicing(self, joint: Joint, entry: Entry) -> Slicing | None:
        """Of both passes, unless they mix the examples. The menus keep each `joint` alive."""
        if (key := (id(joint), entry)) not in self._found:
            params, nodes = (*joint.params, *joint.cotangents), (*joint.forward, *joint.backward)
            graph = Graph(params, nodes, (*joint.outputs, *joint.gradients))
            asked = zip(joint.outputs, entry.asked, strict=True)
            slicing = self._slicer(entry.shape).slicing(
                graph,
                (*entry.given, *[WHOLE] * len(joint.cotangents)),
                {y: axis for y, axis in asked if axis is not None},
                within_calls=True,
            )
            is_apart = not _mixes(slicing, math.prod(entry.shape)) and _passes_back(joint, slicing)
            self._found[key] = slicing if is_apart and slicing.examples != 1 else None
        return self._found[key]


def _mixes(slicing: Slicing, elements: int) -> bool:
    """Whether a late node needs any activation whole. A metric may need something small."""
    for node, step in zip(slicing.graph.nodes, slicing.steps, strict=True):
        sliced = (x for x in node.inputs if isinstance(slicing.state.get(x), int))
        if step.is_late and any(8 * size(x.type) > elements for x in sliced):
            return True
        if step.inner and step.inner.has_late_nodes and _mixes(step.inner, elements):
            return True
    return False


def _passes_back(joint: Joint, slicing: Slicing) -> bool:
    """Whether each slice gives earlier segments their cotangents. The root of a mean does not."""
    made_earlier = {x.type.shape for x in joint.params if slicing.state[x] is not WHOLE}
    return not any(
        state is LATE and gradient.type.shape in made_earlier
        for gradient, state in zip(joint.gradients, slicing.of(joint.gradients), strict=True)
    )


def resized(
    joint: Joint, again: Sequence[Node], slicing: Slicing, resizer: Resizer
) -> tuple[Joint, tuple[Node, ...]]:
    """The joint graph of one slice, and its nodes that stand for `again`. Only for estimates."""
    writer, written = Writer(resizer, slicing), {}
    params, cotangents = writer.params(joint.params), writer.params(joint.cotangents)
    for node, step in zip(slicing.graph.nodes, slicing.steps, strict=True):
        count = len(writer.builder.nodes)
        writer.copy(node, step)
        written[id(node)] = writer.builder.nodes[count:]
    forward, backward, again = (
        tuple(new for node in nodes for new in written[id(node)])
        for nodes in (joint.forward, joint.backward, again)
    )
    outputs, gradients = (
        tuple(writer.values.get(x, x) for x in atoms) for atoms in (joint.outputs, joint.gradients)
    )
    ends = (*params, writer.start), forward, outputs, cotangents, backward, gradients
    return Joint(*ends, joint.seeds, joint.reached, joint.name), again


class Run(NamedTuple):
    """Segments in a row whose examples do not mix."""

    start: int
    entries: tuple[Entry, ...]
    slicings: tuple[Slicing, ...]
    seeds: tuple[tuple[Var, int] | None, ...]  # For each segment, an activation and its axis.
    weights: tuple[frozenset[Atom], ...]  # Those that each has a sum of gradients for.

    @property
    def stop(self) -> int:
        return self.start + len(self.entries)

    def window(self, slices: int, target: Target) -> Window:
        lengths = frozenset[int]().union(*(slicing.lengths for slicing in self.slicings))
        return window_for(lengths, slices, target)


def runs_of(calls: Sequence[Node], joints: Sequence[Joint], slicer: JointSlicer) -> Iterator[Run]:
    """Each is the longest along any axis of its first segment's largest values."""
    made: set[Atom] = {v for call in calls for v in call.outputs}

    def run_from(start: int, seed: Var, axis: int) -> Run:
        state: dict[Atom, State] = {seed: axis} if seed in calls[start].inputs else {}
        rows, examples = [], 0
        for call, joint in zip(calls[start:], joints[start:], strict=True):
            given = tuple(state.get(x, WHOLE) for x in call.inputs)
            asked = tuple(axis if v is seed else None for v in call.outputs)
            slicing = slicer.slicing(joint, entry := Entry(given, asked, seed.type.shape))
            if slicing is None or (examples := math.gcd(examples, slicing.examples)) < 2:
                break
            state.update(zip(call.outputs, slicing.of(joint.outputs), strict=True))
            atoms = [x for x in (*call.inputs, *call.outputs) if isinstance(x, Var)]
            sliced = [
                (x, at) for x in atoms if isinstance(at := state.get(x), int) and isinstance(x, Var)
            ]
            sums = {g.type.shape for g in joint.gradients if slicing.state.get(g) in (SUMMED, LATE)}
            weights = (x for x in call.inputs if x not in state and x.type.shape in sums)
            largest = max(sliced, key=lambda pair: nbytes(pair[0].type), default=None)
            rows.append((entry, slicing, largest, frozenset(weights)))
        return Run(start, *(tuple(zip(*rows)) or [()] * 4))

    start = 0
    while start < len(calls):
        call = calls[start]
        entering = [x for x in call.inputs if x in made and x.type.shape]
        groups = [entering] if entering else [call.outputs, call.inputs]
        seeds = [max(atoms, key=lambda x: nbytes(x.type)) for atoms in groups if atoms]
        found = [
            run_from(start, seed, axis)
            for seed in seeds
            if isinstance(seed, Var)
            for axis, length in enumerate(seed.type.shape)
            if length > 1
        ]
        best = max(found, key=lambda run: run.stop, default=None)
        if best and best.entries:
            yield best
        start = max(best.stop if best else 0, start + 1)


def split_options(
    run: Run,
    window: Window,
    sliced: Sequence[Segment],
    whole: Sequence[Segment],
    waiting: Sequence[int],
    target: Target,
) -> Iterator[Option]:
    """`sliced` has the run's segments for one slice, and `whole` the chain's own."""
    plans, slices = _uniform_plans(sliced), window.length / window.size
    for start, seed in enumerate(run.seeds, run.start):
        stops = {start + n for n in _RUN_LENGTHS if start + n < run.stop} | {run.stop}
        for stop in sorted(stops) if seed else ():
            assert seed is not None
            mark = ops.Microbatches(start, slices, seed[0].type.shape, seed[1])
            inside, ends_chain = slice(start - run.start, stop - run.start), stop == len(whole)
            totals = sum(4 * size(x.type) for x in frozenset[Atom]().union(*run.weights[inside]))
            entering = whole[start].entry_bytes
            # Its input and that one's cotangent stay whole, as does the cotangent that it is given.
            held = 2 * entering + totals + waiting[stop - 1]
            held += 0 if ends_chain else whole[stop].entry_bytes
            again = () if ends_chain else whole[start:stop]
            launches = (2 if ends_chain else 3) * (stop - start) + _LAUNCHES_FOR_A_SLICE
            for inner in dict.fromkeys(plan[inside] for plan in plans):
                work = seconds_of(inner) + 3 * totals / target.bandwidth
                host = launches * target.launch_seconds
                each = max(work, host) if target.launches_overlap_work else work + host
                yield Option(
                    start,
                    stop,
                    entering,
                    held + peak_of(inner),
                    slices * each + sum(x.forward_seconds for x in again),
                    slices * sum(x.flops for x in inner) + sum(x.forward_flops for x in again),
                    (window, inner[0].choice),
                    inner,
                    microbatches=mark,
                )


def _uniform_plans(segments: Sequence[Segment]) -> list[tuple[Option, ...]]:
    """From fastest to smallest. Each has one price for a byte, so equal layers run alike."""

    def at(price: float) -> tuple[Option, ...]:
        return tuple(
            min(s.menu, key=lambda x: x.seconds + price * (x.kept + x.peak / len(segments)))
            for s in segments
        )

    fastest = at(0)
    usual = seconds_of(fastest) / max(peak_of(fastest), 1)
    return list(dict.fromkeys([fastest, *(at(usual * step) for step in (0.1, 0.4, 2, 1e6))]))
