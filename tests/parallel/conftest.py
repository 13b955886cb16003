import jax
import pytest


@pytest.fixture(autouse=True)
def unoptimised_machine_code():
    """These tests mostly wait for LLVM, which has no say in shardings, collectives or buffers."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
