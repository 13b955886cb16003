"""One way to cut a gradient into segments, and the chain of options that it gives."""

import abc
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from anfgrad.ir.analysis.cost import total_bytes
from anfgrad.ir.graph import Atom, Graph, Node
from anfgrad.passes.extract import Liveness
from anfgrad.passes.recompute.chain import Chain, Option, Segment, peak_of, seconds_of
from anfgrad.passes.recompute.menus import Estimate, Menus, Piece

# A plan may take this much more time, to be quicker to compile.
_SLIGHT = 0.005
# The sizes of slice on a menu, and whether memory is unlimited.
_MenuKey = tuple[tuple[float, ...], bool]


class Segmentation(abc.ABC):
    """A forward graph that is cut at `cuts`. A subclass supplies the backward pass."""

    calls: Sequence[Node]  # For each segment.
    pieces: Sequence[Piece]
    waiting: Sequence[int]  # The bytes of later segments' gradients, while each runs backward.

    def __init__(self, graph: Graph, cuts: Sequence[int], menus: Menus) -> None:
        self.graph, self.cuts, self.menus = graph, cuts, menus
        self.liveness = Liveness(graph)
        self._chains: dict[_MenuKey, Chain] = {}

    @abc.abstractmethod
    def planned(self, options: Sequence[Option], lanes: int) -> Sequence[Node]:
        """The nodes that run by these options."""

    def slice_bytes(self, option: Option, lanes: int) -> float:
        return float(min(option.choice.chunk_bytes * lanes, self.menus.costs.target.chunk_bytes))

    def chain(self, chunk_sizes: tuple[float, ...], any_size: bool = False) -> Chain:
        if (key := (chunk_sizes, any_size)) not in self._chains:
            crossing, last = self.liveness.crossing(), len(self.pieces) - 1
            menus = [self.menus.estimates(x, i == last, *key) for i, x in enumerate(self.pieces)]
            # An input is charged to the first segment that may keep it; parameters exist anyway.
            keepers: dict[Atom, list[int]] = defaultdict(list)
            for i, (call, menu) in enumerate(zip(self.calls, menus, strict=True)):
                for j in {j for estimate in menu for j in estimate.kept_inputs}:
                    keepers[call.inputs[j]].append(i)
            for x in keepers.keys() & {*self.graph.params, *self.graph.arrays}:
                del keepers[x]
            segments = [
                self._segment(i, menu, keepers, crossing[self.cuts[i]])
                for i, menu in enumerate(menus)
            ]
            self._chains[key] = Chain(segments)
        return self._chains[key]

    def _segment(
        self,
        i: int,
        estimates: Sequence[Estimate],
        keepers: Mapping[Atom, list[int]],
        entering: float,
    ) -> Segment:
        call, menu = self.calls[i], []
        own = {j: x for j, x in enumerate(call.inputs) if x in keepers and keepers[x][0] == i}
        for e in estimates:
            # An input that a later segment may keep is charged here, whichever option is taken.
            inputs = {x for j, x in own.items() if j in e.kept_inputs or keepers[x][-1] > i}
            kept = e.kept + total_bytes(inputs)
            peak = max(kept, entering + e.working) + self.waiting[i]
            menu.append(Option(i, i + 1, kept, peak, e.seconds, e.flops, e.choice))
        return Segment(menu, entering, *self.menus.costs.of_node(call))

    def with_fewer_variants(
        self, options: list[Option], chunk_sizes: tuple[float, ...], limit: float
    ) -> list[Option]:
        """Each way to run a layer is more executables to compile, so a rare one has to pay."""
        segments, most = self.chain(chunk_sizes).segments, seconds_of(options) * (1 + _SLIGHT)
        layers: dict[Piece, list[int]] = defaultdict(list)
        for i, option in enumerate(options):
            if not option.nested:
                layers[self.pieces[option.start]].append(i)
        for positions in layers.values():
            (usual, _), *rare = Counter(options[i].choice for i in positions).most_common()
            for choice, _ in reversed(rare):
                plainer = list(options)
                for i in (i for i in positions if options[i].choice == choice):
                    menu = segments[options[i].start].menu
                    plainer[i] = next((o for o in menu if o.choice == usual), options[i])
                if seconds_of(plainer) <= most and peak_of(plainer) <= limit:
                    options = plainer
        return options
