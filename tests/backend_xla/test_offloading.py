"""On a CPU, offloading frees nothing real. These tests use it for values and placement."""

import copy
import functools
import pickle
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import anfgrad as ag
from anfgrad.backend_xla.offload import schedule
from anfgrad.runtime import hosting
from tests.support.api import counted, xla_compilations
from tests.support.budgets import bytes_of
from tests.support.layers import accelerator, assert_close, cheap_launches, device, normal
from tests.support.meshes import mesh_of

WIDTH, DEPTH = 64, 6
ADAM = optax.adam(1e-2, eps=1e-3)
CLIPPED = optax.chain(optax.clip_by_global_norm(0.1), ADAM)


def host():
    return jax.sharding.make_single_device_sharding(jax.devices()[0], memory_kind="pinned_host")


def on_host(tree):
    return [x.sharding.memory_kind == "pinned_host" for x in jax.tree.leaves(tree)]


def layer(w, x):
    return x + jnp.tanh(checkpoint_name(x @ w["up"], "hidden")) @ w["down"]


def loss(weights, x, layer=layer):
    for w in weights:
        x = layer(w, x)
    return (x**2).mean()


def weights_of(depth=DEPTH):
    return [
        {"up": normal(i, WIDTH, WIDTH), "down": normal(50 + i, WIDTH, WIDTH)} for i in range(depth)
    ]


def arguments(optimizer=ADAM, rows=8):
    weights = weights_of()
    return weights, optimizer.init(weights), normal(99, 1, rows, WIDTH)[0]


def step_of(system, optimizer=ADAM, loss=loss):
    def step(weights, state, x):
        value, grads = system.value_and_grad(loss)(weights, x)
        updates, state = optimizer.update(grads, state, weights)
        return optax.apply_updates(weights, updates), state, value

    return step


def trained(step, args, steps=3):
    *state, batch = args
    for _ in range(steps):
        *state, value = step(*state, batch)
    return *state, value


@functools.cache
def reference(optimizer=ADAM, rows=8):
    return trained(jax.jit(step_of(jax, optimizer)), arguments(optimizer, rows))


def offloading(step, share, args, **options):
    options = {"donate_argnums": (0, 1)} | options
    return ag.compile(step, memory_budget=int(share * bytes_of(args)), offload=True, **options)


def observed_device_peak(step, *args):
    """The most bytes of live arrays on the device, and scratch space, during any launch."""
    launch, peaks = jax.stages.Compiled.__call__, []
    known = set(map(id, jax.live_arrays())) - set(map(id, jax.tree.leaves(args)))

    def measured(executable, *operands):
        results = launch(executable, *operands)
        arrays = [x for x in jax.live_arrays() if id(x) not in known and not on_host(x)[0]]
        peaks.append(bytes_of(arrays) + executable.memory_analysis().temp_size_in_bytes)
        return results

    with mock.patch.object(jax.stages.Compiled, "__call__", measured):
        step(*args)
    return max(peaks)


@pytest.mark.slow
@pytest.mark.parametrize("system", [ag, jax])
@pytest.mark.parametrize("optimizer", [ADAM, CLIPPED], ids=["adam", "clipped"])
def test_a_step_trains_in_less_memory_than_its_state_takes(optimizer, system):
    args = arguments(optimizer)
    step = offloading(step_of(system, optimizer), 0.45, args)
    assert_close(trained(step, args), reference(optimizer), 1e-4)
    budget = step.options.memory_budget
    assert 0.5 * budget < observed_device_peak(step, *arguments(optimizer)) <= budget


def test_offloaded_state_stays_on_the_host_and_later_calls_compile_and_move_nothing_more():
    args = arguments()
    budget = int(0.5 * bytes_of(args))
    step, traces = counted(step_of(ag), donate_argnums=(0, 1), memory_budget=budget, offload=True)
    report = step.explain(*args)
    *state, _ = step(*args)
    planned = [s.memory_kind == "pinned_host" for s in jax.tree.leaves(report.in_shardings[:2])]
    assert any(planned) and on_host(state) == planned
    assert all(x.is_deleted() for x in jax.tree.leaves(args[:2]) if x.ndim)
    with (
        xla_compilations() as compiled,
        mock.patch.object(schedule, "moved", wraps=schedule.moved) as moved,
    ):
        step(*state, args[2])
    assert len(traces) == 1 and not compiled
    assert sum(call.args[0].nbytes for call in moved.call_args_list) == report.transferred_bytes


@pytest.mark.slow
def test_it_offloads_the_least_that_fits_and_optimizer_state_before_weights():
    args = arguments()
    reports = [offloading(step_of(ag), share, args).explain(*args) for share in (3, 0.9, 0.5)]
    assert 0 == reports[0].host_bytes < reports[1].host_bytes < reports[2].host_bytes
    assert reports[1].peak_bytes > 0.9 * bytes_of(args) - 2 * 4 * WIDTH**2
    weights, state, _ = (
        [s.memory_kind for s in jax.tree.leaves(x)] for x in reports[1].in_shardings
    )
    assert state.count("pinned_host") > 2 * weights.count("pinned_host")
    text = " ".join(str(reports[2]).split())
    assert "the host holds up to" in text and "waits an estimated" in text
    assert sum(reports[2].memory.values()) == reports[2].peak_bytes


def test_a_value_is_fetched_a_launch_ahead_and_freed_a_launch_behind():
    args = arguments()
    with accelerator(launch_seconds=1e-12):
        step = offloading(step_of(ag), 0.7, args)
        transfers = step.explain(*args)._program.transfers
        assert_close(trained(step, args), reference(), 1e-4)
    count = len(transfers.usage.parts)
    fetches = [gap for gap in transfers.gaps if 0 < gap.before < count]
    sends = [
        gap
        for gap in transfers.gaps
        if 0 <= gap.after < count - 2 and gap.value in transfers.leaving - transfers.arriving
    ]
    assert fetches and all(gap.stop < gap.before for gap in fetches)
    assert sends and all(gap.start > gap.after + 1 for gap in sends)


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "is_offloaded"), [(1e15, True), (1e3, False)])
def test_the_link_is_weighed_against_recomputing(rate, is_offloaded):
    def mixing(weights, x):  # Microbatches would be cheaper than either.
        return loss(weights, x, lambda w, x: layer(w, x - x.mean(0)))

    args = weights_of(), normal(99, 1, 1024, WIDTH)[0]
    with accelerator(launch_seconds=1e-12, kernel_seconds=1e-12, host_link_rate=rate):
        budget = int(0.7 * ag.compile(ag.grad(mixing)).explain(*args).peak_bytes)
        step = ag.compile(ag.grad(mixing), memory_budget=budget, offload=True)
        assert_close(step(*args), jax.grad(mixing)(*args), 1e-4)
        assert bool(step.explain(*args).host_bytes) == is_offloaded


@pytest.mark.slow
def test_state_can_be_made_straight_where_it_belongs():
    shapes = jax.eval_shape(arguments)
    step = offloading(step_of(ag), 0.4, shapes)
    places = step.explain(*shapes).in_shardings
    args = jax.device_put(arguments(), places)
    assert any(before := on_host(args[:2]))
    with xla_compilations() as compiled:
        *state, value = trained(step, args)
    assert_close((*state, value), reference(), 1e-4)
    assert on_host(state) == before and not compiled


@pytest.mark.slow
def test_weights_that_no_layer_repeats_are_updated_one_by_one():
    def unlike(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w)
        return (x**2).mean()

    def given():
        weights = [normal(i, WIDTH + i, WIDTH + i + 1) for i in range(8)]
        return weights, ADAM.init(weights), normal(9, 4, WIDTH)

    step = offloading(step_of(ag, loss=unlike), 0.8, given())
    assert_close(trained(step, given()), trained(jax.jit(step_of(jax, loss=unlike)), given()), 1e-4)


@pytest.mark.slow
def test_state_is_followed_when_results_come_in_another_order_and_nothing_is_donated():
    def step(state, weights, x):
        weights, state, value = step_of(ag)(weights, state, x)
        return value, weights, state

    weights, state, x = arguments()
    compiled = offloading(step, 0.6, (weights, state), donate_argnums=())
    _, weights, state = compiled(state, weights, x)
    with xla_compilations() as compilations:
        for _ in range(2):
            value, weights, state = compiled(state, weights, x)
    assert_close((weights, state, value), reference(), 1e-4)
    assert not compilations and len(compiled._last[1].specialisation._executions) == 1


@pytest.mark.slow
def test_accumulation_in_a_scan_offloads_within_each_trip():
    def step(system, weights, state, x):
        def add(total, part):
            return jax.tree.map(jnp.add, total, system.grad(loss)(weights, part)), None

        grads, _ = lax.scan(add, jax.tree.map(jnp.zeros_like, weights), x.reshape(2, -1, WIDTH))
        updates, state = ADAM.update(grads, state)
        return optax.apply_updates(weights, updates), state, x.sum()

    compiled = offloading(functools.partial(step, ag), 0.4, arguments())
    expected = trained(jax.jit(functools.partial(step, jax)), arguments())
    assert_close(trained(compiled, arguments()), expected, 1e-4)
    assert "Offloaded" in str(compiled.explain(*arguments()))


@pytest.mark.slow
def test_parameters_move_to_the_host_and_are_still_usable():
    weights, state, x = arguments()
    parameters, held = jax.tree.map(ag.Parameter, (weights, state)), weights[0]["up"]
    read = lambda: jax.tree.map(lambda p: p.value, parameters)

    def step(x):
        *new, value = step_of(ag)(*read(), x)
        jax.tree.map(lambda p, array: p.assign(array), parameters, tuple(new))
        return value

    compiled = offloading(step, 0.3, (weights, state), donate_argnums=())
    compiled(x)
    with xla_compilations() as compilations:
        value = [compiled(x) for _ in range(2)][-1]
    assert_close((*read(), value), reference(), 1e-4)
    assert not compilations and any(on_host(read()[0])) and not held.is_deleted()
    score = ag.compile(lambda x: loss(read()[0], x))
    assert_close(score(x), loss(reference()[0], x), 1e-4)
    moved = next(p for p in jax.tree.leaves(parameters) if on_host(p.value)[0])
    before = np.asarray(moved.value)
    moved += jnp.ones(moved.shape)
    for same in (moved, copy.deepcopy(moved), pickle.loads(pickle.dumps(moved))):
        assert_close(ag.compile(lambda: same.value - 1)(), jnp.asarray(before), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("donated", [(), (0, 1)])
def test_nnx_objects_train_offloaded(donated):
    class Model(nnx.Module):
        def __init__(self):
            self.layers = nnx.List([nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(i)) for i in range(8)])

    def step(model, optimizer, x):
        def error(model):
            return (functools.reduce(lambda x, f: x + jnp.tanh(f(x)), model.layers, x) ** 2).mean()

        value, grads = nnx.value_and_grad(error)(model)
        optimizer.update(model, grads)
        return value

    def run(step):
        model = Model()
        optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
        values = [step(model, optimizer, normal(0, 4, WIDTH))]
        with xla_compilations() as compilations:
            values += [step(model, optimizer, normal(0, 4, WIDTH)) for _ in range(2)]
        assert not compilations
        return values, jax.tree.leaves(nnx.state((model, optimizer)))

    expected = run(nnx.jit(step))
    found = run(offloading(step, 0.6, expected, donate_argnums=donated))
    assert_close(found, expected, 1e-4)
    assert any(on_host(found[1]))


@pytest.mark.slow
def test_fully_sharded_state_is_offloaded_shard_by_shard():
    args, parallel = (
        arguments(CLIPPED),
        ag.Parallel(mesh_of(2), "fsdp", batch_argnums=2, bucket_bytes=0),
    )
    step = offloading(step_of(ag, CLIPPED), 0.4, args, parallel=parallel)
    report = step.explain(*args)
    *state, value = trained(step, args)
    assert_close((*state, value), reference(CLIPPED), 1e-4)
    assert any(on_host(state)) and report.peak_bytes <= step.options.memory_budget
    assert [x.sharding for x in jax.tree.leaves(state)] == jax.tree.leaves(report.in_shardings[:2])
    assert len(step._last[1].specialisation._executions) == 1


def test_state_that_arrives_on_the_host_stays_there_unasked():
    weights, state, x = arguments()
    step = ag.compile(step_of(ag), donate_argnums=(0, 1))
    state = jax.device_put(state, host())
    with cheap_launches():
        peak = step.explain(weights, state, x).peak_bytes
        weights, state, value = trained(step, (weights, state, x))
    assert_close((weights, state, value), reference(), 1e-4)
    assert all(on_host(state)) and not any(on_host(weights))
    assert peak < bytes_of(arguments())


def test_transfers_by_hand_end_where_they_do_under_jit():
    def step(a, b):
        a = jax.device_put(a, jax.memory.Space.Device)
        return a + b, jax.device_put(a * b, jax.memory.Space.Host), a - b

    args, places = (jax.device_put(jnp.arange(4.0), host()), jnp.ones(4)), (None, None, host())
    found, expected = (
        compile(step, out_shardings=places)(*args) for compile in (ag.compile, jax.jit)
    )
    assert_close(found, expected)
    assert on_host(found) == on_host(expected) == [False, True, True]


@pytest.mark.parametrize("system", [ag, jax])
def test_a_checkpoint_s_offloading_policy_is_obeyed(system):
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["hidden"],
        offload_src="device",
        offload_dst="pinned_host",
    )
    marked = functools.partial(loss, layer=jax.checkpoint(layer, policy=policy))
    weights, _, x = arguments(rows=32)
    with device(launch_seconds=1e-12, fewest_split_nodes=1, fewest_shared_nodes=4):
        step = ag.compile(system.grad(marked))
        assert_close(step(weights, x), jax.grad(loss)(weights, x), 1e-4)
        assert step.explain(weights, x).host_bytes >= (DEPTH - 1) * x.nbytes


@pytest.mark.slow
def test_a_refusal_says_when_offloading_would_cure_it():
    args = arguments()
    for share, is_cured in ((0.6, True), (0.01, False)):
        with pytest.raises(ag.MemoryBudgetError) as refusal:
            ag.compile(
                step_of(ag), donate_argnums=(0, 1), memory_budget=int(share * bytes_of(args))
            )(*args)
        assert ("offload=True" in str(refusal.value)) == is_cured


@pytest.mark.slow
def test_a_refusal_with_offloading_names_a_budget_that_works():
    args = arguments()
    with pytest.raises(ag.MemoryBudgetError) as refusal:
        offloading(step_of(ag), 0.01, args)(*args)
    least = refusal.value.minimum_bytes
    step = ag.compile(step_of(ag), donate_argnums=(0, 1), memory_budget=least, offload=True)
    assert step.explain(*args).peak_bytes <= least < 0.3 * bytes_of(args)
    assert_close(trained(step, args), reference(), 1e-4)


def test_a_plan_that_needs_more_host_memory_than_there_is_is_refused_before_anything_moves():
    args = arguments()
    step = offloading(step_of(ag), 0.4, args)
    with (
        mock.patch.object(hosting, "host_memory_bytes", lambda: 2**16),
        pytest.raises(ag.CompileError, match=r"test_offloading.py.*host's memory.*64.0 KiB"),
    ):
        step(*args)
    assert not any(x.is_deleted() for x in jax.tree.leaves(args))
    assert step.explain(*args).host_bytes > 2**16


def test_state_on_the_host_serves_shapes_eager_gradients_and_plain_python():
    w, x = jax.device_put(jnp.eye(2), host()), jnp.ones(2)
    step = ag.compile(lambda w, x: (x @ w).sum())
    assert jax.eval_shape(step, w, x).shape == ()
    with jax.disable_jit():
        assert step(w, x) == 2
    parameter = ag.Parameter(w)
    optimizer = ag.Optimizer(optax.sgd(1.0, momentum=0.5), [parameter])
    optimizer.update(ag.grad(lambda: (x @ parameter).sum(), None, weights=[parameter])())
    assert_close(parameter.value, jnp.eye(2) - 1)
