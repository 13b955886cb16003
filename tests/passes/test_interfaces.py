"""Narrowing what calls, branches and loops take and give, and lifting what they capture."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import anfgrad as ag
from anfgrad.ir import ops
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import fresh
from anfgrad.passes.closures import as_params, lift_closures, own_arrays
from anfgrad.passes.interfaces import prune, specialise_constants
from tests.support.graphs import after, graph_of, only, op_names

X = jnp.array([1.0, 2.0, 3.0])


def arity(node):
    return len(node.inputs), len(node.outputs)


def test_scalar_that_every_call_passes_moves_into_the_callee():
    affine = ag.compile(lambda x, a, b: x * a + b)
    graph = after(specialise_constants, lambda x: affine(affine(x, 2.0, 3.0), 2.0, 4.0), X)
    first, second = graph.nodes
    assert first.op == second.op
    assert [node.inputs[1].scalar for node in graph.nodes] == [3, 4]
    assert arity(first) == arity(second) == (2, 1)


def test_scalar_moves_into_branches_but_their_index_stays():
    f = lambda x: lax.switch(1, [lax.add, lax.mul], x, 2.0)
    assert arity(only(after(specialise_constants, f, X), ops.Cond)) == (2, 1)


def test_loop_takes_in_its_constant_but_not_its_first_carry():
    scan = jax.jit(lambda x, k: lax.scan(lambda c, row: (c * k + row, c), 1.0, x))
    node = only(after(specialise_constants, lambda x: scan(x, 2.0), X), ops.Scan)
    assert (node.op.consts, node.op.carries, len(node.inputs)) == (0, 1, 2)
    loop = jax.jit(lambda x, k: lax.while_loop(lambda c: c < x[2] * k, lambda c: c * k, 1.0))
    node = only(after(specialise_constants, lambda x: loop(x, 2.0), X), ops.While)
    assert (node.op.consts, len(node.inputs)) == (1, 2)


def test_calls_of_one_cell_are_pruned_alike():
    cell = ag.cell(lambda x, y: (x + 1, x * 2, y - 3))
    graph = after(prune, lambda x: cell(cell(x, x * x)[0], -x)[1], X)
    first, second = graph.nodes
    assert first.op == second.op
    assert (arity(first), op_names(first.op.graph)) == ((1, 2), ["add", "mul"])


def test_branches_keep_an_operand_that_any_of_them_reads():
    def f(x):
        branches = (lambda a, b, c: (a, c + 1)), (lambda a, b, c: (b, c))
        return lax.cond(x[0] > 0, *branches, x, x * 2, x * 3)[0]

    assert arity(only(after(prune, f, X), ops.Cond)) == (3, 1)


def test_scan_keeps_the_carries_that_feed_a_used_one():
    def f(x):
        def step(carry, rows):
            a, b, c, unused = carry
            return (b, c, c + rows[0], unused * rows[1] * x[0]), (a, unused)

        return lax.scan(step, (0.0, 1.0, 2.0, 3.0), (x, -x))[1][0]

    node = only(after(prune, f, X), ops.Scan)
    assert (node.op.consts, node.op.carries, arity(node)) == (0, 3, (4, 4))


def test_while_keeps_the_carry_that_only_its_test_reads():
    def f(x):
        step = lambda c: (c[0] + 1, c[1] * 2, c[2] - x)
        return lax.while_loop(lambda c: c[0] < 3, step, (0, x, x))[1]

    assert arity(only(after(prune, f, X), ops.While)) == (2, 2)


def test_carry_that_only_an_effect_reads_is_kept():
    seen = []

    def f(x):
        def step(c, _):
            jax.debug.callback(lambda c: seen.append(float(c)), c, ordered=True)
            return c + 1, None

        lax.scan(step, x, length=2)
        return x

    after(prune, f, 5.0)
    jax.effects_barrier()
    assert seen == [5, 6] * 2


def test_fence_loses_its_unread_operands():
    builder, params = Builder(), fresh([jax.typeof(X)] * 2)
    fenced = builder.emit(ops.Fence(), params, [param.type for param in params], None)
    (node,) = prune(builder.finish(params, fenced[1:], "fenced")).nodes
    assert node.inputs == params[1:]


def test_replay_still_waits_for_its_cotangent_after_pruning():
    loss = lambda x: jnp.exp(ag.recompute(jnp.sin, outputs=True)(x)).sum() ** 2
    (graph,) = [s.graph for s in ag.compile(ag.grad(loss)).explain(X).stages[-1:]]
    assert max(len(n.inputs) for g in graph.walk() for n in g.nodes if n.op == ops.Fence()) >= 2


def test_pass_with_nothing_to_do_returns_the_same_graph():
    graph = graph_of(lambda x: lax.scan(lambda c, row: (c + row, c), x[0], x), X)
    assert all(run(graph) is graph for run in (specialise_constants, prune, lift_closures))


def test_captured_arrays_are_lifted_from_any_depth():
    a, b = np.array([1, 2, 4], np.float32), np.array([3, 5, 7], np.float32)

    def f(x):
        # A jitted function keeps what it captures within its own equation.
        add, scale = jax.jit(lambda y: y + a), jax.jit(lambda y: y * b)
        grow = lambda y: lax.while_loop(lambda y: add(y)[0] < 20, scale, y)
        return lax.scan(lambda y, row: (lax.cond(row > 1, grow, add, y), None), x, x)[0]

    assert any(inner.arrays for inner in list(graph_of(f, X).walk())[1:])
    graph = after(lift_closures, f, X)
    assert not any(inner.arrays for inner in list(graph.walk())[1:])
    closed = as_params(graph, own_arrays(graph))
    assert (closed.arrays, len(closed.params)) == ((), 3)
