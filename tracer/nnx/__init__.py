"""Flax NNX objects as arguments and results."""
