"""Where in the user's code a node came from."""

import functools
import os
import sys
import sysconfig
from collections.abc import Iterable
from typing import TypeAlias

from jax.extend import source_info_util

Source: TypeAlias = source_info_util.SourceInfo | None

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
# fmt: off
LIBRARIES = frozenset([
    "anfgrad", "chex", "diffrax", "einops", "equinox", "flax", "jax", "jaxlib", "jaxtyping",
    "lineax", "ml_dtypes", "numpy", "optax", "optimistix", "orbax", "scipy",
    # These never compute with tracers.
    "IPython", "_pytest", "absl", "beartype", "matplotlib", "pandas", "pytest", "torch", "tqdm",
    "treescope", "typeguard", "typing_extensions",
])
# fmt: on

source_info_util.register_exclusion(_OUR_FOLDER)


@functools.lru_cache(maxsize=4096)
def is_users_file(path: str) -> bool:
    if path.startswith((_OUR_FOLDER, "<frozen", "<string>")):
        return False
    folders = path.split(os.sep)
    for installed in ("site-packages", "dist-packages"):
        if installed in folders:
            return folders[folders.index(installed) + 1] not in LIBRARIES
    return not path.startswith(sysconfig.get_path("stdlib"))


def _first_users_line(frames: Iterable[tuple[str, int]]) -> str | None:
    return next((f"{path}:{line}" for path, line in frames if is_users_file(path)), None)


def where(source: Source) -> str | None:
    """The user's `file:line` that is nearest to the traced operation."""
    if source is None or source.traceback is None:
        return None
    traceback = source.traceback
    return _first_users_line(
        (code.co_filename, traceback.code_addr2line(code, offset))
        for code, offset in zip(*traceback.raw_frames(), strict=True)
        if is_users_file(code.co_filename)
    )


def here() -> str | None:
    """The user's line that is running now."""
    frames, frame = [], sys._getframe(1)
    while frame.f_back is not None:
        frame = frame.f_back
        frames.append((frame.f_code.co_filename, frame.f_lineno))
    return _first_users_line(frames)


def brief(source: Source) -> str:
    return os.path.basename(where(source) or "")
