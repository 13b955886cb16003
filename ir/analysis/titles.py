"""What to call a graph, and which of the user's lines stands for it."""

import itertools
import os
import re
from collections import Counter
from types import CodeType

from anfgrad.ir import jax_compat
from anfgrad.ir.graph import Graph, Node
from anfgrad.ir.source import is_users_file

_OUR_WORDS = re.compile(r"^(layer|segment|between)(?=_|$)")


def profile_name(step: str, graph: Graph) -> str:
    """For an executable. A line is part of a name only where it must be, since caches see names."""
    if graph.name == step:
        return step
    name, line = f"{step}.{title_of(graph)}", line_of(graph)
    is_a_layer = graph.name.startswith("layer") or not (
        _OUR_WORDS.match(graph.name) or graph.name in ("update", "initial")
    )
    return (
        name if is_a_layer or not line else f"{name}.{os.path.basename(line).replace('.py:', '_')}"
    )


def title_of(graph: Graph) -> str:
    """Its name, with the user's function in place of a word that is only ours."""
    names = (
        code.co_qualname.removesuffix(".__call__").rpartition(".")[2] for code, _ in _home(graph)
    )
    return _OUR_WORDS.sub(next(filter(str.isidentifier, names), "step"), graph.name)


def line_of(graph: Graph) -> str | None:
    return next((f"{code.co_filename}:{line}" for code, line in _home(graph)), None)


def _home(graph: Graph) -> list[tuple[CodeType, int]]:
    """Its first line in each of the user's functions that holds all of it, innermost first.

    Its first node's own line is most often in some helper that every layer calls.
    """
    found: list[tuple[CodeType, int]] = []
    stacks = [s for inner in graph.walk() for node in inner.nodes if (s := _users_frames(node))]
    frames: set[tuple[CodeType, int]] = set()
    for depth in itertools.count():
        deeper = [stack[depth] for stack in stacks if len(stack) > depth]
        if len(frames) > 1 or not deeper:
            break
        # JAX starts a new stack in each function that it traces, so not all are in one function.
        ((function, _),) = Counter(code for code, _ in deeper).most_common(1)
        frames = {frame for frame in deeper if frame[0] is function}
        stacks = [stack for stack in stacks if stack[depth:] and stack[depth][0] is function]
        found.insert(0, (function, min(line for _, line in frames)))
    return found


def _users_frames(node: Node) -> list[tuple[CodeType, int]]:
    """Outermost first."""
    if node.source is None or (traceback := node.source.traceback) is None:
        return []
    return list(jax_compat.frames(traceback, is_users_file))[::-1]
