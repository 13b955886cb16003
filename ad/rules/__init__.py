"""Our own derivative rules, one file for each family. Importing a family registers it."""

from anfgrad.ad.rules.registry import RULES, Rule

__all__ = ["RULES", "Rule"]
