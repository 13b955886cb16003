"""From JAX's equations to graphs, and back."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive

import anfgrad as ag
from anfgrad.ir import ops
from anfgrad.ir.evaluator import Evaluator, Interpreter, Stager
from anfgrad.ir.importer import trace
from anfgrad.ir.source import where
from anfgrad.ir.types import TOKEN
from anfgrad.ir.verifier import verify
from tests.support.graphs import graph_of, only, op_names

X = jnp.array([1.0, -2.0, 3.0])


def double_until(x, limit):
    return lax.while_loop(lambda y: abs(y) < limit, lambda y: y * 2 + limit / 8, x)


PROGRAMS = {
    "primitives": lambda x: (jnp.sort(x) @ x, x.argmax(), x, 2.0),
    "keys": lambda x: x * jax.random.uniform(jax.random.split(jax.random.key(0))[1]),
    "switch": lambda x: lax.switch(x.argmin(), [jnp.sin, jnp.abs, jnp.cos], x),
    "platform": lambda x: lax.platform_dependent(x, tpu=jnp.sin, default=jnp.abs),
    "scan": lambda x: lax.scan(lambda c, row: (c * x[1] + row, c), 1.0, x, reverse=True),
    "empty scan": lambda x: lax.scan(lambda c, row: (c + row, c), x[0], x[:0]),
    "while": lambda x: double_until(x[0], x[2] * 4),
    "while of no trips": lambda x: double_until(x[2], x[0]),
    "while under vmap": lambda x: jax.vmap(double_until, (0, None))(x, x[2]),
    "checkpoint": jax.checkpoint(lambda x: lax.cond(x[0] > 0, jax.nn.relu, jnp.sin, x)),
    "jax.grad": jax.grad(lambda x: jax.checkpoint(jnp.square)(x).sum()),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_graph_means_what_its_function_does(name):
    graph = graph_of(PROGRAMS[name], X)
    verify(graph)
    expected = jax.tree.leaves(jax.jit(PROGRAMS[name])(X))
    staged = graph_of(lambda x: Stager().run(graph, [x]), X)
    for found in (
        Interpreter().run(graph, [X]),
        jax.jit(lambda x: Evaluator().run(staged, [x]))(X),
    ):
        for pair in zip(found, expected, strict=True):
            np.testing.assert_allclose(*pair, rtol=1e-6)


@pytest.mark.parametrize(
    ("fn", "names"),
    [
        (jax.jit(jax.jit(jnp.sin)), ["sin"]),
        (jax.nn.relu, ["Custom"]),
        (jax.checkpoint(jnp.sin), ["Call"]),
        (lambda x: lax.map(jnp.sin, x), ["Scan"]),
        (lambda x: lax.while_loop(lambda x: x[0] < 0, jnp.abs, x), ["While"]),
    ],
)
def test_calls_and_loops_become_our_own_nodes(fn, names):
    assert op_names(graph_of(fn, X)) == names


def test_checkpoint_policy_becomes_marks():
    policy = jax.checkpoint_policies.dots_saveable
    region = only(graph_of(jax.checkpoint(lambda x: jnp.sin(x @ x), policy=policy), X), ops.Call).op
    kept = only(region.graph, ops.Call).op
    assert (region.mark, kept.mark) == (ops.Recompute(), ops.Keep())
    assert op_names(kept.graph) == ["dot_general"]


def test_unknown_primitive_imports_and_runs():
    primitive = Primitive("scaled")
    primitive.def_impl(lambda x, *, by: x * by)
    primitive.def_abstract_eval(lambda x, *, by: x)
    graph = graph_of(lambda x: primitive.bind(x, by=2), X)
    assert Interpreter().run(graph, [X])[0].tolist() == [2, -4, 6]


def test_trace_never_gives_a_stale_graph():
    scaled = lambda x: [x * scale]
    for scale in (2.0, 3.0):
        assert Interpreter().run(trace(scaled, [jax.typeof(1.0)]), [1.0]) == [scale]


def test_every_node_keeps_the_users_line_through_every_pass():
    def loss(x):
        return jnp.linalg.norm(jax.nn.softmax(x))

    line = f"{__file__}:{inspect.getsourcelines(loss)[1] + 1}"
    graph = ag.compile(ag.grad(loss)).explain(X).stages[-1].graph
    assert {where(node.source) for node in graph.nodes} == {line}


def test_effect_within_a_scan_is_threaded_through_its_carry(capsys):
    def step(total, row):
        ag.print("row", row)
        return total + row, None

    def f(x, token):
        ag.print("first")
        total, _ = lax.scan(step, 0.0, x)
        ag.print("total", total)
        return [None]

    graph = trace(f, [jax.typeof(X), TOKEN])
    verify(graph)
    first, loop, last = graph.nodes
    body = loop.op.graph
    assert (loop.inputs[1], last.inputs[-1]) == (first.outputs[0], loop.outputs[1])
    assert only(body, ops.Print).inputs[-1] is body.params[1]
    assert only(body, ops.Print).outputs == body.outputs[1:]
    for run in (
        lambda x: Interpreter().run(graph, [x, None]),
        ag.compile(lambda x: f(x, None)),
    ):
        run(X)
        jax.effects_barrier()
        assert capsys.readouterr().out == "first\nrow 1.0\nrow -2.0\nrow 3.0\ntotal 2.0\n"
