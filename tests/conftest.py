"""Settings for every test, made before JAX starts a back end."""

import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["ANFGRAD_VERIFY"] = "1"  # Run the verifier between passes.

import jax

jax.config.update("jax_num_cpu_devices", 8)
