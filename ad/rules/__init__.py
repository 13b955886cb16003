"""Our own derivative rules, one file for each family. Importing a family registers it."""

from anfgrad.ad.rules import (
    arithmetic,
    casts,
    convolution,
    dot,
    indexing,
    pooling,
    reductions,
    selection,
    shapes,
    transcendental,
)
from anfgrad.ad.rules.registry import RULES, Rule

__all__ = [
    "RULES",
    "Rule",
    "arithmetic",
    "casts",
    "convolution",
    "dot",
    "indexing",
    "pooling",
    "reductions",
    "selection",
    "shapes",
    "transcendental",
]
