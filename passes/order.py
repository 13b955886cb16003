"""Puts nodes back in order after a pass has merged some of them."""

from collections.abc import Sequence

from anfgrad.ir.errors import InvalidGraphError
from anfgrad.ir.graph import Atom, Node


def in_dependency_order(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """The given order, except that what a node needs is brought forward to just before it."""
    producer: dict[Atom, int] = {v: i for i, node in enumerate(nodes) for v in node.outputs}
    placed, ordered = [False] * len(nodes), []
    waiting: set[int] = set()
    for first in range(len(nodes)):
        pending = [first]
        while pending:
            i = pending.pop()
            if placed[i]:
                continue
            needs = {producer[x] for x in nodes[i].inputs if x in producer}
            if missing := sorted((j for j in needs if not placed[j]), reverse=True):
                if i in waiting:
                    raise InvalidGraphError(f"`{nodes[i].op.name}` depends on its own result.")
                waiting.add(i)
                pending += [i, *missing]
            else:
                placed[i] = True
                ordered.append(nodes[i])
    return tuple(ordered)
