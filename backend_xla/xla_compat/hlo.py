"""Reads the text of a compiled executable's HLO."""

import math
import re
from typing import NamedTuple

import jax

ENTRY = ""  # The key of the entry computation.

_HEADER = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*)")
_SHAPE = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLEES = re.compile(r"\b(?:body|calls|to_apply|\w+_computations?)=(\{[^}]*\}|%[^\s,]+)")
_TRIPS = re.compile(r"known_trip_count\W+n\W+(\d+)")
_NAME = re.compile(r"%([^\s,)}]+)")


class Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    rest: str  # From its first operand on.

    @property
    def operands(self) -> list[str]:
        return _NAME.findall(self.rest.partition(")")[0])

    @property
    def callees(self) -> list[str]:
        """A fusion's or a loop's body, or a conditional's branches."""
        return _NAME.findall(" ".join(_CALLEES.findall(self.rest)))

    @property
    def trips(self) -> int:
        """A loop of unknown length counts once."""
        found = _TRIPS.search(self.rest)
        return int(found[1]) if found else 1


def computations(executable: jax.stages.Compiled) -> dict[str, list[Instruction]]:
    found: dict[str, list[Instruction]] = {}
    body: list[Instruction] = []
    for line in (executable.as_text() or "").splitlines():
        if header := _HEADER.match(line):
            body = found[ENTRY if header[1] else header[2]] = []
        elif instruction := _INSTRUCTION.match(line):
            body.append(Instruction(*instruction.groups()))
    return found


def shape_bytes(shape: str) -> int:
    return sum(
        int(bits or 8) * math.prod(int(n) for n in lengths.split(",") if n) // 8
        for bits, lengths in _SHAPE.findall(shape)
    )
