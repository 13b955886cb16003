"""Which of a step's results replaces which argument, as new weights replace the old."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence

from anfgrad.ir import ops
from anfgrad.ir.analysis.cost import matmul_flops
from anfgrad.ir.graph import Atom, Graph
from anfgrad.ir.types import TOKEN, is_array


def successors(
    arguments: Iterable[Atom], results: Iterable[Atom], *keys: Callable[[Atom], Hashable]
) -> dict[Atom, Atom]:
    """Pairs arrays of one shape and dtype in order, as `jax.jit` does to donate.

    A step returns its new state in the order in which it took the old. A pair must also agree in a
    key, if any is given. Each further key pairs what those before it left over.
    """
    arguments, results = ([x for x in atoms if is_array(x.type)] for atoms in (arguments, results))
    pairs: dict[Atom, Atom] = {}
    for key in keys or [lambda _: None]:
        waiting: dict[Hashable, deque[Atom]] = defaultdict(deque)
        for x in arguments:
            if x not in pairs:
                waiting[x.type.shape, x.type.dtype, key(x)].append(x)
        taken = set(pairs.values())
        for y in dict.fromkeys(results):
            if y not in taken and (queue := waiting[y.type.shape, y.type.dtype, key(y)]):
                pairs[queue.popleft()] = y
    return pairs


def updated_state(graph: Graph, donated: Sequence[bool]) -> dict[int, int]:
    """For each argument that a result is an update of, by position, that result's position.

    An update is computed from its argument through values of that one shape. Where several
    arguments qualify, as weights and their moments do, order decides. Donated ones come first.
    """
    params, results = (
        [x for x in atoms if x.type is not TOKEN] for atoms in (graph.params, graph.outputs)
    )
    origins: dict[Atom, int] = {x: 1 << i for i, x in enumerate(params)}  # Sets, as bits.
    for node in graph.nodes:
        if not (isinstance(node.op, ops.J) or matmul_flops(node)):
            by_shape: dict[object, int] = defaultdict(int)
            for x in node.inputs:
                by_shape[x.type.shape] |= origins.get(x, 0)
            origins.update((v, by_shape[v.type.shape]) for v in node.outputs)

    def sources(y: Atom) -> list[int]:
        bits = origins.get(y, 0) if is_array(y.type) else 0
        found = [i for i in range(bits.bit_length()) if bits >> i & 1]
        return [i for i in found if getattr(params[i].type, "dtype", None) == y.type.dtype]

    options = [sorted(sources(y), key=lambda i: not donated[i]) for y in results]

    def paired(order: Iterable[int]) -> dict[int, int]:
        pairs: dict[int, int] = {}
        for j in order:
            if (i := next((i for i in options[j] if i not in pairs), None)) is not None:
                pairs[i] = j
        return pairs

    positions = range(len(results))
    return max(map(paired, (positions, sorted(positions, key=lambda j: len(options[j])))), key=len)
