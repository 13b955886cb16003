"""Long runs, many signatures, many functions, many threads, and arrays with nothing in them."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from numpy.testing import assert_allclose

import anfgrad as ag
from anfgrad.backend_xla.executables import Executable
from anfgrad.dispatch.traces import CACHED_SIGNATURES
from tests.support.api import counted

pytestmark = pytest.mark.slow

X = np.linspace(-1, 1, 32, dtype=np.float32).reshape(8, 4)
WEIGHTS = [np.eye(4, dtype=np.float32) * scale for scale in (0.5, 0.7, 0.9, 1.1)]


def loss(weights, x):
    for w in weights:
        x = ag.cell(lambda w, x: x + jax.nn.relu(x @ w))(w, x)
    return (x**2).sum()


def objects():
    gc.collect()
    return gc.get_objects()


def executables():
    gc.collect()
    return len(jax.devices()[0].client.live_executables())


def with_parameters():
    weights = [ag.Parameter(w) for w in WEIGHTS]
    optimizer, rng = ag.Optimizer(optax.adam(1e-3), weights), ag.Rng(0)

    @ag.compile
    def step():
        x = X + jax.random.normal(rng.next(), X.shape)
        of_weights = lambda: loss([w.value for w in weights], x)
        value, gradients = ag.value_and_grad(of_weights, None, weights=weights)()
        optimizer.update(gradients)
        return value

    return step


def with_donation():
    weights = jax.tree.map(jnp.array, WEIGHTS)

    @ag.compile(donate_argnums=0, memory_budget="min")
    def update(weights, x):
        value, gradients = ag.value_and_grad(loss)(weights, x)
        return value, [w - 1e-4 * g for w, g in zip(weights, gradients)]

    def step():
        value, weights[:] = update(weights, X)
        return value

    return step


@pytest.mark.parametrize("make", [with_parameters, with_donation])
def test_ten_thousand_steps_hold_no_more_than_a_hundred(make):
    step = make()

    def held_after(count):
        for _ in range(count):
            value = step()
        return float(value), len(objects()), sum(x.nbytes for x in jax.live_arrays())

    early, late = held_after(100), held_after(10_000)
    assert late[0] < early[0]
    assert late[1] < early[1] + 200
    assert late[2] <= early[2]


def test_a_thousand_signatures_keep_a_bounded_cache():
    class Factor:
        def __init__(self, value):
            self.value = value

    # Each is a signature of its own. They are ten programs, so that XLA's share stays small.
    scale, traces = counted(lambda x, by: x * by.value, static_argnums=1)
    factors = weakref.WeakSet()
    for i in range(1000):
        factors.add(by := Factor(i % 10))
        assert scale(2.0, by) == 2 * (i % 10)
    gc.collect()
    assert len(factors) <= CACHED_SIGNATURES
    for by in list(factors):
        scale(2.0, by)
    assert len(traces) == 1000


def test_an_evicted_signature_frees_its_executable(monkeypatch):
    monkeypatch.setattr("anfgrad.dispatch.traces.CACHED_SIGNATURES", 3)
    double, before = ag.compile(lambda x: 2 * x), executables()
    for length in range(1, 13):
        assert np.asarray(double(np.ones(length))).sum() == 2 * length
    assert executables() - before <= 3


@pytest.mark.parametrize("budget", [None, "min"])
def test_a_collected_function_frees_its_executables_and_arrays(budget):
    executables = lambda: sum(type(x) is Executable for x in objects())
    captured, weight = jax.device_put(X), ag.Parameter(WEIGHTS[0])
    watched, before = [weakref.ref(captured), weakref.ref(weight)], (executables(), executables())

    def make(captured, weight):
        of_weights = lambda weights: loss([weight.value, *weights], captured)
        return ag.compile(ag.grad(of_weights), memory_budget=budget)

    step = make(captured, weight)
    jax.block_until_ready(step(WEIGHTS))
    assert executables() > before[0]
    del step, captured, weight
    assert executables() <= before[0]
    assert executables() <= before[1]
    assert [reference() for reference in watched] == [None, None]


def test_eight_threads_trace_compile_and_run_at_once():
    def clipped(weights, x):
        value = loss(weights, x)
        if value > 100:
            return jnp.log(value)
        return value

    calls, start = ag.Parameter(0), threading.Barrier(8)
    shared, traces = counted(ag.value_and_grad(clipped))
    tick = ag.compile(lambda: calls.assign_add(1))

    def work(thread):
        own = ag.compile(lambda x: clipped([], x) + thread)
        x = X[: 6 + 2 * (thread % 2)] * (thread + 1) / 4
        start.wait()
        for _ in range(50):
            found = own(x), shared(WEIGHTS, x)
            tick()
        return x, found

    with ThreadPoolExecutor(8) as pool:
        for thread, (x, found) in enumerate(list(pool.map(work, range(8)))):
            value, gradients = jax.value_and_grad(clipped)(WEIGHTS, x)
            expected = [(x**2).sum() + thread, value, *gradients]
            for pair in zip(jax.tree.leaves(found), expected, strict=True):
                assert_allclose(*pair, rtol=1e-4, atol=1e-5)
    assert (int(calls.value), len(traces)) == (400, 2)


def through_empty_arrays(w, x):
    h = x
    for _ in range(4):
        h = h + jax.nn.gelu(h @ w) @ w.T
    h = lax.scan(lambda c, row: (c + row, jnp.sin(c * row)), w.sum(1), h)[1]
    pieces = h.max(0, initial=0), jnp.cumsum(h, 0).sum(0), jnp.sort(h, 0)[::-1].prod(0), w[:0, :1]
    return jnp.concatenate([piece.ravel() for piece in pieces]).sum() + jax.nn.softmax(w).sum()


@pytest.mark.parametrize(
    ("rows", "width", "hidden", "options"),
    [(0, 3, 2, {"memory_budget": "min"}), (2, 0, 2, {"donate_argnums": (0, 1)}), (2, 3, 0, {})],
)
def test_empty_arrays(rows, width, hidden, options):
    args = lambda: (jnp.full((width, hidden), 0.3), jnp.full((rows, width), 0.7))
    theirs = jax.value_and_grad(through_empty_arrays, (0, 1))
    ours = ag.value_and_grad(through_empty_arrays, (0, 1))
    step = ag.compile(ours, **options)
    assert "peak" in str(step.explain(*args())).lower()
    expected = jax.jit(theirs)(*args())
    for pair in zip(jax.tree.leaves(step(*args())), jax.tree.leaves(expected), strict=True):
        assert pair[0].shape == pair[1].shape
        assert_allclose(*pair, rtol=1e-5, atol=1e-6)


def test_empty_parameters_and_no_arrays_at_all():
    empty = ag.Parameter(jnp.zeros((0, 3)))
    optimizer = ag.Optimizer(optax.adam(0.1), [empty])
    gradient = ag.grad(lambda: empty.value.sum(), None, weights=[empty])
    assert ag.compile(lambda: optimizer.update(gradient()), memory_budget="min")() is None
    assert (empty.value.shape, optimizer.state[0].count.value) == ((0, 3), 1)
    assert ag.compile(lambda tree: tree)({"nothing": []}) == {"nothing": []}
