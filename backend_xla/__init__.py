"""IR to kernel graphs to XLA executables, and the runtime that calls them."""
