"""Small graphs from array code, and ways to look at them, for the tests of the IR and passes."""

import jax
import numpy as np

from anfgrad.compiler.pipeline import Config, optimise, prepare
from anfgrad.ir.evaluator import Interpreter
from anfgrad.ir.importer import trace
from anfgrad.ir.verifier import verify


def graph_of(fn, *args):
    return trace(lambda *values: jax.tree.leaves(fn(*values)), [jax.typeof(x) for x in args])


def optimised(graph, target, **settings):
    config = Config.of(target, **settings)
    return optimise(prepare(graph, config), config).graph


def op_names(graph):
    return [node.op.name for node in graph.nodes]


def only(graph, kind):
    (node,) = [node for node in graph.nodes if isinstance(node.op, kind)]
    return node


def after(run_pass, fn, *args):
    """The graph of `fn` after the pass, once it is shown to give exactly what `fn` gives."""
    graph = run_pass(graph_of(fn, *args))
    verify(graph)
    for found, expected in zip(
        Interpreter().run(graph, args), jax.tree.leaves(fn(*args)), strict=True
    ):
        found, expected = jax.numpy.asarray(found), jax.numpy.asarray(expected)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        found, expected = (np.asarray(x).astype(np.complex128) for x in (found, expected))
        np.testing.assert_array_equal(found, expected)
        zero = expected == 0
        assert (np.signbit(found.real) == np.signbit(expected.real))[zero].all()
    return graph
