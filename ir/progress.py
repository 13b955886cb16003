"""One line on a terminal or in a notebook that says what a long compilation is doing."""

import contextlib
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

QUIET_SECONDS = 2.0
_REDRAW_SECONDS = 0.5


class _Line(threading.Thread):
    """It has its own thread, since XLA gives no sign of life while it compiles."""

    def __init__(self, name: str, terminal: TextIO) -> None:
        super().__init__(name=name, daemon=True)
        self.text, self.finished, self._terminal = "", threading.Event(), terminal

    def run(self) -> None:
        start, width = time.monotonic(), shutil.get_terminal_size().columns - 1
        if self.finished.wait(QUIET_SECONDS):
            return
        while not self.finished.is_set():
            line = f"anfgrad: compiling {self.name}, {time.monotonic() - start:.0f} s: {self.text}"
            self._draw(line[:width].ljust(width))
            self.finished.wait(_REDRAW_SECONDS)
        self._draw(" " * width + "\r")

    def _draw(self, text: str) -> None:
        """Spaces erase the line before, since a notebook has no escape sequence for that."""
        print("\r" + text, end="", file=self._terminal, flush=True)


class _Active(threading.local):
    line: _Line | None = None


_active = _Active()


def _is_watched(stream: TextIO) -> bool:
    """A notebook's stream is no terminal. Jupyter's and Colab's are both ipykernel's."""
    return stream.isatty() or any(
        c.__module__.startswith("ipykernel") for c in type(stream).__mro__
    )


@contextlib.contextmanager
def compiling(name: str) -> Iterator[None]:
    """Show this thread's notes, if someone is watching stderr and the block is slow."""
    if _active.line or not (sys.stderr and _is_watched(sys.stderr)):
        yield
        return
    line = _active.line = _Line(name, sys.stderr)
    line.start()
    try:
        yield
    finally:
        _active.line = None
        line.finished.set()
        line.join()


def note(text: str) -> None:
    """Say what the compilation on this thread is doing now."""
    if _active.line:
        _active.line.text = text
