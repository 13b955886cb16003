"""Which of a step's results replaces which argument, as new weights replace the old."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable

from anfgrad.ir.graph import Atom
from anfgrad.ir.types import is_array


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
