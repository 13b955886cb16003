"""The report's sections on the axes that vary, and on what is masked."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from anfgrad.ir.lengths import UnmaskableError
from anfgrad.ir.source import where
from anfgrad.passes.masking import Mask
from anfgrad.report.sections import Line, Row, Section

_LINES_ON_SCREEN = 6
_NAMES = {"dot_general": "matmul", "conv_general_dilated": "conv", "broadcast_in_dim": "broadcast"}


class Axis(NamedTuple):
    name: str
    length: int
    least: int  # The program serves every length from this one to its size.
    size: int


class Varying(NamedTuple):
    axes: Sequence[Axis] = ()
    masks: Sequence[Mask] = ()
    refusal: UnmaskableError | None = None  # Why the shapes are exact, if they are.


def varying_axes(varying: Varying | None) -> list[Section]:
    if varying is None:
        return []
    if refusal := varying.refusal:
        row = Row((refusal.cause,), Line.at(refusal.where))
        return [Section("Axes that vary", "compiled for these exact shapes", [row], "<", 1)]
    axes = [
        Row((x.name, f"length {x.length}", f"padded to {x.size}", f"serves {x.least} to {x.size}"))
        for x in varying.axes
    ]
    by_line = defaultdict[str | None, dict[str, None]](dict)
    for name, source in varying.masks:
        by_line[where(source)][_NAMES.get(name, name.removeprefix("reduce_"))] = None
    masks = [Row((", ".join(names),), Line.at(line)) for line, names in by_line.items()]
    return [
        Section("Axes that vary", "", axes, "<<<<", len(axes)),
        Section(
            "Masked", "so that padding changes no value or gradient", masks, "<", _LINES_ON_SCREEN
        ),
    ]
