"""The bytes that an executable sends between devices, read from its compiled HLO."""

import functools

import jax

from anfgrad.backend_xla.xla_compat import hlo

# How often a ring passes the whole array by each device.
_PASSES = {"all-reduce": 2, "all-gather": 1, "all-to-all": 1, "collective-permute": 1}


def bytes_communicated(executable: jax.stages.Compiled) -> int:
    """For one device, on a large ring."""
    computations = hlo.computations(executable)

    @functools.cache
    def within(name: str) -> int:
        sizes = {found.name: hlo.shape_bytes(found.shape) for found in computations[name]}
        total = 0
        for found in computations[name]:
            # The whole array is a reduce-scatter's operand, and the others' result. Of an
            # asynchronous pair, the first half has the operand and the second the result.
            if found.opcode.removesuffix("-start") == "reduce-scatter":
                total += sum(sizes[operand] for operand in found.operands)
            else:
                total += _PASSES.get(found.opcode.removesuffix("-done"), 0) * sizes[found.name]
            total += max(map(within, found.callees), default=0) * found.trips
        return total

    return within(hlo.ENTRY)
