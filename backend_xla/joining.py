"""Joins neighbouring parts, which spares launches and the buffers between them."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence

from anfgrad.backend_xla.partition import Part
from anfgrad.ir import ops
from anfgrad.ir.analysis.cost import Costs
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Atom, Graph, fresh, last_reads, types_of
from anfgrad.ir.types import strong

# The device's work must take this many times as long as launching it, since both are estimates.
_LEAD = 1.5
# In launches. Longer bundles make up for short parts that do not repeat, but compile more slowly.
_BUNDLE_LENGTHS = (1, 2, 4)


def with_followers_joined(
    parts: Sequence[Part], results: Sequence[Atom], *, may_copy: bool
) -> list[Part]:
    """Joins a part and the light, repeated one that always follows it, such as a layer's update.

    With `may_copy`, the light one may follow other parts too, and is then compiled once for each.
    It may always be left alone once, as after a first layer whose input takes no gradient.
    """
    counts = Counter(part.graph for part in parts)
    last_reader = last_reads([part.inputs for part in parts], results)
    joined = {
        i: _joined(parts, i, i + 2, last_reader)
        for i, (a, b) in enumerate(itertools.pairwise(parts))
        if counts[b.graph] > 1
        and (may_copy or max(2, counts[b.graph] - 1) <= counts[a.graph] <= counts[b.graph])
        and _is_light(b.graph)
        and not (_is_light(a.graph) or a.graph.effects or b.graph.effects)
        and not (a.body or b.body)
    }
    alike = Counter(part.graph for part in joined.values())
    following = Counter(parts[i + 1].graph for i in joined)
    joined = {
        i: part
        for i, part in joined.items()
        if alike[part.graph] == counts[parts[i].graph]
        and following[parts[i + 1].graph] >= counts[parts[i + 1].graph] - 1
    }
    return [joined.get(i, part) for i, part in enumerate(parts) if i - 1 not in joined]


def bundled(
    parts: Sequence[Part], results: Sequence[Atom], costs: Costs, *, fenced: bool
) -> list[Part] | None:
    """Joins the repeats of short parts, so that the host's launches keep ahead of the device.

    Where no bundles of a modest length do that, there is no result. Unless they are `fenced`, XLA
    may put off a layer's update, and hold its gradients through the next layer.
    """
    launch = _LEAD * costs.target.launch_seconds
    for length in _BUNDLE_LENGTHS:
        bundles = _in_bundles(parts, results, costs, length * launch, fenced)
        if keeps_device_busy(bundles, costs):
            return bundles
    return None


def keeps_device_busy(parts: Sequence[Part], costs: Costs) -> bool:
    seconds = sum(costs.of_graph(part.graph)[0] for part in parts)
    return len(parts) * costs.target.launch_seconds * _LEAD <= seconds


def _in_bundles(
    parts: Sequence[Part], results: Sequence[Atom], costs: Costs, seconds: float, fenced: bool
) -> list[Part]:
    last_reader = last_reads([part.inputs for part in parts], results)
    bundles, start = [], 0
    for graph, run in itertools.groupby(parts, lambda part: part.graph):
        count = len(list(run))
        least = 1 if parts[start].body else math.ceil(seconds / (costs.of_graph(graph)[0] or 1))
        # A divisor leaves no shorter bundle, which would be one more executable.
        size = next((n for n in range(least, 2 * least) if count % n == 0), least)
        edges = [*range(start, start + count, size), start := start + count]
        bundles += [_joined(parts, a, b, last_reader, fenced) for a, b in itertools.pairwise(edges)]
    return bundles


def _is_light(graph: Graph) -> bool:
    return graph.features.isdisjoint((ops.Fence, "dot_general", "conv_general_dilated"))


def _joined(
    parts: Sequence[Part],
    start: int,
    stop: int,
    last_reader: Mapping[Atom, int],
    fenced: bool = False,
) -> Part:
    run = parts[start:stop]
    if len(run) == 1:
        return run[0]
    made = dict.fromkeys(v for part in run for v in part.outputs)
    inputs = [x for x in dict.fromkeys(x for part in run for x in part.inputs) if x not in made]
    outputs = [v for v in made if last_reader.get(v, 0) >= stop]
    params, builder = fresh(map(strong, types_of(inputs))), Builder(share=False)
    builder.replace(inputs, params)
    for part in run:
        values: Sequence[Atom] = builder.inline(part.graph, builder.read(part.inputs))
        if fenced and part is not run[-1]:
            values = builder.emit(ops.Fence(), values, types_of(values), part.source)
        builder.replace(part.outputs, values)
    names = Counter(part.graph.name for part in run)
    name = "_and_".join(name if n == 1 else f"{name}_x{n}" for name, n in names.items())
    graph = builder.finish(params, builder.read(outputs), name)
    return Part(graph, tuple(inputs), tuple(outputs), run[0].source)
