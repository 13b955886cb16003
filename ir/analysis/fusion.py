"""A model of XLA's fusion: which nodes start a kernel, and which values get a buffer."""

from collections.abc import Iterable, Sequence

from anfgrad.ir import ops
from anfgrad.ir.families import REDUCTIONS, TRANSCENDENTAL, VIEWS, is_elementwise
from anfgrad.ir.graph import Atom, Node

_ALIASES = frozenset({"reshape", "squeeze", "stop_gradient", "Fence"})
_FUSE_WITH_OPERANDS = REDUCTIONS | {"gather", "dynamic_slice", "concatenate", "pad"}


def is_free(node: Node) -> bool:
    """Whether XLA folds the node into its readers' indexing."""
    name = node.op.name
    return (name in VIEWS and name != "transpose") or name in ("iota", "Zeros", "stop_gradient")


def is_fused(node: Node, longest_row: int = 0) -> bool:
    """Whether the node runs within a neighbour's kernel. `longest_row` is the `Target`'s."""
    op = node.op
    if longest_row and op.name in REDUCTIONS and isinstance(op, ops.Prim):
        shape = node.inputs[0].type.shape
        return tuple(op.params["axes"]) == (len(shape) - 1,) and shape[-1] <= longest_row
    return is_elementwise(node) or op.name == "transpose" or is_free(node)


def materialised(nodes: Sequence[Node], outputs: Iterable[Atom], longest_row: int = 0) -> set[Atom]:
    """The values that get a buffer. XLA fuses the others into their readers.

    A target that fuses rows also fuses any other reduction, and a gather, with what it reads. It
    would sooner compute an `exp` twice than store it.
    """
    stored: set[Atom] = set()
    read_whole: set[Atom] = set(outputs)
    readers: dict[Atom, int] = {}
    for node in reversed(nodes):
        name = node.op.name
        is_read_whole = not read_whole.isdisjoint(node.outputs)
        if name in _ALIASES:
            if is_read_whole or name == "Fence":
                read_whole.update(node.inputs)
        elif not is_fused(node, longest_row):
            stored.update(node.outputs)
            read_whole.update(() if longest_row and name in _FUSE_WITH_OPERANDS else node.inputs)
        elif is_read_whole or (
            name in TRANSCENDENTAL and not longest_row and readers.get(node.outputs[0], 0) > 1
        ):
            stored.update(node.outputs)
        for atom in node.inputs:
            readers[atom] = readers.get(atom, 0) + 1
    return stored
