"""Benchmarks of anfgrad beside JAX and PyTorch. Run them from the root of the checkout."""
