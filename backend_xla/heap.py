"""What glibc does with a CPU step's freed buffers.

With no budget it should keep them: to page them in again at each launch can take a quarter of the
step. Under a budget it must hand them back, or it may serve the next launch from somewhere else.
"""

import ctypes
import mmap
import os
import sys
from collections.abc import Sequence

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
# Less than this is not worth the page faults.
_SLACK_BYTES = 2**22
# From glibc's malloc.h.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
# A thread's arena is made of heaps of this size, and gives one back unless the pad is as large.
_HEAP_BYTES = 2**26
_kept_bytes = 0


def keep(size: int) -> None:
    """Let the process reuse this many freed bytes. With 0, it is as glibc would have it."""
    global _kept_bytes
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    size = min(max(size, _kept_bytes), 2**31 - 1) if size else 0
    if _LIBC and hasattr(_LIBC, "malloc_trim") and not is_tuned and size != _kept_bytes:
        _LIBC.mallopt(_TRIM_THRESHOLD, max(size, _HEAP_BYTES))
        _LIBC.mallopt(_TOP_PAD, _HEAP_BYTES if size else 2**17)
        _LIBC.mallopt(_MMAP_THRESHOLD, _HEAP_BYTES if size else _HEAP_BYTES // 2)
        _kept_bytes = size


def bytes_worth_keeping(working_bytes: int) -> int | None:
    return 2 * working_bytes if working_bytes > 4 * _SLACK_BYTES else None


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


def allowed_growth(peaks: Sequence[int], entering: Sequence[int], limit: float) -> list[float]:
    """How far resident memory may have grown since the call began, before each launch.

    Threads do not reuse each other's freed blocks, so more may lie idle than can be foreseen.
    """
    if not _LIBC or max(peaks) - entering[0] <= 4 * _SLACK_BYTES:
        return []
    return [limit + _SLACK_BYTES - peak + live - entering[0] for peak, live in zip(peaks, entering)]


def resident_bytes() -> int:
    with open("/proc/self/statm", "rb") as file:
        return int(file.read().split()[1]) * mmap.PAGESIZE


def trim() -> None:
    if _LIBC and hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
