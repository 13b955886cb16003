"""Questions about a graph: its cost, its memory, its phases, and how its axes flow."""
