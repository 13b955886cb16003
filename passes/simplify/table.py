"""The table of rewrites, indexed by operation.

A rewrite never changes a NaN, an infinity or a dtype, never removes a narrowing cast, and never
reassociates a 16-bit sum. It must hold for derivatives too, since it runs before `J` is expanded.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from anfgrad.ir import ops
from anfgrad.ir.builder import Builder, Rewrite
from anfgrad.ir.graph import Atom, Const, Node
from anfgrad.ir.types import interchangeable, is_distributed

REWRITES: dict[Hashable, list[Rewrite]] = {}

PrimitiveRewrite = Callable[..., Atom | None]


def rewrites(*heads: Hashable) -> Callable[[Rewrite], Rewrite]:
    def register(rewrite: Rewrite) -> Rewrite:
        for head in heads:
            REWRITES.setdefault(head, []).append(rewrite)
        return rewrite

    return register


def rewrites_primitive(*names: str) -> Callable[[PrimitiveRewrite], PrimitiveRewrite]:
    """Registers `rewrite(builder, node, *operands)`, which gives the one result's stand-in.

    A stand-in of another type is ignored, so a rewrite need not think about broadcasting.
    """

    def register(rewrite: PrimitiveRewrite) -> PrimitiveRewrite:
        @rewrites(*names)
        def checked(builder: Builder, node: Node) -> Sequence[Atom] | None:
            if is_distributed(node.outputs[0].type):
                return None
            result = rewrite(builder, node, *node.inputs)
            fits = result is not None and interchangeable(result.type, node.outputs[0].type)
            return [result] if result is not None and fits else None

        return rewrite

    return register


def producer(builder: Builder, atom: Atom, *names: str) -> Node | None:
    node = builder.producer.get(atom)
    return node if node is not None and node.op.name in names else None


def setting(node: Node, name: str) -> Any:
    assert isinstance(node.op, ops.Prim)
    return node.op.params[name]


def uniform(builder: Builder, atom: Atom) -> Any:
    """The number that every element is known to be, or None."""
    if isinstance(atom, Const):
        return atom.scalar
    node = builder.producer.get(atom)
    if node is None or node.op.name != "broadcast_in_dim":
        return None
    return node.inputs[0].scalar if isinstance(node.inputs[0], Const) else None
