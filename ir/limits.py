"""The largest program that is compiled. A trace is measured before any work is spent on it."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, NoReturn

from jax.extend.core import ClosedJaxpr, Jaxpr

from anfgrad.ir.carrier import carrier_p
from anfgrad.ir.errors import CompileError
from anfgrad.ir.graph import Graph
from anfgrad.ir.jax_compat import JIT, programs_in
from anfgrad.ir.source import Source, SourceInfo, here, where

MOST_OPERATIONS = 1_000_000
MOST_NESTING = 32  # A level takes over 20 of Python's 1000 frames, to trace or to lower.

FOR_NESTING = (
    "Call the parts one after another, use lax.switch for a long chain of elifs, or write a "
    "recursion as a loop."
)


class _Extent(NamedTuple):
    operations: int
    nesting: int


def check_limits(jaxpr: ClosedJaxpr) -> None:
    """A function counts at each call, as it will when it is inlined, but is measured only once."""
    known: dict[int, _Extent] = {}

    def measure(program: Graph | Jaxpr) -> _Extent:
        if id(program) not in known:
            operations = nesting = 0
            for inner, nests, source in _steps(program):
                operations += 1
                for extent in map(measure, inner):
                    operations += extent.operations
                    nesting = max(nesting, extent.nesting + nests)
                if operations > MOST_OPERATIONS or nesting > MOST_NESTING:
                    _refuse(_Extent(operations, nesting), source)
            known[id(program)] = _Extent(operations, nesting)
        return known[id(program)]

    measure(jaxpr.jaxpr)


def _steps(program: Graph | Jaxpr) -> Iterator[tuple[Iterable[Graph | Jaxpr], bool, Source]]:
    """For each step of a graph or jaxpr: the programs in it, whether they nest, and its source."""
    if isinstance(program, Graph):
        yield from ((node.op.graphs, True, node.source) for node in program.nodes)
        return
    for eqn in program.eqns:
        is_ours = eqn.primitive is carrier_p
        inner = eqn.params["op"].graphs if is_ours else programs_in(eqn.params)
        yield inner, eqn.primitive.name != JIT, SourceInfo(eqn.source_info.traceback)


def _refuse(extent: _Extent, source: Source) -> NoReturn:
    if extent.nesting > MOST_NESTING:
        cause = f"branches, loops, marks and gradients nest more than {MOST_NESTING} deep here."
        raise CompileError(cause, FOR_NESTING, where(source) or here())
    raise CompileError(
        f"the program passes the limit of {MOST_OPERATIONS:,} operations here.",
        "Python's loops unroll: write a long one with lax.scan, or pass its count as an array.",
        where(source) or here(),
    )
