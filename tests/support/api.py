"""Ways to see what a compiled function did."""

import contextlib
import inspect
from unittest import mock

import jax

import anfgrad as ag


def counted(fn, **options):
    """The compiled function, and a list that grows with each trace."""
    traces = []

    def counting(*args, **kwargs):
        traces.append(None)
        return fn(*args, **kwargs)

    counting.__signature__ = inspect.signature(fn)
    return ag.compile(counting, **options), traces


@contextlib.contextmanager
def xla_compilations():
    """A list that grows with each kernel that anfgrad compiles."""
    compile = jax.stages.Lowered.compile
    with mock.patch.object(
        jax.stages.Lowered, "compile", autospec=True, side_effect=compile
    ) as spy:
        yield spy.call_args_list
