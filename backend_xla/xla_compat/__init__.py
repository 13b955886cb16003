"""All that leans on what XLA does not promise: names, its HLO text, and its description of a GPU.

`tests/backend_xla/test_xla_compat.py` checks these against the XLA that is installed, and
`make gpu-plans` checks the description.
"""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

# On a CPU under JAX 0.10, this pass removes optimization barriers before the last CSE.
BARRIER_EXPANDER = "cse_barrier_expander"
# This one makes a small loop one fused function, and aborts the process if a barrier is in it.
SMALL_LOOP_HOISTING = "small-while-loop-hoisting"
# A custom call that every GPU build can compile, whatever its operands and results.
OPAQUE_CALL = "AllocateBuffer"

_DISABLED = "xla_disable_hlo_passes"


def without_passes(options: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """The option replaces any list in XLA_FLAGS, so that one is merged in."""
    in_flags = re.findall(rf"--{_DISABLED}=(\S+)", os.environ.get("XLA_FLAGS", ""))
    disabled = filter(None, (*names, *in_flags, options.get(_DISABLED)))
    return {**options, _DISABLED: ",".join(disabled)}
