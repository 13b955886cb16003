"""A training-step compiler for jax.numpy, Flax, Equinox and optax code."""
