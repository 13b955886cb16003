"""What a function's bytecode says that it takes from outside."""

import dis
from types import CodeType
from typing import NamedTuple

from anfgrad.tracer.control_flow.source import nested_code


class Names(NamedTuple):
    outer: frozenset[str]  # Its globals, builtins and closure variables.
    rebound: frozenset[str]
    attributes: frozenset[str]  # Those that it reads and never writes.
    strings: tuple[str, ...]
    stores_items: bool


def names_of(code: CodeType) -> Names:
    instructions = [one for part in nested_code(code) for one in dis.get_instructions(part)]

    def used_by(*operations: str) -> frozenset[str]:
        return frozenset(one.argval for one in instructions if one.opname in operations)

    constants = (one.argval for one in instructions if one.opname == "LOAD_CONST")
    return Names(
        used_by("LOAD_GLOBAL", "STORE_GLOBAL").union(code.co_freevars) - {"__class__"},
        used_by("STORE_GLOBAL", "STORE_DEREF"),
        used_by("LOAD_ATTR", "LOAD_METHOD") - used_by("STORE_ATTR"),
        tuple(constant for constant in constants if isinstance(constant, str)),
        any(one.opname == "STORE_SUBSCR" for one in instructions),
    )
