"""Runs a function whose lengths vary, with poison for padding, against unpadded JAX."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from anfgrad.dispatch import padder
from anfgrad.runtime.resizing import resized


def _with_poison(array, axis, size):
    padded = resized(array, axis, size)
    if not isinstance(array, np.ndarray):
        return padded
    is_float = jnp.issubdtype(array.dtype, jnp.inexact)
    poison = np.nan if is_float else 2
    padded = padded.copy()
    np.moveaxis(padded, axis, 0)[array.shape[axis] :] = poison
    return padded


@contextlib.contextmanager
def poisoned():
    """NumPy arguments are padded with NaN, or with an integer that is a valid index."""
    with mock.patch.object(padder, "resized", _with_poison):
        yield


def is_masked(step, *args):
    return step.explain(*args).varying.refusal is None


def assert_same(found, expected, tolerance=2e-4):
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        ours, theirs = (np.asarray(x).astype(np.complex128) for x in (ours, theirs))
        scale = max(1.0, np.abs(theirs[np.isfinite(theirs)]).max(initial=0.0))
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)


def check(step, reference, *args, tolerance=2e-4):
    with poisoned():
        found = step(*args)
    assert_same(found, reference(*args), tolerance)
