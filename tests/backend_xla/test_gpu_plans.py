"""Small steps, compiled for GPUs that need not be here. These need JAX's CUDA plugin."""

import os
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding

import anfgrad as ag
from anfgrad.backend_xla.traffic import bytes_communicated
from benchmarks import gpu, offload, workloads
from benchmarks.command import Case
from tests.support import attention
from tests.support.budgets import stack

# CI sets the variable, so that a broken installation cannot pass as a skip.
pytestmark = pytest.mark.skipif(
    not (find_spec("jax_cuda13_plugin") or os.environ.get("ANFGRAD_NEEDS_CUDA")),
    reason="JAX's CUDA plugin is not installed",
)
GIB = 2**30


def shape(*lengths, **place):
    return jax.ShapeDtypeStruct(lengths, jnp.float32, **place)


WEIGHTS = [{"up": shape(512, 2048), "down": shape(2048, 512)}] * 2


def mesh_of(name, count):
    return Mesh(np.array(ag.target_devices(name, count)), ("d",))


def test_a_transformer_s_plans_beat_jit_s_and_checkpoint_s(optimised_machine_code):
    sizes = {"layers": 3, "width": 512, "heads": 8, "length": 512, "batch": 32, "vocab": 1024}
    case, rows = Case("gpt", sizes, bfloat16=True), {}
    for variant in ("jit", "anfgrad", "checkpoint", "budgeted"):
        budget = rows["checkpoint"]["peak bytes"] if variant == "budgeted" else None
        rows[variant] = gpu.measure(case, variant, "h100", budget, rounds=1)
    found = list(gpu.targets({"gpt": rows}))
    assert len(found) == 8
    assert [row for row in found if not row["met"]] == []
    assert rows["budgeted"]["launches"] > 6


@pytest.mark.parametrize("name", ["h100", "h200", "a100-40gb", "a100-80gb", "l4", "rtx4090"])
def test_arguments_on_absent_devices_select_their_target(name):
    there = jax.sharding.make_single_device_sharding(*ag.target_devices(name))
    report = ag.compile(jnp.sin).explain(shape(1024, sharding=there))
    assert (report.target, report.peak_bytes) == (name, 8192)
    assert isinstance(report.launches[0], jax.stages.Compiled)


def test_a_call_needs_the_device():
    with pytest.raises(ag.CompileError, match="test_gpu_plans.py.*no such device.*explain"):
        ag.compile(jnp.sin, target="l4")(1.0)


def test_with_no_budget_the_card_s_memory_is_the_limit():
    step = ag.compile(ag.grad(stack), target="l4")
    report = step.explain(WEIGHTS, shape(2**20, 512))  # Its hidden values alone take 32 GiB.
    assert report.peak_bytes < 22 * GIB
    assert "on one l4" in str(report) and "that fits the device" in str(report)
    with pytest.raises(ag.MemoryBudgetError, match=r"of the l4(.|\n)*parallel="):
        ag.compile(jnp.sin, target="l4").explain(shape(2**32))


def test_a_budget_beyond_the_card_s_memory_is_reported_as_such():
    report = ag.compile(jnp.sin, target="l4", memory_budget="40GiB").explain(shape(2**32))
    assert "over the card's 22.0 GiB" in str(report)


def test_real_arrays_beside_absent_devices_stand_for_their_shapes():
    here, there = jax.devices("cpu")[0], ag.target_devices("h100", np.int64(1))[0]
    frozen = jax.device_put(jnp.ones(4), here)
    x = shape(4, sharding=jax.sharding.make_single_device_sharding(there))
    assert ag.compile(lambda y, x: frozen * y * x).explain(frozen, x).target == "h100"


@pytest.mark.parametrize("target", [None, "h100"])
def test_an_absent_mesh_with_no_argument_on_it_is_refused(target):
    split = NamedSharding(mesh_of("h100", 2), jax.P("d"))
    step = ag.compile(lambda x: jax.lax.with_sharding_constraint(x, split), target=target)
    with pytest.raises(ag.CompileError, match="test_gpu_plans.py.*no argument is on it"):
        step.explain(shape(4))
    assert step.explain(shape(4, sharding=split)).flops == 0


def test_a_step_that_prints_is_explained():
    total = ag.Parameter(jnp.zeros(()))

    @jax.checkpoint
    def noisy(x):
        jax.debug.print("{}", x)
        return jnp.sin(x).sum()

    def step(x):
        ag.print("x", x)
        total.value += jax.pure_callback(np.sum, shape(), x)
        return jax.lax.scan(lambda c, _: (c + jax.grad(noisy)(c), ag.print(c)), x, length=3)[0]

    assert "on one h100" in str(ag.compile(step, target="h100").explain(jnp.ones(4)))


def test_a_length_that_varies_is_masked_within_a_budget():
    def loss(weights, x):
        return stack(weights, x) / len(x)

    pad = ag.Pad({"x": 0}, mask=None)
    step = ag.compile(ag.grad(loss), pad=pad, target="h100", memory_budget="512MiB")
    report = step.explain(WEIGHTS, shape(50_000, 512))
    assert report.varying.axes[0].size == 2**16 and report.peak_bytes <= 2**29


def test_a_mesh_of_absent_gpus_shares_the_memory():
    def step(weights, x):
        loss, grads = ag.value_and_grad(stack)(weights, x)
        ag.print(loss)
        return jax.tree.map(jnp.subtract, weights, grads)

    parallel = ag.Parallel(mesh_of("h100", 4), "fsdp", batch_argnums=1)
    report = ag.compile(step, parallel=parallel).explain(WEIGHTS, shape(2**16, 512))
    assert "on each h100" in str(report)
    assert report.peak_bytes < 2 * 2**16 * 2048 * 4  # One device would keep more than this.
    assert report.host_waits == 0
    assert report.distribution.communicated_bytes >= 4 * 512 * 2048 * 4


def test_xla_s_own_reduce_scatter_counts_its_whole_operand():
    split = NamedSharding(mesh_of("h100", 4), jax.P("d"))
    scatter = lambda x: jax.lax.psum_scatter(x, "d", tiled=True)
    mapped = jax.shard_map(scatter, mesh=split.mesh, in_specs=split.spec, out_specs=split.spec)
    executable = jax.jit(mapped).lower(shape(4096, sharding=split)).compile()
    assert bytes_communicated(executable) == 1024 * 4


@pytest.mark.parametrize(
    ("name", "kernel"),
    [("library_causal", "by cuDNN"), ("padded", "by cuDNN"), ("dropout", "blockwise")],
)
def test_attention_compiles_with_no_array_of_scores(name, kernel):
    q, k, v, _, data = jax.eval_shape(lambda: attention.arguments(8, jnp.bfloat16, 4, 16, 64))
    longer = lambda x: x.update(shape=(4, 4096, *x.shape[2:])) if x.ndim else x
    step = ag.compile(attention.trained(attention.SPELLINGS[name], ag), target="h100")
    report = step.explain(*map(longer, (q, k, v)), {"gate": shape()}, jax.tree.map(longer, data))
    assert attention.outcomes(report)[0].startswith(f"fused {kernel}")
    assert ("__cudnn$fmha" in report.launches[0].as_text()) == (kernel == "by cuDNN")
    assert report.peak_bytes < 4 * 16 * 4096**2 * 2


def test_a_llama_fits_in_less_than_its_state_takes():
    sizes = {"layers": 4, "width": 512, "heads": 8, "hidden": 2048, "vocab": 2048, "length": 64}
    row = offload.measure(Case("llama_1b", sizes), "l4", 0.7, 0, offload=True)
    assert row["planned peak MiB"] <= 0.7 * 1024 * row["arguments GiB"] and row["host GiB"] > 0


def test_cudnn_s_attention_runs_in_microbatches():
    sizes = {"layers": 3, "width": 128, "heads": 2, "length": 1024, "batch": 8}
    model = workloads.shapes_of(Case("gpt", sizes, bfloat16=True).build)
    step = ag.compile(ag.grad(model.loss), memory_budget="min", target="h100")
    text = str(step.explain(model.params, model.batch))
    assert "8 slices of 1 out of 8" in text and "fused by cuDNN" in text
