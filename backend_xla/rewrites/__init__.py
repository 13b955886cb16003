"""Rewrites for XLA's sake, which change no value. `compiler/partitioning.py` lists them."""
