"""Memory over a step's schedule, as inline SVG: stacked parts against estimated time."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from anfgrad.compiler.budget import show_bytes
from anfgrad.report.timeline import KINDS, Moment

_WIDTH, _HEIGHT = 880, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 10, 28, 26


class Panel(NamedTuple):
    title: str
    moments: Sequence[Moment]

    @property
    def peak(self) -> int:
        return max(moment.by_kind.total() for moment in self.moments)

    @property
    def seconds(self) -> float:
        return sum(moment.seconds for moment in self.moments)


def chart(panels: Sequence[Panel], budget: int | None) -> str:
    """The panels stand side by side on the same scales. It holds none of the user's text."""
    peak = max(panel.peak for panel in panels)
    top = 1.08 * max(peak, budget if budget and budget <= 2 * peak else 1)
    width = _WIDTH // len(panels)
    longest = max(panel.seconds for panel in panels)
    figures = "".join(
        f'<svg viewBox="0 0 {width} {_HEIGHT}" role="img" aria-label="Memory: {panel.title}">'
        f"{''.join(_shapes(panel, width, top, longest, budget))}</svg>"
        for panel in panels
    )
    used = {kind for panel in panels for moment in panel.moments for kind in moment.by_kind}
    legend = "".join(f"<li>{swatch(kind)}{kind}</li>" for kind in KINDS if kind in used)
    return f'<div class="panels">{figures}</div><ul class="legend">{legend}</ul>'


def swatch(kind: str) -> str:
    return f'<i class="kind{KINDS.index(kind)}"></i>'


def _shapes(
    panel: Panel, width: int, top: float, longest: float, budget: int | None
) -> Iterator[str]:
    def y(size: float) -> float:
        return round(_HEIGHT - _BOTTOM - (_HEIGHT - _TOP - _BOTTOM) * size / top, 1)

    right = width - _RIGHT
    yield f'<text class="title" x="{_LEFT}" y="15">{panel.title}: {show_bytes(panel.peak)}</text>'
    for tick in range(0, math.ceil(top), 2 ** max(0, math.ceil(math.log2(top / 8)))):
        yield f'<path class="grid" d="M{_LEFT} {y(tick)}H{right}"/>'
        label = show_bytes(tick).replace(".0 ", " ")
        yield f'<text x="{_LEFT - 8}" y="{y(tick) + 4}" text-anchor="end">{label}</text>'
    yield f'<text x="{_LEFT}" y="{_HEIGHT - 7}">estimated time \N{RIGHTWARDS ARROW}</text>'

    columns = max(1, round((right - _LEFT) * (panel.seconds / longest if longest else 1)))
    stacks = np.cumsum([[m.by_kind[kind] for kind in KINDS] for m in _columns(panel, columns)], 1)
    for index in reversed(range(len(KINDS))):
        heights = [y(size) for size in stacks[:, index].tolist()]
        steps = "".join(
            f"H{_LEFT + x}V{height}"
            for x, height in enumerate(heights)
            if not x or height != heights[x - 1]
        )
        if (stacks[:, index] > (stacks[:, index - 1] if index else 0)).any():
            outline = f"M{_LEFT} {y(0)}{steps}H{_LEFT + columns}V{y(0)}Z"
            yield f'<path class="kind{index}" d="{outline}"><title>{KINDS[index]}</title></path>'
    if budget and budget <= top:
        level = y(budget)
        yield f'<path class="budget" d="M{_LEFT} {level}H{right}"/>'
        yield f'<text class="budget" x="{right}" y="{level - 6}" text-anchor="end">budget</text>'


def _columns(panel: Panel, count: int) -> list[Moment]:
    """The fullest moment in each column, so that no peak is lost."""
    moments = panel.moments
    ends = np.cumsum([moment.seconds if panel.seconds else 1 for moment in moments])
    edges = np.searchsorted(ends, np.linspace(0, ends[-1], count + 1)[1:-1]).tolist()
    return [
        max(moments[first : last + 1], key=lambda moment: moment.by_kind.total())
        for first, last in zip([0, *edges], [*edges, len(moments) - 1], strict=True)
    ]
