"""Writes out the trips of a loop of launches, so that values can be offloaded within each."""

import dataclasses
from collections.abc import Iterator, Sequence

from anfgrad.backend_xla.partition import Part
from anfgrad.ir.graph import Atom, Var
from anfgrad.ir.types import TOKEN

# A shorter body is about one layer, which needs all of its values anyway.
_FEWEST_PARTS = 8
_MOST_LAUNCHES = 4096


def written_out(parts: Sequence[Part]) -> list[Part]:
    """The trips share their executables as before."""
    found: list[Part] = []
    for part in parts:
        body = part.body and written_out(part.body.parts)
        if body and part.body and _FEWEST_PARTS <= len(body) <= _MOST_LAUNCHES / part.body.trips:
            found += _trips(part, body)
        else:
            found.append(part)
    return found


def _trips(loop: Part, body: Sequence[Part]) -> Iterator[Part]:
    assert loop.body is not None
    step, trips, inputs = loop.body.step, loop.body.trips, list(loop.inputs)
    params, results = (
        [x for x in atoms if x.type is not TOKEN] for atoms in (step.params, step.outputs)
    )
    for trip in range(trips):
        new = {v: Var(v.type) for part in body for v in part.outputs}
        if trip == trips - 1:
            new |= {y: v for y, v in zip(results, loop.outputs, strict=True) if isinstance(y, Var)}
        value: dict[Atom, Atom] = {**dict(zip(params, inputs, strict=True)), **new}  # type: ignore[dict-item]
        for part in body:
            operands = tuple(value.get(x, x) for x in part.inputs)
            yield dataclasses.replace(
                part, inputs=operands, outputs=tuple(new[v] for v in part.outputs)
            )
        inputs[: len(results)] = [value[y] for y in results]
