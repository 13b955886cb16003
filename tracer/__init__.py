"""Python to IR: capture, signatures, Parameters, guards and control-flow conversion."""
