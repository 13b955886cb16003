"""From a program to results: placing arguments, guarding donations, and writing state."""
