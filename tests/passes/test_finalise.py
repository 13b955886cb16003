"""The rewrites that wait until nothing will be differentiated again, and the last check."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import anfgrad as ag
from anfgrad.ir import ops
from anfgrad.ir.errors import InvalidGraphError
from anfgrad.ir.evaluator import Interpreter
from anfgrad.ir.graph import single_node
from anfgrad.passes.finalise import finalise, validate
from tests.support.graphs import after, graph_of, only, op_names

X = jnp.array([1.0, -2.0, 3.0])


@pytest.mark.parametrize(
    ("fn", "left"),
    [
        (lax.stop_gradient, []),
        (lambda x: checkpoint_name(x, "x"), []),
        (jax.nn.relu, ["max"]),
        (ag.no_recompute(jnp.abs), ["abs"]),
    ],
)
def test_what_only_a_derivative_needs_is_dropped(fn, left):
    assert op_names(graph_of(fn, X)) != left
    assert op_names(after(finalise, fn, X)) == left


@pytest.mark.parametrize("mark", [ag.cell, ag.recompute, jax.checkpoint])
def test_marked_call_ends_as_a_cell(mark):
    assert only(after(finalise, mark(jnp.abs), X), ops.Call).op.mark == ops.Cell()


@pytest.mark.parametrize(
    ("first", "moved"),
    [(lambda n: n > 0, ["lt"]), (lambda n: lax.lt(0, n), ["lt"]), (lambda n: n > 5, [])],
)
def test_a_loop_compares_in_its_test_only_if_its_first_flag_did(first, moved):
    def count(n):
        step = lambda carry: (carry[1] + 1 < n, carry[1] + 1)
        return lax.while_loop(lambda carry: carry[0], step, (first(n), 0))

    assert op_names(only(after(finalise, count, jnp.int32(3)), ops.While).op.test) == moved


def test_symbolic_zeros_are_filled():
    type = jax.typeof(X)
    graph = finalise(single_node(ops.Zeros(type), [], [type], None))
    assert op_names(graph) == ["broadcast_in_dim"]
    assert Interpreter().run(graph, [])[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize("index", range(3))
def test_cheap_branches_become_selects(index):
    branches = [lambda x: (x, 1.0), lambda x: (jnp.sqrt(x * x), 2.0), lambda x: (x / 0, 3.0)]
    graph = after(finalise, lambda i, x: lax.switch(i, branches, x), index, X)
    assert op_names(graph).count("select_n") == 2
    assert ops.Cond not in graph.features


@pytest.mark.parametrize(
    ("branch", "x"),
    [
        (jnp.exp, X),
        (jnp.sort, X),
        (jnp.abs, jnp.ones(5000)),
        (lambda x: (jax.debug.callback(lambda: None), x)[1], X),
    ],
    ids=["transcendental", "not elementwise", "large", "effect"],
)
def test_other_branches_stay(branch, x):
    graph = after(finalise, lambda flag, x: lax.cond(flag, branch, lax.neg, x), True, x)
    assert ops.Cond in graph.features


@pytest.mark.parametrize(("fn", "kind"), [(ag.grad(jnp.sin), "J"), (jax.nn.relu, "Custom")])
def test_validation_refuses_what_the_back_end_cannot_lower(fn, kind):
    with pytest.raises(InvalidGraphError, match=f"still holds.*{kind}"):
        validate(graph_of(fn, 1.0))
