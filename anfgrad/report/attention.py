"""The report's section on attention: what was fused, by which kernel, and why the rest was not."""

import dataclasses
import math

from anfgrad.compiler.program import Program
from anfgrad.ir.attention import Attention, masks
from anfgrad.ir.attention.tiling import tiling
from anfgrad.ir.source import where
from anfgrad.ir.target import Target
from anfgrad.passes.attention import Found
from anfgrad.report.sections import Line, Row, Section

_KERNELS = {"cudnn": "cuDNN"}


def attention(program: Program) -> Section:
    """Layers that share a line and an outcome share a row."""
    every = (node.op for graph in program.graph.walk() for node in graph.nodes)
    planned = {
        dataclasses.replace(op, chunk_bytes=math.inf): op
        for op in every
        if isinstance(op, Attention)
    }
    found, target = program.optimised.attentions, program.costs.target
    outcomes = (Row((_outcome(x, planned, target),), Line.at(where(x.source))) for x in found)
    return Section("Attention", "", list(dict.fromkeys(outcomes)), "<", 6, is_prose=True)


def _outcome(found: Found, planned: dict[Attention, Attention], target: Target) -> str:
    _, op, kernel, reason = found
    if op is None:
        return f"not fused: {reason}"
    if kernel:
        name = _KERNELS.get(kernel.implementation, kernel.implementation)
        return f"fused by {name}, {kernel.skipped_share(op.shape[-1]):.0%} of blocks skipped"
    tiled = tiling(planned.get(op, op), target)
    text = "fused blockwise in {} x {} tiles".format(*tiled.tile[-2:])
    text += f", {1 - tiled.share:.0%} of blocks skipped"
    if not tiled.bands and masks.reads_a_mask(op):
        text += ", subject to its mask's data"
    if any(min(x.shape[-2:]) > 1 for x in op.operands[3:]):
        text += ", with a mask or a bias that is read whole"
    return text + (f" ({reason})" if reason else "")
