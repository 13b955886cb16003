"""Python to IR: capture, signatures, Parameters and control-flow conversion."""
