"""Which target a device is, and what the compiler does with its figures. Nothing needs CUDA."""

import dataclasses
import functools
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding

import anfgrad as ag
from anfgrad.backend_xla import absent, targets
from anfgrad.backend_xla.traffic import bytes_communicated
from anfgrad.compiler import room
from anfgrad.ir.analysis.cost import Costs
from anfgrad.ir.evaluator import Interpreter
from anfgrad.passes.recompute.problem import Allowance
from anfgrad.runtime import placing
from tests.support.budgets import HIDDEN, ROWS, WIDTH, layer, layers, rows, stack
from tests.support.graphs import graph_of, optimised
from tests.support.layers import accelerator, assert_close, cheap_launches, executed, launches


def card(kind, platform="gpu"):
    return types.SimpleNamespace(device_kind=kind, platform=platform)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("cpu", "cpu"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H200", "h200"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A100 80GB PCIe", "a100-80gb"),
        ("NVIDIA L4", "l4"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("TPU v5 lite", "tpu-v5e"),
    ],
)
def test_a_device_is_known_by_its_kind(kind, name):
    assert targets.target_of(card(kind)).name == name


@pytest.mark.parametrize(
    ("device", "like"),
    [(card("NVIDIA L40S"), targets.A100_80GB), (card("TPU v6 lite", "tpu"), targets.TPU_V5E)],
)
def test_an_unknown_card_has_a_known_one_s_rates_but_not_its_memory(device, like):
    found = targets.target_of(device)
    assert (found.name, found.bandwidth) == (device.device_kind, like.bandwidth)
    assert found.memory_bytes != like.memory_bytes


def test_a_name_may_be_typed_as_on_the_box():
    assert targets.target_named("RTX 4090") is targets.RTX_4090
    assert targets.target_named("A100_80GB") is targets.A100_80GB


@pytest.mark.parametrize(
    ("ask", "advice"),
    [
        (lambda: ag.compile(jnp.sin, target="a100"), "no target 'a100'.*h100, h200, a100-40gb"),
        (lambda: ag.target_devices(100), "no target 100"),
        (lambda: ag.target_devices("h100", 0), "at least 1"),
        (lambda: ag.compile(jnp.sin, target="tpu-v5e").explain(1.0), "machine that has one"),
        (lambda: jax.grad(ag.compile(jnp.sin, target="cpu"))(1.0), "target="),
    ],
)
def test_refusals_give_the_next_step(ask, advice):
    with pytest.raises(ag.CompileError, match=f"test_targets.py.*{advice}"):
        ask()


@pytest.mark.parametrize("error", [NotImplementedError, jax.errors.JaxRuntimeError])
def test_missing_cuda_wheels_are_named(error):
    with mock.patch.object(absent.topologies, "get_topology_desc", side_effect=error("no ptxas")):
        with pytest.raises(ag.CompileError, match=r"no ptxas.*pip install \"jax\[cuda13\]"):
            ag.target_devices("l4", 7)


def test_a_mesh_of_other_devices_is_refused():
    parallel = ag.Parallel(Mesh(np.array(jax.devices()[:2]), ("d",)), "data", batch_argnums=0)
    with pytest.raises(ag.CompileError, match="mesh is of cpu devices.*target_devices"):
        ag.compile(jnp.sum, target="h100", parallel=parallel).explain(jnp.ones(4))


def test_a_target_that_is_here_runs():
    step = ag.compile(jnp.sin, target="cpu")
    assert step(1.0) == jnp.sin(1.0)
    assert step.explain(1.0).target == "cpu"


def test_arguments_are_moved_to_a_target_that_is_here_but_state_is_not():
    first, second = jax.devices()[:2]
    x = jax.device_put(jnp.ones(3), first)
    total = ag.Parameter(x)
    with mock.patch.object(placing, "device_for", lambda _: second):
        assert ag.compile(lambda y: x * y, target="h100")(x).devices() == {second}
        with pytest.raises(ag.CompileError, match="Parameter or a ref.*device_put"):
            ag.compile(total.assign_add, target="h100")(x)


@pytest.mark.parametrize("allowance", [np.inf, 0])
def test_the_passes_are_right_for_a_tpu(allowance):
    args = layers(4), rows()
    leaves, structure = jax.tree.flatten(args)
    graph = graph_of(lambda *leaves: ag.grad(stack)(*structure.unflatten(leaves)), *leaves)
    graph = optimised(graph, targets.TPU_V5E, allowance=Allowance(allowance))
    assert_close(Interpreter().run(graph, leaves), jax.tree.leaves(jax.jit(jax.grad(stack))(*args)))
    assert (executed(graph)["sin"] > 4) == (allowance == 0)


def test_a_budget_stops_the_host_only_where_queued_launches_hold_memory():
    def waits():
        report = ag.compile(ag.grad(stack), memory_budget="1GiB").explain(layers(8), rows())
        assert len(report.launches) > 8
        return report.host_waits

    with cheap_launches():
        assert waits() > 8
    with accelerator(launch_seconds=1e-12):
        assert waits() == 0


@pytest.mark.parametrize("budget", [None, "1GiB"])
def test_short_layers_share_a_launch(budget):
    args = layers(24), rows()
    step = ag.compile(ag.grad(functools.partial(stack, layer=ag.cell(layer))), memory_budget=budget)
    with accelerator(launch_seconds=3e-5, kernel_seconds=4e-6):
        assert_close(step(*args), jax.jit(jax.grad(stack))(*args))
    report = step.explain(*args)
    assert report.executables < len(report.launches) < 24
    assert [launch.executable.compiled for launch in launches(report)] == report.launches


def test_flops_count_the_products_and_model_flops_leave_out_recomputation():
    def explained(layer, **options):
        loss = functools.partial(stack, layer=layer)
        return ag.compile(ag.value_and_grad(loss, (0, 1)), **options).explain(layers(3), rows())

    def products(w, x):
        return x @ w["up"] @ w["down"]

    product = 2 * ROWS * WIDTH * HIDDEN
    kept, recomputed = explained(products), explained(ag.recompute(products))
    assert kept.flops == pytest.approx(3 * 6 * product, rel=0.02)
    assert recomputed.flops == pytest.approx(3 * 7 * product, rel=0.02)
    assert recomputed.model_flops == pytest.approx(kept.flops, rel=0.001)
    parallel = ag.Parallel(Mesh(np.array(jax.devices()[:2]), ("d",)), "data", batch_argnums=1)
    assert explained(products, parallel=parallel).flops == kept.flops


def test_sharded_arguments_are_held_to_each_device_s_memory():
    split = NamedSharding(Mesh(np.array(jax.devices()), ("d",)), jax.P("d"))
    args = layers(6), jax.device_put(rows(64), split)

    def explained(capacity):
        # Free memory differs between processes, so it must have no say.
        with mock.patch.object(room, "free_bytes", lambda _: 1):
            with mock.patch.object(room, "capacity_bytes", lambda _: capacity):
                return ag.compile(ag.grad(stack)).explain(*args)

    fastest = explained(np.inf)
    assert explained(fastest.peak_bytes).flops == fastest.flops
    tight = explained(0.6 * fastest.peak_bytes)
    assert tight.peak_bytes <= 0.6 * fastest.peak_bytes
    assert "on each device" in str(tight) and "that fits the device" in str(tight)


def test_each_segment_has_its_own_size_of_slice():
    """A head that must be sliced does not make the layers run in slices too."""

    def loss(weights, x, head):
        for w in weights:
            x = ag.cell(layer)(w, x)
        return jax.nn.logsumexp(x @ head, -1).mean()

    args = layers(2), rows(16), jnp.ones((WIDTH, 64 * HIDDEN))
    with accelerator():
        report = ag.compile(ag.grad(loss), memory_budget="6MiB").explain(*args)
    assert {chunk.type.shape[-1] for chunk in report._program.optimised.chunked} == {64 * HIDDEN}


@pytest.mark.parametrize("half", ["", "-start"])
def test_a_reduce_scatter_counts_its_whole_operand(half):
    text = f"""ENTRY %main (x: f32[64]) -> f32[16] {{
      %x = f32[64] parameter(0)
      %sum = {"((f32[64]), f32[16])" if half else "f32[16]"} reduce-scatter{half}(%x)
      {"ROOT %done = f32[16] reduce-scatter-done(%sum)" if half else ""}
    }}"""
    assert bytes_communicated(types.SimpleNamespace(as_text=lambda: text)) == 256


def test_a_fused_node_costs_no_kernel():
    def seconds(length):
        chain = lambda x: functools.reduce(lambda x, _: x + 1, range(length), x)
        costs = Costs(dataclasses.replace(targets.H100, kernel_seconds=1))
        return costs.of_graph(graph_of(chain, jnp.ones(8)))[0]

    assert seconds(1) == pytest.approx(1) == seconds(20)
