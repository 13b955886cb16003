"""For each primitive, array code that gives its real results from padded operands."""

from anfgrad.passes.masking.rules import draws, indexing, moves, reductions, windows
from anfgrad.passes.masking.rules.registry import RULES, by_flows, flows_of

__all__ = ["RULES", "by_flows", "draws", "flows_of", "indexing", "moves", "reductions", "windows"]
