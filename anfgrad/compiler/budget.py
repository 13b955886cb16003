"""Reading and writing amounts of memory."""

import math
import numbers
import re
from typing import Literal, TypeAlias

Budget: TypeAlias = int | Literal["min"] | None

_AMOUNT = re.compile(
    r"(?P<number>(\d{1,3}(,\d{3})+|\d[\d_]*)(\.\d*)?(e\+?\d+)?|\.\d+)\s*"
    r"((?P<prefix>[kmgt])(?P<binary>i)?)?(b|bytes?)?"
)


def read_budget(given: object) -> Budget:
    """Bytes, from a number or from text such as "1.5GiB" or "800 MB"."""
    if given is None:
        return None
    amount = math.nan
    if isinstance(given, str):
        text = given.strip().lower()
        if text == "min":
            return "min"
        if found := _AMOUNT.fullmatch(text):
            power = " kmgt".index(found["prefix"] or " ")
            number = float(re.sub("[,_]", "", found["number"]))
            amount = number * (1024 if found["binary"] else 1000) ** power
    elif isinstance(given, numbers.Real) and not isinstance(given, bool):
        amount = float(given)
    if not 1 <= amount < math.inf:
        raise ValueError(
            f"memory_budget={given!r} is not a positive amount of memory. Give a number of bytes "
            'such as 2e9, text such as "1.5GiB" or "800 MB", "min", or None for no budget.'
        )
    return int(amount)


def show_bytes(amount: float) -> str:
    power = min(4, max(0, int(math.log2(max(abs(amount), 1)) // 10)))
    return f"{amount / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{amount:.0f} B"
