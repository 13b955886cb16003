"""A softmax's derivative reads only its result, and agrees with JAX's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import anfgrad as ag
from anfgrad.backend_xla.targets import CPU, H100
from anfgrad.ir import ops
from anfgrad.ir.evaluator import Interpreter
from anfgrad.passes.softmax import join_softmaxes
from tests.support.graphs import graph_of, optimised
from tests.support.layers import assert_close, normal

X, WEIGHTS = 4 * normal(0, 3, 3), normal(1, 3, 3)


def normalised(x, total):
    return (powers := jnp.exp(x)) / total(powers)


def derivatives(system, fn):
    first = system.grad(lambda x: (fn(x).astype(jnp.float32) * WEIGHTS).sum())
    return lambda x: [first(x), system.grad(lambda x: (first(x) ** 2).sum())(x)]


@pytest.mark.parametrize("target", [CPU, H100], ids=lambda target: target.name)
@pytest.mark.parametrize(
    ("fn", "is_one"),
    [
        (jax.nn.softmax, True),
        (lambda x: jax.nn.softmax(x, 0), True),
        (lambda x: jax.nn.softmax(jnp.where(np.tri(3), x, -jnp.inf)), True),
        (lambda x: normalised(x, lambda e: e.sum((0, 1), keepdims=True)), True),
        (lambda x: (e := jnp.exp(x)) / (s := e.sum(1, keepdims=True)) + e * s, True),
        (lambda x: normalised(x, lambda e: e.sum(1)), False),  # Rows' sums divide columns.
        (lambda x: normalised(x, lambda e: jnp.exp(2 * x).sum(1, keepdims=True)), False),
        (lambda x: normalised(x, lambda e: lax.stop_gradient(e.sum(1, keepdims=True))), False),
        (lambda x: normalised(x, lambda e: e.max(1, keepdims=True)), False),
    ],
)
def test_softmaxes_and_near_misses(fn, is_one, target):
    joined = join_softmaxes(graph_of(ag.grad(lambda x: fn(x).sum()), X), target)
    assert (ops.Custom in joined.features) == is_one
    graph = optimised(graph_of(derivatives(ag, fn), X), target)
    assert_close(Interpreter().run(graph, [X]), derivatives(jax, fn)(X))


def test_a_16_bit_softmax_sums_its_gradient_in_float32():
    x = X.astype(jnp.bfloat16)
    loss = lambda x: ((y := jax.nn.softmax(x))[:, 0].astype(jnp.float32).sum(), y)
    graph = optimised(graph_of(ag.grad(loss, has_aux=True), x), H100)
    (gradient, y), expected = Interpreter().run(graph, [x]), jax.grad(loss, has_aux=True)(x)
    assert_close(y, expected[1], 2**-7)
    assert_close(gradient, expected[0], 0.03)
    sums = [node for node in graph.nodes if node.op.name == "reduce_sum"]
    assert {str(node.outputs[0].type.dtype) for node in sums} == {"float32"}


def test_attention_keeps_one_array_of_scores():
    attend = ag.cell(lambda q: jax.nn.softmax(q @ q.T) @ q)
    graph = optimised(graph_of(ag.grad(lambda q: attend(q).sum()), normal(0, 512, 8)), H100)
    forward = next(node for node in graph.nodes if isinstance(node.op, ops.Call))
    assert [v.type.shape for v in forward.outputs].count((512, 512)) == 1
