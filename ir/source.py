"""Where in the user's code a node came from."""

import enum
import functools
import os
import sys
import sysconfig
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from jax.extend import source_info_util

from anfgrad.ir import jax_compat


class Phase(enum.StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"
    RECOMPUTED = "recomputed"


# Array code that is traced again keeps its phase by running under one of these scopes, which
# profiles show too.
_SCOPES = {f"anfgrad_{phase}": phase for phase in (Phase.BACKWARD, Phase.RECOMPUTED)}


class SourceInfo(NamedTuple):
    traceback: jax_compat.Traceback | None = None
    name_stack: source_info_util.NameStack = source_info_util.NameStack()
    phase: Phase = Phase.FORWARD
    is_jax_backward: bool = False

    @classmethod
    def from_jax(cls, info: source_info_util.SourceInfo) -> "SourceInfo":
        if not len(info.name_stack):
            return cls(info.traceback)
        scopes, names = jax_compat.take_scopes(info.name_stack, _SCOPES)
        phase = _SCOPES[scopes[-1]] if scopes else Phase.FORWARD
        return cls(info.traceback, names, phase, jax_compat.is_transposed(names))

    @property
    def jax_name_stack(self) -> source_info_util.NameStack:
        is_forward = self.phase is Phase.FORWARD
        return self.name_stack if is_forward else self.name_stack.extend(f"anfgrad_{self.phase}")


Source: TypeAlias = SourceInfo | None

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
    frames = jax_compat.frames(source.traceback, is_users_file)
    return next((f"{code.co_filename}:{line}" for code, line in frames), None)


def here() -> str | None:
    """The user's line that is running now."""
    frames, frame = [], sys._getframe(1)
    while frame.f_back is not None:
        frame = frame.f_back
        frames.append((frame.f_code.co_filename, frame.f_lineno))
    return _first_users_line(frames)


def brief(source: Source) -> str:
    return os.path.basename(where(source) or "")
