"""Marks decide what runs twice. The counts are of matmuls in the compiled graph."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax.ad_checkpoint import checkpoint_name

import anfgrad as ag
from tests.support.budgets import layer, layers, rows, stack
from tests.support.layers import assert_close, executed, final_graph, normal, written

POLICIES = jax.checkpoint_policies
FIRST = POLICIES.save_only_these_names("first")
W, X = normal(0, 128, 128), normal(1, 64, 128)


def plain(fn):
    return fn


def block(outer, middle, inner):
    """Three matmuls: one under `outer` alone, one under `middle` too, and one under all three."""

    def first(w, x):
        return jnp.sin(checkpoint_name(x @ w, "first"))

    def second(w, x):
        return jnp.sin(inner(first)(w, x) @ w)

    return outer(lambda w, x: jnp.sin(middle(second)(w, x) @ w))


def gradient(system, fn):
    return system.value_and_grad(lambda w, x: (fn(w, x) ** 2).sum(), (0, 1))


@pytest.fixture(scope="module")
def expected():
    return jax.jit(gradient(jax, block(plain, plain, plain)))(W, X)


def with_policy(policy):
    return functools.partial(jax.checkpoint, policy=policy)


MARKS = {
    "kept": ((ag.no_recompute, plain, plain), 0),
    "recomputed": ((ag.recompute, plain, plain), 3),
    "kept in recomputed": ((ag.recompute, plain, ag.no_recompute), 2),
    "recomputed in kept": ((ag.no_recompute, ag.recompute, plain), 2),
    "recomputed in kept in recomputed": ((ag.recompute, ag.no_recompute, ag.recompute), 2),
    "outputs too": ((ag.recompute(outputs=True), plain, ag.no_recompute), 2),
    "checkpoint": ((jax.checkpoint, plain, plain), 3),
    "filter_checkpoint": ((eqx.filter_checkpoint, plain, plain), 3),
    "dots": ((with_policy(POLICIES.dots_saveable), plain, plain), 0),
    "dots under jit": ((with_policy(POLICIES.dots_saveable), jax.jit, plain), 0),
    "everything": ((with_policy(POLICIES.everything_saveable), plain, plain), 0),
    "nothing": ((with_policy(POLICIES.nothing_saveable), plain, plain), 3),
    "by name": ((with_policy(POLICIES.save_only_these_names("first")), plain, plain), 2),
    "our policy": ((ag.recompute(policy=FIRST), plain, plain), 2),
    "our policy, outputs too": ((ag.recompute(policy=FIRST, outputs=True), plain, plain), 2),
    "cse allowed": ((ag.recompute(prevent_cse=False), plain, ag.no_recompute), 2),
}


@pytest.mark.parametrize(("marks", "recomputed"), MARKS.values(), ids=MARKS)
def test_the_innermost_mark_decides_what_runs_again(marks, recomputed, expected):
    step = ag.compile(gradient(ag, block(*marks)))
    assert_close(step(W, X), expected)
    assert executed(final_graph(step.explain(W, X)))["dot_general"] == 9 + recomputed


@pytest.mark.parametrize("options", [{"policy": FIRST}, {"prevent_cse": False}])
def test_jaxs_gradient_reads_the_options_as_those_of_a_checkpoint(options):
    def lowered(mark):
        fn = block(functools.partial(mark, **options), plain, plain)
        text = jax.jit(gradient(jax, fn)).lower(W, X).as_text()
        return text.count("dot_general"), text.count("optimization_barrier")

    assert lowered(ag.recompute) == lowered(jax.checkpoint)


def test_static_arguments_are_python_values():
    def head(x, n, mode):
        return jnp.sin(x[:n]).sum() if mode == "sin" else x.sum()

    found, expected = (
        jax.make_jaxpr(jax.grad(mark(head, static_argnums=(1, 2))), (1, 2))(X, 3, "sin")
        for mark in (ag.recompute, jax.checkpoint)
    )
    assert_close(*(jax.core.eval_jaxpr(f.jaxpr, f.consts, X) for f in (found, expected)))
    with pytest.raises(ag.CompileError, match="3 is listed as static"):
        ag.recompute(head, static_argnums=3)
    with pytest.raises(ag.CompileError, match="jax.checkpoint_policies"):
        ag.recompute(policy="dots")


def test_a_policy_repeats_no_write_and_no_print(capsys):
    count = ag.Parameter(0.0)

    @ag.recompute(policy=POLICIES.dots_saveable)
    def noisy(x, counts):
        if counts:
            count.assign_add(1.0)
        ag.print("ran")
        return jnp.sin(x)

    step = ag.compile(lambda x: (ag.grad(noisy)(x, True), jax.grad(noisy)(x, False)))
    assert step(0.0) == (1, 1)
    jax.effects_barrier()
    assert count.value == 1 and capsys.readouterr().out.split() == ["ran"] * 2


def test_a_flax_remat_is_a_mark():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return jnp.sin(nn.Dense(128, use_bias=False)(x))

    params, counts = {"params": {"Dense_0": {"kernel": W}}}, []
    for module in (Block, nn.remat(Block)):
        report = ag.compile(gradient(ag, module().apply)).explain(params, X)
        counts.append(executed(final_graph(report))["dot_general"])
    assert counts == [3, 4]


def test_xla_does_not_undo_recomputation():
    def working_bytes(mark):
        loss = functools.partial(stack, layer=mark(layer))
        memory = ag.compile(ag.grad(loss)).explain(layers(8), rows()).memory
        return memory["activations"] + memory["temporaries"]

    assert working_bytes(ag.recompute) < working_bytes(ag.no_recompute) / 2


def test_dropped_outputs_are_not_kept_for_the_next_operation():
    def peak(outputs):
        widen = ag.recompute(lambda w, x: jnp.sin(x @ w["up"]), outputs=outputs)
        loss = functools.partial(stack, layer=lambda w, x: widen(w, x) @ w["down"])
        return ag.compile(ag.grad(loss)).explain(layers(8), rows()).peak_bytes

    assert peak(True) < 0.7 * peak(False)


def test_a_shared_cell_is_cut_once_and_a_call_with_no_gradient_keeps_nothing():
    shared = ag.cell(block(ag.recompute, plain, ag.no_recompute))

    def loss(w, x):
        return shared(w, shared(w, shared(w, x))).sum()

    graph = final_graph(ag.compile(lambda w, x: ag.value_and_grad(loss)(w, x)).explain(W, X))
    assert executed(graph)["dot_general"] == 3 * 11 - 1
    assert written(graph)["dot_general"] <= 3 + 8 + 7  # The first call needs no gradient by `x`.
    inference = final_graph(ag.compile(loss).explain(W, X))
    assert [len(n.outputs) for n in inference.nodes if n.op.graphs] == [1, 1, 1]
    assert "Fence" not in executed(inference)


@pytest.mark.parametrize("within", [plain, ag.cell])
def test_the_smallest_plan_obeys_no_recompute(within):
    kept = ag.no_recompute(lambda x: jnp.arctan(x))
    one, x = within(lambda w, x: kept(layer(w, x - x.mean(0)))), rows()  # No microbatches.
    step = ag.value_and_grad(functools.partial(stack, layer=one))
    fastest, smallest = (
        executed(final_graph(ag.compile(step, memory_budget=budget).explain(layers(4), x)))
        for budget in (None, "min")
    )
    assert smallest["sin"] > fastest["sin"]
    assert smallest["atan"] == fastest["atan"]


def test_a_write_and_a_print_happen_once_under_the_smallest_plan(capsys):
    count = ag.Parameter(0.0)

    def counting(w, x):
        count.assign_add(1.0)
        ag.print("layer")
        return layer(w, x) * count.value

    args, scales = (layers(2), rows()), iter([1.0, 2.0])
    step = ag.compile(ag.grad(functools.partial(stack, layer=counting)), memory_budget="min")
    reference = functools.partial(stack, layer=lambda w, x: layer(w, x) * next(scales))
    assert_close(step(*args), jax.jit(jax.grad(reference))(*args))
    jax.effects_barrier()
    assert count.value == 2 and capsys.readouterr().out.split() == ["layer"] * 2
