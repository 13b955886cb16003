"""From a step's graph to XLA executables, and the schedule that launches them."""
