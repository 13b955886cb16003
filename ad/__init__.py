"""Reverse mode: K graphs for every kind of node, and the expansion of `J`."""
