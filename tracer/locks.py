"""Keeps threads from losing each other's updates of Parameters and NNX objects.

`STATE_LOCK` stops every thread, so it is held only to read, to write or to launch. An update that
may trace or compile between its read and its write holds a `Claim`, which stops only the threads
that use the same objects.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

STATE_LOCK = threading.RLock()

# In order of arrival, so that a thread in a loop cannot starve another.
_claims: dict[Claim, None] = {}


def run_exclusively(objects: Sequence[object], fn: Callable[..., T], *args: object) -> T:
    """Call `fn` with `STATE_LOCK` held, once no other thread has a claim on any of the objects."""
    with STATE_LOCK:
        if not _claims or _are_all_of_this_thread():
            return fn(*args)
    with Claim(lambda: objects), STATE_LOCK:
        return fn(*args)


def _are_all_of_this_thread() -> bool:
    return {claim.thread for claim in list(_claims)} <= {threading.get_ident()}


class Claim:
    """Within the `with` block, no other thread updates the objects. A thread may nest claims.

    `find` gives the objects, with `STATE_LOCK` held. It is called again after each wait, because
    the step that was waited for may have changed which objects a module holds.
    """

    __slots__ = ("_ended", "_find", "_is_granted", "_objects", "thread")

    def __init__(self, find: Callable[[], Sequence[object]]) -> None:
        self._objects: Sequence[object] = ()
        self.thread = threading.get_ident()
        self._find, self._is_granted = find, False
        self._ended = threading.Lock()  # Held until the claim ends. It is quicker than an Event.

    def __enter__(self) -> Sequence[object]:
        self._ended.acquire()
        try:
            while True:
                with STATE_LOCK:
                    _claims[self] = None
                    self._objects = self._find()
                    blocker = self._blocker() if len(_claims) > 1 else None
                    if blocker is None:
                        self._is_granted = True
                        return self._objects
                with blocker._ended:
                    pass
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        # Without `STATE_LOCK`: Ctrl-C during a wait for it would leave the claim held for ever.
        _claims.pop(self, None)
        self._ended.release()

    def _overlaps(self, other: Claim) -> bool:
        return not set(map(id, self._objects)).isdisjoint(map(id, other._objects))

    def _blocker(self) -> Claim | None:
        """Another thread's claim on one of the objects, which is granted or came first.

        A nested claim counts as arriving with its thread's first, which later ones may wait for.
        """
        came_first = True
        for other in list(_claims):
            if other.thread == self.thread:
                came_first = False
            elif (came_first or other._is_granted) and self._overlaps(other):
                return other
        return None
