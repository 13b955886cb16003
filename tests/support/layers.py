"""Tiny models and devices on which sharing pays, and ways to look at what was compiled."""

import contextlib
import dataclasses
from collections import Counter
from unittest import mock

import jax
import numpy as np

from anfgrad.backend_xla import build
from anfgrad.backend_xla.device import compiler_options
from anfgrad.backend_xla.targets import H100, target_of
from anfgrad.compiler import search
from anfgrad.dispatch.sharing import stop_sharing
from anfgrad.ir import ops


@contextlib.contextmanager
def _planning_for(target):
    stop_sharing()
    with mock.patch.object(search, "target_of", lambda _: target):
        yield
    stop_sharing()


@contextlib.contextmanager
def device(**traits):
    """Compile as if for a device with these costs."""
    target = dataclasses.replace(target_of(jax.devices()[0]), **traits)
    with _planning_for(target):
        yield target


@contextlib.contextmanager
def accelerator(**traits):
    """Plan as for an H100 with these traits, and run on whatever is here."""
    traits = {"attention_kernel": "xla"} | traits
    target, here = dataclasses.replace(H100, **traits), target_of(jax.devices()[0])
    with (
        _planning_for(target),
        mock.patch.object(build, "compiler_options", lambda _, *a: compiler_options(here, *a)),
    ):
        yield target


def cheap_launches():
    """Even a tiny layer is then worth an executable of its own."""
    return device(launch_seconds=1e-12)


def normal(seed, *shape, dtype=np.float32):
    values = np.random.default_rng(seed).normal(size=shape) / np.sqrt(shape[0] if shape else 1)
    return jax.device_put(values.astype(dtype))


def assert_close(found, expected, tolerance=2e-5):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected)):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert np.isfinite(b).all()
        np.testing.assert_allclose(a, b, atol=tolerance * max(np.abs(b).max(initial=0), 1e-3))


def final_graph(report):
    """The whole step, as it was before it was partitioned."""
    return report._program.graph


def launches(report):
    return list(report._program.schedule.launches())


def executed(graph):
    """How many times each operation runs, through calls and the trips of scans."""
    counts = Counter()
    for node in graph.nodes:
        counts[node.op.name] += 1
        for inner in node.op.graphs:
            trips = node.op.length if isinstance(node.op, ops.Scan) else 1
            counts.update({name: trips * n for name, n in executed(inner).items()})
    return counts


def written(graph):
    """How many times each operation is spelled out, where a shared graph counts once."""
    return Counter(node.op.name for inner in graph.walk() for node in inner.nodes)
