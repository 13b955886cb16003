"""Which part of a gradient a node belongs to, as a scope in its source's name stack.

Graph equality ignores sources, so a tag changes nothing that is compiled. Profiles show it too.
"""

import enum
from collections.abc import Iterable

from jax.extend import source_info_util

from anfgrad.ir.graph import Node
from anfgrad.ir.source import Source


class Phase(enum.StrEnum):
    FORWARD = "forward"  # Any node with no tag.
    BACKWARD = "backward"
    REBUILT = "rebuilt"


def phase_of(source: Source) -> Phase:
    """The latest tag. A node with none has the phase of the call or loop that holds it."""
    names = str(source.name_stack) if source else ""
    backward, rebuilt = names.rfind(_scope(Phase.BACKWARD)), names.rfind(_scope(Phase.REBUILT))
    if backward == rebuilt:
        return Phase.FORWARD
    return Phase.BACKWARD if backward > rebuilt else Phase.REBUILT


def tagged(nodes: Iterable[Node], phase: Phase, forward: Iterable[Node]) -> list[Node]:
    """Those of `nodes` that come from a `forward` node get the tag; replayed ones have theirs."""
    scope, own = _scope(phase), {id(node.source) for node in forward}
    sources: dict[int, Source] = {}
    result = []
    for op, inputs, outputs, source in nodes:
        if (key := id(source)) not in sources:
            if key in own or phase_of(source) is not Phase.REBUILT:
                old = source or source_info_util.new_source_info()
                sources[key] = old.replace(name_stack=old.name_stack.extend(scope))
            else:
                sources[key] = source
        result.append(Node(op, inputs, outputs, sources[key]))
    return result


def _scope(phase: Phase) -> str:
    return f"anfgrad_{phase}"
