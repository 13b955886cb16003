"""From a program to results: placing arguments, guarding donations, and writing state."""

from anfgrad.runtime import eager  # It registers how our nodes run outside any trace.

__all__ = ["eager"]
