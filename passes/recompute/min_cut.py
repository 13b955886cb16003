"""Which forward nodes of a K graph to recompute: a minimum cut on `seconds + price * kept bytes`.

Each node, and each value that it gives, is a vertex. A node on the sink's side is recomputed, and a
value there is needed by the backward pass. So the cut pays for a recomputed node's time, and for a
needed value whose node is not recomputed.

This is the min-cut partitioner of PyTorch's AOTAutograd (He and Yu, 2023), with a price on time.
"""

from collections.abc import Collection

import numpy as np
from scipy.sparse import csgraph, csr_array

from anfgrad.ad.cut import can_recompute
from anfgrad.ad.kgraph import Joint
from anfgrad.ir import ops
from anfgrad.ir.analysis.cost import Costs
from anfgrad.ir.analysis.fusion import is_free
from anfgrad.ir.families import REDUCTIONS, SELECTIONS, VIEWS
from anfgrad.ir.graph import Atom, Var, free_vars
from anfgrad.ir.types import TOKEN, nbytes

_SOURCE, _SINK = 0, 1
# Keeping a norm's or a softmax's result is charged nearly as much as recomputing it. It is then
# kept in place of its operand, but never as well, which would take more memory than `jax.jit`.
_PASSES_FOR_A_ROW_RESULT = 1.9
# SciPy's capacities are int32, so all finite ones together are scaled to stay below this.
_INFINITE = 2**30
# A kept value is one more buffer to pass, however small it is.
_BYTES_FOR_A_BUFFER = 1024


class ResidualChooser:
    def __init__(self, costs: Costs) -> None:
        self._costs = costs

    def __call__(self, joint: Joint, mark: ops.Mark, loop: ops.Scan | None) -> Collection[int]:
        forward = joint.forward
        if isinstance(mark, ops.Keep):
            return [i for i, node in enumerate(forward) if is_free(node)]
        if isinstance(mark, ops.Recompute):
            return [i for i, node in enumerate(forward) if can_recompute(node.op)]
        price = self._costs.target.keep_price if mark.price is None else mark.price
        return _min_cut(joint, self._costs, price, loop)


def _seconds_to_export(joint: Joint, costs: Costs, *, stacked: bool) -> dict[Atom, float]:
    """What it adds to the forward pass to keep a value, where that is more than nothing.

    One that would get no buffer is written. A kernel that reduces rows, as in a softmax, has only
    one result, so keeping a value from within it takes another kernel that reads the rows again. A
    loop's values are all written to their stacks, each by its own kernel.
    """
    target, stored = costs.target, costs.materialised(joint.forward, joint.outputs)
    writes = target.passes_if_stored / 2  # Its operands are read in any case.
    moved: dict[Atom, float] = {}
    rows: dict[Atom, int] = {}  # For a value of such a kernel, the bytes of those rows.
    for node in filter(costs.is_fused, joint.forward):
        reread = max((rows.get(x, 0) for x in node.inputs if x not in stored), default=0)
        if node.op.name in REDUCTIONS:
            reread = nbytes(node.inputs[0].type)
        for var in node.outputs:
            rows[var] = reread
            if var not in stored:
                moved[var] = writes * nbytes(var.type) + reread
            elif reread:
                moved[var] = _PASSES_FOR_A_ROW_RESULT * nbytes(var.type)
    if stacked:
        made = (v for node in joint.forward for v in node.outputs)
        moved = dict.fromkeys((*joint.params, *made), 0.0) | moved
    return {
        var: size / target.bandwidth + target.kernel_seconds * bool(stacked or rows[var])
        for var, size in moved.items()
    }


def _compared(joint: Joint) -> set[Atom]:
    """The values that either pass tests for equality, as they are or rearranged."""
    found: set[Atom] = set()
    for node in reversed((*joint.forward, *joint.backward)):
        rearranges = node.op.name in VIEWS or node.op.name == "gather"
        if node.op.name == "eq" or (rearranges and not found.isdisjoint(node.outputs)):
            found.update(node.inputs)
    return found


def _min_cut(joint: Joint, costs: Costs, price: float, loop: ops.Scan | None) -> list[int]:
    first_value = 2 + len(joint.forward)
    vertex: dict[Atom, int] = {}
    made_at: dict[Atom, int] = {}
    read_backward = dict.fromkeys(free_vars(joint.backward, joint.gradients))
    compared = _compared(joint)
    edges: list[tuple[int, int, float]] = []

    to_keep: dict[Atom, float] = {}
    to_export = _seconds_to_export(joint, costs, stacked=loop is not None)
    # A recomputed value still gets a buffer if a kernel of the backward pass reads it whole.
    fused = [node for node in joint.forward if costs.is_fused(node)]
    stored_if_recomputed = costs.materialised((*fused, *joint.backward), joint.gradients)

    def value(var: Var, producer: int, share: float) -> None:
        vertex[var] = first_value + len(vertex)
        to_keep[var] = price * (nbytes(var.type) + _BYTES_FOR_A_BUFFER) + to_export.get(var, 0)
        edges.append((producer, vertex[var], share * to_keep[var]))

    # A call's inputs exist anyway, and whatever follows it may well keep its outputs. A loop must
    # stack its carry, but never what is the same on every trip.
    outputs = set(() if loop else joint.outputs)
    invariant: set[Atom] = set(joint.params[: loop.consts] if loop else ())
    for carried in loop.split_inputs(joint.params)[1] if loop else ():
        value(carried, _SOURCE, 1.0)
    for at, node in enumerate(joint.forward, start=2):
        variables = [atom for atom in node.inputs if isinstance(atom, Var)]
        if not can_recompute(node.op):
            edges.append((_SOURCE, at, np.inf))
        elif loop and invariant.issuperset(variables):
            invariant.update(node.outputs)
        else:
            seconds = costs.of_node(node)[0] + costs.to_store(node, stored_if_recomputed)
            edges.append((_SOURCE, at, seconds))
        edges += [(vertex[var], at, np.inf) for var in set(variables) if var in vertex]
        # A recomputed `x` may differ in its last bit, so its maximum must be recomputed with it.
        if node.op.name in SELECTIONS and node.outputs[0] in compared:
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
    keep_all = sum(to_keep[var] for var in needed)
    capacities = np.minimum(np.ceil(weights * (_INFINITE / 4 / keep_all)), _INFINITE)
    count = first_value + len(vertex)
    ends = (tails.astype(np.int32), heads.astype(np.int32))
    network = csr_array((capacities.astype(np.int32), ends), shape=(count, count))
    spare = network - csgraph.maximum_flow(network, _SOURCE, _SINK).flow
    not_recomputed = csgraph.breadth_first_order(spare > 0, _SOURCE, return_predecessors=False)
    return np.setdiff1d(np.arange(len(joint.forward)), not_recomputed - 2).tolist()  # type: ignore[no-any-return]
