"""The report as one screen of text."""

import textwrap
from collections.abc import Iterator, Sequence

from anfgrad.report.sections import Section

_WIDTH = 100
_WIDEST_CELL = 40


def screen(headline: str, groups: Sequence[Sequence[Section]]) -> str:
    blocks = ["\n".join(line for section in group for line in _lines(section)) for group in groups]
    return "\n\n".join([_printable(headline), *blocks])


def _lines(section: Section) -> Iterator[str]:
    every = section.brief or section.rows
    rows = every[: section.on_screen]
    title = section.title
    if 0 < len(rows) < len(every):
        title += f" (first {len(rows)} of {len(every)})"
    title += f": {section.summary}{section.digest}" if section.summary else ""
    wrapped = textwrap.wrap(title, _WIDTH, subsequent_indent="  ", max_lines=3, placeholder=" ...")
    yield from map(_printable, wrapped)
    if section.is_prose:
        for row in rows:
            sentence = _printable(f"{row.line or 'a library'}: {' '.join(row.cells)}")
            yield from textwrap.wrap(
                sentence, _WIDTH, initial_indent="  ", subsequent_indent=" " * 4
            )
        return
    # Where source text follows, a long name must leave room for it.
    widest = _WIDEST_CELL if any(row.line for row in rows) else _WIDTH
    table = [
        [*(_clipped(cell, widest) for cell in row.cells), _printable(str(row.line or ""))]
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row, cells in zip(rows, table, strict=True):
        padded = [f"{cell:{a}{w}}" for cell, a, w in zip(cells, section.align + "<", widths)]
        code = row.line.code.strip() if row.line else ""
        yield _clipped("  ".join(["", *padded, code]).rstrip(), _WIDTH)


def _clipped(text: str, width: int) -> str:
    return _printable(text if len(text) <= width else text[: width - 3] + "...")


def _printable(text: str) -> str:
    """A name may hold a line break, or a sequence that would drive the terminal."""
    return "".join(c if c.isprintable() else " " for c in text)
