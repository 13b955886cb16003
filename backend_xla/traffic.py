"""The bytes that an executable sends between devices, read from its compiled HLO."""

import functools
import math
import re

import jax

_HEADER = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*)")
_SHAPE = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLEES = re.compile(r"\b(?:body|calls|to_apply|\w+_computations?)=(\{[^}]*\}|%[^\s,]+)")
_TRIPS = re.compile(r"known_trip_count\W+n\W+(\d+)")
_NAME = re.compile(r"%([^\s,)}]+)")
# How often a ring passes the whole array by each device.
_PASSES = {
    "all-reduce": 2,
    "all-gather": 1,
    "reduce-scatter": 1,
    "all-to-all": 1,
    "collective-permute": 1,
}


def bytes_communicated(executable: jax.stages.Compiled) -> int:
    """For one device, on a large ring. A loop of unknown length counts once."""
    computations: dict[str, list[re.Match[str]]] = {}
    name = entry = ""
    for line in (executable.as_text() or "").splitlines():
        if header := _HEADER.match(line):
            computations[name := header[2]] = []
            entry = name if header[1] else entry
        elif name and (instruction := _INSTRUCTION.match(line)):
            computations[name].append(instruction)

    @functools.cache
    def within(name: str) -> int:
        sizes = {found[1]: _bytes(found[2]) for found in computations[name]}
        total = 0
        for found in computations[name]:
            result, _, opcode, rest = found.groups()
            if opcode == "reduce-scatter":
                total += sum(sizes[operand] for operand in _NAME.findall(rest.partition(")")[0]))
            else:
                total += _PASSES.get(opcode.removesuffix("-done"), 0) * sizes[result]
            callees = _NAME.findall(" ".join(_CALLEES.findall(rest)))
            trips = _TRIPS.search(rest)
            total += max(map(within, callees), default=0) * (int(trips[1]) if trips else 1)
        return total

    return within(entry)


def _bytes(shapes: str) -> int:
    return sum(
        int(bits or 8) * math.prod(int(n) for n in lengths.split(",") if n) // 8
        for bits, lengths in _SHAPE.findall(shapes)
    )
