"""From a trace to a program: the search under a budget, and the strategy on a mesh."""
