"""Under the flags that JAX will turn on, a step has the same nodes and the same values."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import anfgrad as ag
from anfgrad.ir import jax_compat, limits, ops
from tests.support import budgets
from tests.support.graphs import graph_of, only
from tests.support.layers import assert_close

NAMES = ("jax_scan3", "jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3")
FLAGS = [name for name in NAMES if name in jax.config.values]  # The last is new in JAX 0.11.
X = np.array([0.5, -1.0, 2.0], np.float32)
POLICIES = jax.checkpoint_policies


@contextlib.contextmanager
def flags(value):
    before = {name: jax.config.values[name] for name in FLAGS}
    try:
        for name in FLAGS:
            jax.config.update(name, value)
        yield
    finally:
        for name, old in before.items():
            jax.config.update(name, old)


@pytest.fixture(autouse=True)
def flags_on():
    with flags(True):
        yield


# Each makes its own checkpoint or custom function, since JAX may read the flag as it does that.


def scanned(x, reverse=False):
    last, ys = lax.scan(lambda c, row: (jnp.sin(c) * row, c), 1.0, x, reverse=reverse)
    return last + ys @ x


def checkpointed(x, policy=None):
    def layer(x):
        return jnp.sin(checkpoint_name(jnp.tanh(jnp.outer(x, x) @ x), "hidden"))

    return jax.checkpoint(layer, policy=policy)(x).sum()


def by_vjp(x):
    fn = jax.custom_vjp(lambda scale, x: (scale * jnp.sin(x), x + X), nondiff_argnums=(0,))
    fn.defvjp(lambda scale, x: (fn(scale, x), x), lambda _, x, cts: (7 * x * cts[0] + cts[1],))
    return (fn(2.0, x)[0] ** 2).sum()


def by_jvp(x):
    fn = jax.custom_jvp(jnp.sin)
    fn.defjvps(lambda tangent, _, x: 5 * x * tangent)
    return (fn(x) * jax.nn.relu(x)).sum()


def closing_over_a_value(x):
    mask = (x > 0).astype(x.dtype)
    gate = jax.custom_vjp(lambda v: v)
    gate.defvjp(lambda v: (v, None), lambda _, ct: (ct * mask,))
    return (gate(x) ** 2).sum()


LOSSES = {
    "scan": scanned,
    "reversed scan": functools.partial(scanned, reverse=True),
    "fori_loop": lambda x: lax.fori_loop(0, 3, lambda i, y: jnp.sin(y) * i + x, x).sum(),
    "mapped scan": lambda x: jax.vmap(scanned)(jnp.outer(x, x)).sum(),
    "checkpoint": checkpointed,
    "policy": lambda x: checkpointed(x, POLICIES.save_only_these_names("hidden")),
    "custom_vjp": by_vjp,
    "mapped custom_vjp": lambda x: jax.vmap(by_vjp)(jnp.outer(x, x)).sum(),
    "custom_jvp": by_jvp,
    "late rule": closing_over_a_value,
    "all": lambda x: lax.map(jax.checkpoint(lambda x: by_vjp(x) + by_jvp(x)), x[None]).sum(),
}


def classic(fn, *args):
    with flags(False):
        return fn(*args)


def nodes_within(graph):
    for node in graph.nodes:
        yield node
        for inner in node.op.graphs:
            yield from nodes_within(inner)


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_the_graph_is_the_one_without_the_flags(loss):
    def outline():
        nodes = nodes_within(graph_of(loss, X))
        return [(node.op.name, getattr(node.op, "mark", None)) for node in nodes]

    assert outline() == classic(outline)


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_values_and_gradients(loss):
    assert_close(ag.compile(ag.value_and_grad(loss))(X), classic(jax.value_and_grad(loss), X))


@pytest.mark.parametrize("name", ["reversed scan", "policy", "custom_vjp", "late rule"])
@pytest.mark.parametrize(
    "gradient",
    [
        ag.grad,
        lambda loss: ag.compile(jax.grad(loss)),
        lambda loss: jax.grad(ag.compile(loss)),
        lambda loss: lambda x: jax.vmap(ag.grad(loss))(x[None])[0],
    ],
    ids=["eager", "jax.grad inside", "jax.grad outside", "vmap"],
)
def test_gradients_with_jaxs_transforms(gradient, name, request):
    if jax.__version_info__ < (0, 11) and request.node.callspec.id == "jax.grad outside-custom_vjp":
        reason = "JAX 0.10's custom_vjp3 miscounts its operands under jax.jvp"
        request.applymarker(pytest.mark.xfail(raises=ValueError, reason=reason))
    assert_close(gradient(LOSSES[name])(X), classic(jax.grad(LOSSES[name]), X))


@pytest.mark.parametrize("name", ["scan", "policy", "custom_vjp"])
def test_second_derivatives(name):
    def second(grad):
        return grad(lambda x: (grad(LOSSES[name])(x) ** 2).sum())

    assert_close(ag.compile(second(ag.grad))(X), classic(second(jax.grad), X))


@pytest.mark.parametrize(
    ("policy", "kept"),
    [
        (None, []),
        (POLICIES.dots_saveable, ["dot_general"]),
        (POLICIES.save_only_these_names("hidden"), ["name"]),
    ],
)
def test_a_policy_marks_what_is_kept(policy, kept):
    call = only(graph_of(lambda x: checkpointed(x, policy), X), ops.Call).op
    inner = [node.op for node in call.graph.nodes if isinstance(node.op, ops.Call)]
    assert call.mark == ops.Recompute()
    assert [op.graph.name for op in inner if op.mark == ops.Keep()] == kept


def test_what_jax_recomputes_is_inlined_behind_a_fence():
    nodes = list(nodes_within(graph_of(jax.value_and_grad(checkpointed), X)))
    assert [node.op.name for node in nodes].count("tanh") == 2
    assert not any(isinstance(node.op, ops.Call) for node in nodes)
    assert sum(isinstance(node.op, ops.Fence) for node in nodes) == 1


@pytest.mark.parametrize("grad", [ag.grad, jax.grad])
def test_a_budget_is_planned_through_checkpoints(grad):
    def loss(weights, x):
        return budgets.stack(weights, x, jax.checkpoint(budgets.layer))

    args = budgets.layers(3), budgets.rows()
    step = ag.compile(grad(loss), memory_budget="min")
    assert_close(step(*args), classic(jax.grad(loss), *args))


def test_effects_in_a_scan_keep_their_order():
    total = ag.Parameter(0.0)

    def add(_, row):
        total.value = 2 * total.value + row
        return None, None

    ag.compile(lambda x: lax.scan(add, None, x, reverse=True))(X)
    assert total.value == 4 * X[2] + 2 * X[1] + X[0]


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_that_was_traced_outside_is_a_loop_over_refs(reverse):
    loop = functools.partial(scanned, reverse=reverse)
    run = jax.extend.core.jaxpr_as_fun(jax.make_jaxpr(loop)(X))
    assert only(graph_of(run, X), ops.Scan).op.carries == 1  # The token.
    assert_close(ag.compile(run)(X), [classic(loop, X)])


def test_the_flag_for_scans_is_only_off_within_the_block():
    with jax_compat.classic_forms():
        assert jax.make_jaxpr(lambda x: scanned(x))(X).eqns[0].primitive.name == "scan"
    assert jax.config.jax_scan3


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="JAX refuses such a closure")
def test_a_function_and_its_rule_close_over_one_value():
    def loss(x):
        mask = (x > 0).astype(x.dtype)
        gate = jax.custom_vjp(lambda v: v * mask)
        gate.defvjp(lambda v: (v * mask, None), lambda _, ct: (3 * ct * mask,))
        return gate(x).sum()

    np.testing.assert_array_equal(ag.compile(ag.grad(loss))(X), [3, 0, 3])


def test_a_softmax_hides_nothing_behind_a_rule():
    with jax.softmax_custom_jvp(True):
        assert ops.Custom not in graph_of(lambda x: jax.nn.softmax(x), X).features


def test_new_rules_cause_a_new_trace():
    fn = jax.custom_vjp(lambda x: x)
    slope = ag.compile(ag.grad(lambda x: fn(x)))
    fn.defvjp(lambda x: (x, None), lambda _, ct: (2 * ct,))
    assert slope(1.0) == 2
    fn.defvjp(lambda x: (x, None), lambda _, ct: (3 * ct,))
    assert slope(1.0) == 3


@pytest.mark.parametrize("loss", [checkpointed, by_vjp])
def test_the_limits_count_what_is_inside(loss, monkeypatch):
    monkeypatch.setattr(limits, "MOST_NESTING", 0)
    with pytest.raises(ag.CompileError, match="nest more than"):
        ag.compile(lambda x: loss(x))(X)
