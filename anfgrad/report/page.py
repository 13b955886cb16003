"""The report as one offline page. It runs no script, and all of the user's text is escaped."""

import itertools
import linecache
from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape
from importlib import resources

from anfgrad.compiler.stages import Stage
from anfgrad.ir.printer import listing
from anfgrad.ir.source import where
from anfgrad.report.chart import swatch
from anfgrad.report.sections import Line, Section
from anfgrad.report.timeline import KINDS

_MOST_ROWS = 200
_FOLDED_AFTER = 12
_CONTEXT = 2  # Lines of source on each side of one that is linked.


def document(
    headline: str,
    chart: str,
    sections: Sequence[Section],
    stages: Sequence[Stage],
    ir_lines: int,
    *,
    in_frame: bool,
) -> str:
    sources = _Sources()
    tables = "".join(_section(section, sources) for section in sections)
    listings = "".join(_stages(stages, ir_lines, sources))
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    # Without a base, a frame's links to its own anchors would load the notebook into it.
    base = '<base href="about:srcdoc">' if in_frame else ""
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">{base}
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{escape(headline)}</title><style>{style}</style></head>
<body><main><h1>{escape(headline)}</h1>
<section><h2>Memory over the schedule</h2>{chart}</section>
{tables}
<section><h2>IR after each stage</h2>{listings}</section></main>
<aside>{"".join(sources.excerpts())}</aside></body></html>
"""


def framed(page: str) -> str:
    """For a notebook, whose own styles and the page's must not meet."""
    style = "width: 100%; height: 720px; border: 0"
    return (
        f'<iframe title="anfgrad report" sandbox style="{style}" srcdoc="{escape(page)}"></iframe>'
    )


class _Sources:
    """Makes links to the user's lines, and then the excerpts that they lead to."""

    def __init__(self) -> None:
        self._linked: dict[str, set[int]] = defaultdict(set)

    def link(self, line: Line) -> str:
        self._linked[line.path].add(line.number)
        file = list(self._linked).index(line.path)
        return f'<a href="#f{file}-{line.number}">{escape(str(line))}</a>'

    def excerpts(self) -> Iterator[str]:
        for file, (path, linked) in enumerate(self._linked.items()):
            near = {n + step for n in linked for step in range(-_CONTEXT, _CONTEXT + 1)}
            shown = linked | {n for n in near if linecache.getline(path, n)}
            yield f"<h2>{escape(path)}</h2><pre>"
            for n in sorted(shown):
                kinds = ["linked" * (n in linked), "gap" * (n - 1 not in shown)]
                code = Line(path, n).code.expandtabs(4)
                style = f"--indent: {len(code) - len(code.lstrip())}ch"
                yield f'<span id="f{file}-{n}" class="{" ".join(kinds).strip()}" style="{style}">'
                yield f"<b>{n}</b>{escape(code)}</span>"
            yield "</pre>"


def _section(section: Section, sources: _Sources) -> str:
    rows = []
    for cells, line in section.rows[:_MOST_ROWS]:
        html = [
            f"<td{' class=number' * (align == '>')}>"
            f"{swatch(cell) if cell in KINDS and not column else ''}{escape(cell)}</td>"
            for column, (cell, align) in enumerate(zip(cells, section.align, strict=True))
        ]
        link, code = (sources.link(line), escape(line.code.strip())) if line else ("", "")
        rows.append(f'<tr>{"".join(html)}<td>{link}</td><td class="code">{code}</td></tr>')
    body = f"<table>{''.join(rows[:_FOLDED_AFTER])}</table>" if rows else ""
    if rest := rows[_FOLDED_AFTER:]:
        count = len(section.rows) - _FOLDED_AFTER
        label = f"{count} more" if count == len(rest) else f"{len(rest)} of {count} more"
        body += f"<details><summary>{label}</summary><table>{''.join(rest)}</table></details>"
    summary = f" <small>{escape(section.summary)}</small>" if section.summary else ""
    return f"<section><h2>{escape(section.title)}{summary}</h2>{body}</section>\n"


def _stages(stages: Sequence[Stage], most: int, sources: _Sources) -> Iterator[str]:
    """One listing for each run of a group's passes."""
    previous = None
    for group, run in itertools.groupby(stages, lambda stage: stage.name.partition(".")[0]):
        passes = list(run)
        graph, seconds = passes[-1].graph, sum(stage.seconds for stage in passes)
        note = f"{graph.node_count:,} nodes, {seconds:.2f} s" + ", unchanged" * (graph is previous)
        yield f'<details class="stage"><summary>{escape(group)} <small>{note}</small></summary>'
        if graph is previous:
            yield "<p>The same graph as above.</p></details>\n"
            continue
        previous, statements = graph, listing(graph)
        yield "<pre>"
        for text, source in itertools.islice(statements, most):
            line = Line.at(where(source))
            yield f"<span><b>{sources.link(line) if line else ''}</b>{escape(text)}</span>"
        yield "</pre>"
        if next(statements, None):
            yield f"<p>The first {most:,} lines. <code>report.ir(stage)</code> gives them all.</p>"
        yield "</details>\n"
