"""Each stage is a value that later ones leave alone, and every rewrite is one of them."""

import dataclasses
import gc

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import anfgrad as ag
from anfgrad.backend_xla.targets import CPU
from anfgrad.compiler import partitioning, pipeline
from anfgrad.compiler.pipeline import Config, optimise, prepare
from anfgrad.ir.analysis.phases import phase_of
from anfgrad.ir.errors import InvalidGraphError
from anfgrad.ir.source import Phase
from anfgrad.passes.recompute.problem import SMALLEST, UNLIMITED
from tests.support.budgets import layers, rows, stack
from tests.support.graphs import graph_of


def test_planning_again_changes_nothing_that_was_planned_before():
    leaves, structure = jax.tree.flatten((layers(3), rows()))
    graph = graph_of(lambda *leaves: ag.grad(stack)(*structure.unflatten(leaves)), *leaves)
    config = Config.of(CPU)
    prepared = prepare(graph, config)
    fastest, smallest, again = (
        optimise(prepared, dataclasses.replace(config, allowance=allowance))
        for allowance in (UNLIMITED, SMALLEST, UNLIMITED)
    )
    assert smallest.splits and smallest.plan.is_smallest and smallest.graph != fastest.graph
    assert (again.graph, again.plan, again.splits) == (fastest.graph, fastest.plan, ())
    assert len(again.stages) == len(fastest.stages) > len(prepared.stages)


def test_the_cpu_s_form_of_a_convolution_is_a_stage():
    image, kernel = jnp.ones((2, 3, 8, 8)), jnp.ones((4, 3, 3, 3))
    report = ag.compile(lambda x, k: lax.conv(x, k, (1, 1), "SAME")).explain(image, kernel)
    assert "transpose(" not in report.ir("partition")
    assert "transpose(" in report.ir("lower.cpu_convolutions") == report.ir()


def test_the_verifier_sees_the_last_rewrite(monkeypatch):
    def out_of_order(graph, _, target):
        return dataclasses.replace(graph, nodes=graph.nodes[::-1])

    monkeypatch.delenv("ANFGRAD_VERIFY")
    monkeypatch.setattr(partitioning, "with_fast_convolutions", out_of_order)
    with pytest.raises(InvalidGraphError, match="before its definition"):
        ag.compile(lambda x: jnp.sin(jnp.cos(x)))(1.0)


@pytest.mark.parametrize("outer", [lambda fn: fn, jax.vmap])
def test_a_node_s_phase_survives_another_trace_and_ignores_the_user_s_scopes(outer):
    @ag.recompute
    def loss(x):
        with jax.named_scope("not_anfgrad_backward"), jax.named_scope("transpose(jvp("):
            return jnp.sin(jnp.exp(x)).sum()

    report = ag.compile(outer(ag.value_and_grad(loss))).explain(jnp.ones(3))
    phases = {
        (node.op.name, phase_of(node))
        for graph in report.stages[-1].graph.walk()
        for node in graph.nodes
        if node.op.name in ("exp", "mul")
    }
    assert phases == {("exp", Phase.FORWARD), ("exp", Phase.RECOMPUTED), ("mul", Phase.BACKWARD)}
    assert "jax.grad" not in str(report)


def test_the_collector_stays_on_while_the_passes_run(monkeypatch):
    seen, thresholds = [], gc.get_threshold()
    monkeypatch.setattr(pipeline, "finalise", lambda graph: seen.append(gc.isenabled()) or graph)
    ag.compile(jnp.sin)(1.0)
    assert seen == [True] and gc.get_threshold() == thresholds
