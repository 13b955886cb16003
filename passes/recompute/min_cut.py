"""Which forward nodes of a K graph to rebuild: a minimum cut on `seconds + price * kept bytes`.

Each node, and each value that it gives, is a vertex. A node on the sink's side is rebuilt, and a
value there is needed by the backward pass. So the cut pays for a rebuilt node's time, and for a
needed value whose node is not rebuilt.
"""

from collections.abc import Collection

import numpy as np
from scipy.sparse import csgraph, csr_array

from anfgrad.ad.cut import can_rebuild
from anfgrad.ad.kgraph import Joint
from anfgrad.ir import ops
from anfgrad.ir.cost import Costs, is_free
from anfgrad.ir.graph import Atom, Var, free_vars
from anfgrad.ir.types import TOKEN, nbytes

_SOURCE, _SINK = 0, 1
# SciPy's capacities are int32, so all finite ones together are scaled to stay below this.
_INFINITE = 2**30
# A kept value is one more buffer to pass, however small it is.
_BYTES_FOR_A_BUFFER = 1024
# Their rules find the winner by `x == result`. A rebuilt `x` may differ from the first in its last
# bit, so the result is then rebuilt with it.
_FOUND_BY_EQUALITY = frozenset({"reduce_max", "reduce_min"})


class ResidualChooser:
    def __init__(self, costs: Costs) -> None:
        self._costs = costs

    def __call__(self, joint: Joint, mark: ops.Mark, loop: ops.Scan | None) -> Collection[int]:
        forward = joint.forward
        if isinstance(mark, ops.Keep):
            return [i for i, node in enumerate(forward) if is_free(node)]
        if isinstance(mark, ops.Recompute):
            return [i for i, node in enumerate(forward) if can_rebuild(node.op)]
        price = self._costs.machine.keep_price if mark.price is None else mark.price
        return _min_cut(joint, self._costs, price, loop)


def _min_cut(joint: Joint, costs: Costs, price: float, loop: ops.Scan | None) -> list[int]:
    first_value = 2 + len(joint.forward)
    vertex: dict[Atom, int] = {}
    made_at: dict[Atom, int] = {}
    read_backward = dict.fromkeys(free_vars(joint.backward, joint.gradients))
    edges: list[tuple[int, int, float]] = []

    def value(var: Var, producer: int, share: float) -> None:
        vertex[var] = first_value + len(vertex)
        edges.append(
            (producer, vertex[var], share * price * (nbytes(var.type) + _BYTES_FOR_A_BUFFER))
        )

    # A call's inputs exist anyway, and whatever follows it may well keep its outputs. A loop must
    # stack its carry, but never what is the same on every trip.
    outputs = set(() if loop else joint.outputs)
    invariant: set[Atom] = set(joint.params[: loop.consts] if loop else ())
    for carried in loop.split_inputs(joint.params)[1] if loop else ():
        value(carried, _SOURCE, 1.0)
    for at, node in enumerate(joint.forward, start=2):
        variables = [atom for atom in node.inputs if isinstance(atom, Var)]
        if not can_rebuild(node.op):
            edges.append((_SOURCE, at, np.inf))
        elif loop and invariant.issuperset(variables):
            invariant.update(node.outputs)
        else:
            edges.append((_SOURCE, at, costs.of_node(node)[0]))
        edges += [(vertex[var], at, np.inf) for var in set(variables) if var in vertex]
        if node.op.name in _FOUND_BY_EQUALITY and node.outputs[0] in read_backward:
            edges += [(at, made_at[var], np.inf) for var in variables if var in made_at]
        made_at.update(dict.fromkeys(node.outputs, at))
        for output in node.outputs:
            if output.type is not TOKEN:
                value(output, at, 0.5 if output in outputs else 1.0)
    needed = [var for var in read_backward if var in vertex]
    if not needed:
        return []
    edges += [(vertex[var], _SINK, np.inf) for var in needed]

    tails, heads, weights = map(np.array, zip(*edges, strict=True))
    keep_all = price * sum(nbytes(var.type) + _BYTES_FOR_A_BUFFER for var in needed)
    capacities = np.minimum(np.ceil(weights * (_INFINITE / 4 / keep_all)), _INFINITE)
    count = first_value + len(vertex)
    ends = (tails.astype(np.int32), heads.astype(np.int32))
    network = csr_array((capacities.astype(np.int32), ends), shape=(count, count))
    spare = network - csgraph.maximum_flow(network, _SOURCE, _SINK).flow
    not_rebuilt = csgraph.breadth_first_order(spare > 0, _SOURCE, return_predecessors=False)
    return np.setdiff1d(np.arange(len(joint.forward)), not_rebuilt - 2).tolist()  # type: ignore[no-any-return]
