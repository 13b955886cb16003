"""Rewrites for XLA's sake, which change no value. `compiler/pipeline.py` lists them."""
