"""Fuses gradients' reductions into buckets, in the order in which the backward pass makes them."""

from collections.abc import Callable, Sequence

from anfgrad.ir.analysis.cost import matmul_flops, total_bytes
from anfgrad.ir.graph import Atom, Node, types_of
from anfgrad.passes.parallel.collectives import bucket
from anfgrad.passes.parallel.sharder import Total
from anfgrad.passes.parallel.sharding_plan import ShardingPlan, Spec


def in_buckets(
    nodes: Sequence[Node], plan: ShardingPlan, stored: Callable[[Atom], Spec]
) -> tuple[list[Node], list[int]]:
    """The nodes with no `Total` left, and the bytes of each bucket.

    A bucket starts as soon as it is full. Its readers wait for one more piece of heavy work.
    """
    totals = {node.inputs[0]: node for node in nodes if isinstance(node.op, Total)}
    ordered: list[Node] = []
    sizes: list[int] = []
    filling: list[Node] = []
    filled = 0
    in_flight: list[Atom] = []
    unready: set[Atom] = {node.outputs[0] for node in totals.values()}
    waiting: list[Node] = []

    def send() -> None:
        nonlocal filled
        partials = tuple(node.inputs[0] for node in filling)
        results = tuple(node.outputs[0] for node in filling)
        (call,) = bucket(types_of(partials), tuple(map(stored, results)), plan.strategy).nodes
        ordered.append(Node(call.op, partials, results, filling[-1].source))
        sizes.append(filled)
        in_flight.extend(results)
        filling.clear()
        filled = 0

    def run(node: Node) -> None:
        nonlocal filled
        ordered.append(node)
        for total in (totals[v] for v in node.outputs if v in totals):
            size = total_bytes(total.outputs)
            if filling and filled + size > plan.bucket_bytes:
                send()
            filling.append(total)
            filled += size
            if filled >= plan.bucket_bytes:
                send()

    def land(count: int) -> None:
        unready.difference_update(in_flight[:count])
        del in_flight[:count]
        queue, waiting[:] = list(waiting), []
        for node in queue:
            if unready.isdisjoint(node.inputs):
                unready.difference_update(node.outputs)
                run(node)
            else:
                waiting.append(node)

    made = 0
    for node in nodes:
        if isinstance(node.op, Total):
            continue
        if not unready.isdisjoint(node.inputs):
            unready.update(node.outputs)
            waiting.append(node)
            continue
        sent_before = len(in_flight)
        run(node)
        made += sum(v in totals for v in node.outputs)
        if filling and made == len(totals):
            send()
        if sent_before and (node.op.graphs or matmul_flops(node)):
            land(sent_before)
    while filling or in_flight:
        if filling:
            send()
        land(len(in_flight))
    return ordered, sizes
