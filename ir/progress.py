"""One line on a terminal that says what a long compilation is doing."""

import contextlib
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

QUIET_SECONDS = 2.0
_REDRAW_SECONDS = 0.5
_ERASE = "\r\x1b[K"


class _Line(threading.Thread):
    """It has its own thread, since XLA gives no sign of life while it compiles."""

    def __init__(self, name: str, terminal: TextIO) -> None:
        super().__init__(name=name, daemon=True)
        self.text, self.finished, self._terminal = "", threading.Event(), terminal

    def run(self) -> None:
        start = time.monotonic()
        if self.finished.wait(QUIET_SECONDS):
            return
        while not self.finished.is_set():
            line = f"anfgrad: compiling {self.name}, {time.monotonic() - start:.0f} s: {self.text}"
            self._write(_ERASE + line[: shutil.get_terminal_size().columns - 1])
            self.finished.wait(_REDRAW_SECONDS)
        self._write(_ERASE)

    def _write(self, text: str) -> None:
        print(text, end="", file=self._terminal, flush=True)


class _Active(threading.local):
    line: _Line | None = None


_active = _Active()


@contextlib.contextmanager
def compiling(name: str) -> Iterator[None]:
    """Show this thread's notes, if stderr is a terminal and the block is slow."""
    if _active.line or not (sys.stderr and sys.stderr.isatty()):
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
