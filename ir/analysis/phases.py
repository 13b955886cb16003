"""Which part of a gradient a node belongs to.

The phase is a field of a node's source. Graph equality ignores sources, so it changes nothing that
is compiled.
"""

from collections.abc import Iterable

from anfgrad.ir.graph import Node
from anfgrad.ir.source import Phase, Source, SourceInfo


def phase_of(node: Node) -> Phase:
    """A forward node within a call or a loop of another phase runs in that other phase."""
    return node.source.phase if node.source else Phase.FORWARD


def is_jax_backward(node: Node) -> bool:
    """Whether `jax.grad` or `jax.vjp` made it, in its backward pass."""
    return node.source is not None and node.source.is_jax_backward


def in_phase(nodes: Iterable[Node], phase: Phase, forward: Iterable[Node]) -> list[Node]:
    """`nodes`, moved to `phase`.

    One that is already a recomputation stays so, unless it stems from a node of `forward`, as
    happens when a gradient is differentiated again.
    """
    own = {id(node.source) for node in forward}
    sources: dict[int, Source] = {}
    result = []
    for node in nodes:
        if (key := id(node.source)) not in sources:
            stays = key not in own and phase_of(node) is Phase.RECOMPUTED
            source = node.source or SourceInfo()
            sources[key] = source if stays else source._replace(phase=phase)
        result.append(Node(node.op, node.inputs, node.outputs, sources[key]))
    return result
