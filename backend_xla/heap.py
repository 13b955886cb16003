"""Hands freed buffers back to the system, where they would otherwise break a budget.

glibc keeps freed memory resident, and may then serve the next launch from somewhere else.
"""

import ctypes
import sys
from collections.abc import Sequence

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
# Less than this is not worth the page faults.
_SLACK_BYTES = 2**22


def launches_to_trim_before(
    peaks: Sequence[int], entering: Sequence[int], limit: float
) -> set[int]:
    """`entering` has the bytes that are live before each launch, and `peaks` those during it."""
    chosen: set[int] = set()
    resident = 0
    for i, (peak, live) in enumerate(zip(peaks, entering, strict=True)):
        idle = resident - live
        if idle > _SLACK_BYTES and peak + idle > limit + _SLACK_BYTES:
            chosen.add(i)
            resident = 0
        resident = max(resident, peak)
    return chosen


def trim() -> None:
    if _LIBC and hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
