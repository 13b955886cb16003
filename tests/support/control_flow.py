"""Run a function converted and as plain Python, to compare them."""

import inspect
import runpy

import jax
import numpy as np
import pytest

from anfgrad.ir.errors import CompileError
from anfgrad.tracer.control_flow.conversion import convert


def staged(function):
    return jax.jit(convert(function))


def agrees(function, *inputs):
    """Each input is an argument, or a tuple of them. All share one trace."""
    compiled = staged(function)
    for args in inputs:
        args = args if isinstance(args, tuple) else (args,)
        got, expected = jax.tree.leaves(compiled(*args)), jax.tree.leaves(function(*args))
        assert len(got) == len(expected)
        for a, b in zip(got, expected):
            np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)


def marked_line(function):
    """The file and line of the `# here` in a function."""
    lines, first = inspect.getsourcelines(function)
    (offset,) = [index for index, line in enumerate(lines) if "# here" in line]
    return f"{inspect.getsourcefile(function)}:{first + offset}"


def refused(function, *args, match):
    with pytest.raises(CompileError, match=match) as caught:
        jax.make_jaxpr(convert(function))(*args)
    assert caught.value.where == marked_line(function)


def failure_at_run_time(compiled, *args):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError)) as caught:
        jax.block_until_ready(compiled(*args))
    jax.debug.callback(lambda: None)  # Replaces the failed effect, which JAX would report at exit.
    return str(caught.value)


def load(path, source):
    path.write_text(source)
    return runpy.run_path(str(path))
