"""Keeps Python's full garbage collections out of the way of tracing and the passes."""

import contextlib
import gc
from collections.abc import Iterator

# A full collection waits for this many middle ones: tens of millions of new objects.
_PATIENT = 5000


@contextlib.contextmanager
def fewer_full_collections() -> Iterator[None]:
    """Graphs hold no cycles, yet searching them would take a quarter of the passes' time.

    The collector stays on, and goes on freeing every thread's short-lived cycles.
    """
    young, middle, full = gc.get_threshold()
    if full >= _PATIENT:  # Another compilation has set it, and will set it back.
        yield
        return
    gc.set_threshold(young, middle, _PATIENT)
    try:
        yield
    finally:
        gc.set_threshold(*gc.get_threshold()[:2], full)
