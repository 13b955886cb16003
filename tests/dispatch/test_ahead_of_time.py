import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import anfgrad as ag
from tests.support.api import counted, xla_compilations
from tests.support.budgets import bytes_of, layers, rows, stack
from tests.support.layers import assert_close, cheap_launches, device
from tests.support.meshes import mesh_of


def shapes(tree):
    return jax.eval_shape(lambda: tree)


def test_a_step_that_is_lowered_from_shapes_runs_on_arrays_and_compiles_no_more():
    step, traces = counted(lambda x, n, *, scale: x[:n] * scale, static_argnums=1)
    compiled = step.lower(shapes(jnp.ones(4)), 2, scale=3.0).compile()
    with xla_compilations() as compilations:
        for x in (jnp.arange(4.0), np.arange(4, dtype=np.float32)):
            assert compiled(x, scale=2.0).tolist() == [0, 2]
    assert len(traces) == 1 and not compilations
    with pytest.raises(
        TypeError, match=r"test_ahead_of_time.py.*not the one that was lowered.*`x`"
    ):
        compiled(jnp.ones(5), scale=2.0)
    with pytest.raises(TypeError, match="under a transform"):
        jax.grad(lambda x: compiled(x, scale=2.0).sum())(jnp.ones(4))


def test_a_closure_that_has_changed_is_refused_and_not_used_stale():
    scale = 2
    compiled = ag.compile(lambda x: x * scale).lower(1.0).compile()
    assert compiled(1.0) == 2
    scale = 3
    with pytest.raises(ag.CompileError, match="scale"):
        compiled(1.0)


def test_one_executable_is_analysed_as_jit_s_is():
    fn, args = lambda a, b: (jnp.tanh(a @ b), {"sum": b.sum()}), [jnp.ones((64, 64))] * 2
    ours, theirs = (c(fn, donate_argnums=0).lower(*args) for c in (ag.compile, jax.jit))
    assert "stablehlo.tanh" in ours.as_text()
    assert jax.tree.map(lambda x: x.shape, ours.out_info) == ((64, 64), {"sum": ()})
    ours, theirs = ours.compile(), theirs.compile()
    assert (ours.input_shardings, ours.output_shardings) == (
        theirs.input_shardings,
        theirs.output_shardings,
    )
    assert ours.cost_analysis()["flops"] == theirs.cost_analysis()["flops"]
    for name in ("argument", "alias", "temp"):
        sizes = [getattr(x.memory_analysis(), f"{name}_size_in_bytes") for x in (ours, theirs)]
        assert sizes[0] == sizes[1]


def test_the_analyses_cover_every_launch():
    args = layers(6), rows()
    with cheap_launches():
        step = ag.compile(ag.grad(stack), memory_budget=20 * bytes_of(args))
        compiled, report = step.lower(*args).compile(), step.explain(*args)
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    assert held + memory.temp_size_in_bytes == report.peak_bytes
    assert compiled.as_text().count("HloModule") == report.executables > 2
    plain = jax.jit(jax.grad(stack)).lower(*args).compile().cost_analysis()["flops"]
    assert 0.9 * plain < compiled.cost_analysis()["flops"] < 2 * plain
    assert_close(compiled(*args), jax.grad(stack)(*args), 1e-4)


def test_on_a_mesh_it_gives_the_planned_shardings():
    parallel, args = (
        ag.Parallel(mesh_of(4), "data", batch_argnums=1),
        (jnp.eye(4), jnp.ones((8, 4))),
    )
    lowered = ag.compile(lambda w, x: x @ w, parallel=parallel).lower(*args)
    compiled = lowered.compile()
    assert compiled.input_shardings[0][1].shard_shape((8, 4)) == (2, 4)
    assert compiled(*args).sharding.is_equivalent_to(compiled.output_shardings, 2)
    assert "dot_general" in lowered.as_text()


def test_a_compiled_step_updates_state():
    count, layer = ag.Parameter(0), nnx.BatchNorm(2, rngs=nnx.Rngs(0))

    def step(layer, x):
        count.assign_add(1)
        return layer(x)

    compiled = (
        ag.compile(step)
        .lower(layer, jnp.ones((3, 2)))
        .compile({"xla_embed_ir_in_executable": True})
    )
    assert count.value == 0
    compiled(layer, jnp.ones((3, 2)))
    assert count.value == 1 and layer.mean[0] > 0


@pytest.mark.parametrize(
    "options",
    [{}, {"memory_budget": "1KiB"}, {"parallel": ag.Parallel(mesh_of(2), "data", batch_argnums=0)}],
    ids=["plain", "budget", "mesh"],
)
def test_shapes_are_found_with_nothing_compiled_or_written(options):
    total = ag.Parameter(0.0)

    @ag.compile(**options)
    def step(x):
        total.assign_add(x.sum())
        return {"rows": x.sum(1) * total}

    x = jax.ShapeDtypeStruct((4096, 8), jnp.float32)
    with xla_compilations() as compilations:
        found = step.eval_shape(x), jax.eval_shape(step, x)
    assert [each["rows"].shape for each in found] == [(4096,)] * 2
    assert not compilations and total.value == 0


@pytest.mark.parametrize("outer", [jax.jit, jax.grad, lambda f: jax.jit(jax.grad(f)), ag.compile])
def test_a_budget_is_still_refused_wherever_it_would_run(outer):
    step = ag.compile(jnp.sin, memory_budget="1MiB")
    with pytest.raises(ag.CompileError, match="test_ahead_of_time.py.*not a step of its own"):
        outer(lambda x: step(x))(1.0)


def test_executables_are_named_for_the_user_s_code_and_keep_named_scopes():
    def block(w, x):
        with jax.named_scope("mixer"):
            return x + jnp.tanh(jnp.sin(x @ w["up"]) @ w["down"])

    def train(weights, x):
        grads = ag.grad(stack)(weights, x, block)
        return jax.tree.map(lambda w, g: w - 0.1 * g, weights, grads)

    with device(launch_seconds=1e-12, fewest_split_nodes=1, fewest_shared_nodes=4):
        text = ag.compile(train).lower(layers(4), rows()).compile().as_text()
    names = re.findall(r"HloModule jit_([\w.]+)", text)
    assert "train.block_forward" in names and all(name.startswith("train.") for name in names)
    assert any(re.search(r"(test_ahead_of_time|budgets)_\d+$", name) for name in names)
    assert "/mixer/" in text


def test_an_export_holds_converted_control_flow_and_our_gradients():
    def halved(x):
        while x > 1:
            x = x / 2
        return x**2 if x > 0 else -x

    step = ag.compile(ag.value_and_grad(halved))
    exported = jax.export.export(jax.jit(step))(jax.ShapeDtypeStruct((), jnp.float32))
    for x in (6.0, -2.0):
        assert_close(exported.call(jnp.float32(x)), jax.value_and_grad(halved)(jnp.float32(x)))


SECOND_PROCESS = """
import collections, jax, anfgrad as ag
from tests.support.budgets import layers, rows, stack
args, events = (layers(4), rows(8)), collections.Counter()
jax.monitoring.register_event_listener(lambda event, **_: events.update([event.split("/")[-1]]))
ag.compile(ag.grad(stack), memory_budget="300KiB")(*args)
print(events["compile_requests_use_cache"], events["cache_hits"])
"""


@pytest.mark.slow
def test_a_second_process_takes_every_executable_from_the_persistent_cache(tmp_path):
    def requests_and_hits():
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-c", SECOND_PROCESS]
        root = Path(__file__).parents[2]
        done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=root)
        return tuple(map(int, done.stdout.split()))

    count, _ = requests_and_hits()
    assert count > 0 and requests_and_hits() == (count, count)


def test_a_parameter_that_was_both_passed_and_captured_cannot_be_swapped():
    teacher, student = ag.Parameter(1.0), ag.Parameter(5.0)
    gap = ag.compile(lambda model: model.value - teacher.value)
    for lowered, other, expected in ((teacher, student, 0), (student, teacher, 4)):
        compiled = gap.lower(lowered).compile()
        assert compiled(lowered) == expected
        with pytest.raises(ag.CompileError, match="not the one that was lowered"):
            compiled(other)


def test_a_padded_function_has_the_stages_too():
    pad = ag.Pad({"x": 0}, [8])
    step = ag.compile(lambda x, n, mask: n * (x * mask).sum(), static_argnums=1, pad=pad)
    assert step.eval_shape(jnp.ones(3), 2).shape == ()
    assert (
        step.lower(jnp.ones(3), 2).compile({"xla_embed_ir_in_executable": True})(jnp.ones(5)) == 10
    )
