"""Counts the kernels of a compiled executable, and the bytes that they read and write.

These stand in for time where launches or memory bandwidth bind. They are not timings: they know
nothing of caches, of FLOPs, or of the traffic within a library's kernel. A loop counts once for
each trip, and a conditional as its largest branch.
"""

import functools
import re
from collections import Counter
from collections.abc import Sequence

import jax

from anfgrad.backend_xla.xla_compat import hlo

_NO_KERNEL = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast"),
    *("opt-barrier", "add-dependency", "after-all"),
}
_WORKSPACE = re.compile(r"[su]8\[\d+\]")


def census(executable: jax.stages.Compiled) -> Counter[str]:
    """The executable's "kernels" and "bytes"."""
    computations = hlo.computations(executable)

    @functools.cache
    def within(name: str) -> Counter[str]:
        total: Counter[str] = Counter()
        for found in computations[name]:
            opcode = found.opcode.removesuffix("-start")
            if opcode in ("while", "call", "conditional", "async"):
                inner = max(map(within, found.callees), key=lambda counts: counts["bytes"])
                total.update({key: n * found.trips for key, n in inner.items()})
            elif opcode == "fusion":
                total.update(kernels=1, bytes=_fused_bytes(computations[found.callees[0]]))
            elif opcode not in _NO_KERNEL and not opcode.endswith("-done"):
                shape = _WORKSPACE.sub("", found.shape) if opcode == "custom-call" else found.shape
                read = sum(sizes(name)[operand] for operand in set(found.operands))
                total.update(kernels=1, bytes=read + hlo.shape_bytes(shape))
        return total

    sizes = functools.cache(lambda name: _sizes(computations[name]))
    return within(hlo.ENTRY)


def _sizes(body: Sequence[hlo.Instruction]) -> dict[str, int]:
    return {found.name: hlo.shape_bytes(found.shape) for found in body}


def _fused_bytes(body: Sequence[hlo.Instruction]) -> int:
    """A fusion touches only the rows that it slices out of an array, or updates in place."""
    sizes, read = _sizes(body), Counter()
    written = sizes[body[-1].name]
    for found in reversed(body):
        wanted = {operand: sizes[operand] for operand in found.operands}
        if found.opcode in ("dynamic-slice", "gather"):
            wanted[found.operands[0]] = sizes[found.name]
        elif found.opcode == "dynamic-update-slice":
            whole, update = found.operands[:2]
            wanted[whole], written = 0, written - sizes[whole] + sizes[update]
        elif found.opcode == "bitcast" and found.name in read:
            wanted[found.operands[0]] = read[found.name]
        read.update(wanted)
    parameters = (found.name for found in body if found.opcode == "parameter")
    return sum(min(read[name], sizes[name]) for name in parameters) + max(written, 0)
