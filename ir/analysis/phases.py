"""Which part of a gradient a node belongs to.

The phase is a field of a node's source. Graph equality ignores sources, so it changes nothing that
is compiled.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from anfgrad.ir.graph import Node
from anfgrad.ir.source import Phase, Source, SourceInfo


def phase_of(node: Node) -> Phase:
    """A forward node within a call or a loop of another phase runs in that other phase."""
    return node.source.phase if node.source else Phase.FORWARD


def is_jax_backward(node: Node) -> bool:
    """Whether `jax.grad` or `jax.vjp` made it, in its backward pass."""
    return node.source is not None and node.source.jax_pass is Phase.BACKWARD


class JaxGradient(NamedTuple):
    """The positions of the two passes that `jax.grad` or `jax.vjp` left among some nodes."""

    start: int
    turn: int  # Where the backward pass starts.
    stop: int


def jax_gradients(nodes: Sequence[Node]) -> list[JaxGradient]:
    """Found from JAX's stacks of names, which only guide a plan: no value depends on them."""
    found: list[JaxGradient] = []
    start = None
    for i, node in enumerate(nodes):
        jax_pass = node.source.jax_pass if node.source else None
        if jax_pass is Phase.FORWARD and start is None:
            start = i
        elif jax_pass is Phase.BACKWARD and start is not None:
            found.append(JaxGradient(start, i, i + 1))
            start = None
        elif jax_pass is Phase.BACKWARD and found:
            found[-1] = found[-1]._replace(stop=i + 1)
    return found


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
