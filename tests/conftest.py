"""Settings for every test, made before JAX starts a back end."""

import gc
import os
from importlib.metadata import version

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("ANFGRAD_VERIFY", "1")  # Run the verifier between passes.
os.environ["KERAS_BACKEND"] = "jax"
# Most tests wait for LLVM, which has no say in fusions, buffers or shardings.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "true")
if version("jaxlib").startswith("0.10."):  # Its older code generator takes half the time.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")

import jax
import pytest

from anfgrad.dispatch.sharing import stop_sharing

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture
def optimised_machine_code():
    """For a test that computes a lot, or that must see how fused arithmetic rounds."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(autouse=True, scope="module")
def collector_skips_what_earlier_modules_left():
    """JAX's caches grow to millions of objects, and each full collection would walk them all."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def each_test_compiles_for_itself():
    stop_sharing()
