"""The report's sections on a batch that is split, and on what is offloaded."""

from collections import Counter
from collections.abc import Sequence

from anfgrad.compiler.budget import show_bytes
from anfgrad.compiler.program import Program
from anfgrad.ir.source import where
from anfgrad.report.residuals import Residuals
from anfgrad.report.sections import Line, Row, Section
from anfgrad.report.timeline import ACTIVATIONS, KINDS, TEMPORARIES, kinds_of


def microbatches(program: Program) -> Section:
    counts = Counter((split.window, where(split.source)) for split in program.optimised.splits)
    rows = []
    for ((groups, length, size), line), count in counts.most_common():
        slices = f"{-(-length // size)} slices of {groups * size} out of {groups * length}"
        rows.append(Row((slices, f"in {count} loops" if count > 1 else ""), Line.at(line)))
    return Section("Microbatches", "by the line that each loop starts at", rows, "<<", 2)


def offloaded(program: Program, roles: Sequence[str], residuals: Residuals) -> Section:
    schedule, transfers = program.schedule, program.transfers
    summary, sizes = f"the host holds up to {show_bytes(schedule.host_bytes)}", Counter[str]()
    if transfers:
        kind_of, results = kinds_of(program, roles, residuals), set(schedule.graph.outputs)
        for x in {gap.value for gap in transfers.gaps}:
            if x in transfers.arriving or x not in results or not transfers.arriving:
                sizes[kind_of.get(x, TEMPORARIES)] += transfers.usage.size[x]
        sent, fetched = map(show_bytes, transfers.moved_bytes())
        summary += (
            f". Each step sends it {sent} and fetches {fetched}, and waits an estimated "
            f"{1000 * transfers.exposed_seconds():,.1f} ms for that"
        )
    elif schedule.host_bytes:  # Those that a checkpoint's policy sends.
        sizes[ACTIVATIONS] = schedule.host_bytes
    rows = [Row((kind, show_bytes(sizes[kind]))) for kind in KINDS if sizes[kind]]
    return Section("Offloaded", summary, rows, "<>", len(KINDS))
