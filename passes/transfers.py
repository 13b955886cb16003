"""The transfers between memories that the user's own code makes, with `jax.device_put`."""

from collections.abc import Sequence

from anfgrad.ir import ops
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Atom, Graph, Node
from anfgrad.ir.memory_spaces import DEVICE, HOST, is_on_host
from anfgrad.ir.types import TOKEN


def changes_only_memory(node: Node) -> bool:
    if not (isinstance(node.op, ops.Prim) and node.op.name == "device_put"):
        return False
    return all(to in (HOST, DEVICE) for to in node.op.params["devices"])


def drop_round_trip(builder: Builder, node: Node) -> Sequence[Atom] | None:
    """The forward pass reads a value that it offloads from where it still is."""
    if not changes_only_memory(node) or len(node.inputs) > 1 or is_on_host(node.outputs[0].type):
        return None
    sent = builder.producer.get(x := node.inputs[0])
    x = sent.inputs[sent.outputs.index(x)] if sent and changes_only_memory(sent) else x
    return None if is_on_host(x.type) else [x]


def without_final_sends(graph: Graph) -> tuple[Graph, frozenset[int]]:
    """Results that are sent to the host stay on the device here. Also gives their positions."""
    sent: dict[Atom, Atom] = {
        y: x
        for node in graph.nodes
        if node.op.name == "device_put"
        for x, y in zip(node.inputs, node.outputs, strict=True)
        if is_on_host(y.type) and not is_on_host(x.type)
    }
    results = [y for y in graph.outputs if y.type is not TOKEN]
    if not (positions := frozenset(j for j, y in enumerate(results) if y in sent)):
        return graph, positions
    return graph.with_outputs(sent.get(y, y) for y in graph.outputs), positions
