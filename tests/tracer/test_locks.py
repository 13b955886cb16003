"""A thread that traces or compiles stops only the threads that update the same state."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import anfgrad as ag
from anfgrad.tracer import locks
from anfgrad.tracer.control_flow import recompile
from anfgrad.tracer.control_flow.conversion import convert

PATIENCE = 60  # Seconds. Only a test that fails waits for so long.
_lengths = itertools.count(101)  # A new shape is in nobody's cache of programs.


class Counter(nnx.Module):
    def __init__(self):
        self.count = nnx.Variable(jnp.float32(0))

    def __call__(self):
        self.count[...] += 1


class Gate:
    """Stops the first thread that reaches it, until it is opened."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def stop(self):
        if not self.reached.is_set():
            self.reached.set()
            self.opened.wait()

    def before(self, function):
        def gated(*args, **kwargs):
            self.stop()
            return function(*args, **kwargs)

        return gated

    @contextlib.contextmanager
    def holding(self, work):
        """Gives a pool of threads while `work` is stopped here, and lets it finish afterwards."""
        with ThreadPoolExecutor(3) as pool:
            held = pool.submit(work)
            try:
                assert self.reached.wait(PATIENCE)
                yield pool
            finally:
                self.opened.set()
            held.result()


def signal_on_wait(monkeypatch):
    """A semaphore that is released each time that a claim has to wait."""
    waits, blocker = threading.Semaphore(0), locks.Claim._blocker

    def spy(claim):
        if found := blocker(claim):
            waits.release()
        return found

    monkeypatch.setattr(locks.Claim, "_blocker", spy)
    return waits


def nnx_step():
    counter, x = Counter(), jnp.ones(next(_lengths))
    step = ag.compile(lambda counter, x: counter() or x.sum())
    return lambda: step(counter, x), lambda: counter.count[...], lambda: step(counter, x)


def eager_gradient():
    count, x = ag.Parameter(0.0), jnp.ones(next(_lengths))
    gradient = ag.grad(lambda x: count.assign_add(1) or (x * x).sum())
    tick = ag.compile(lambda: count.assign_add(1))
    tick.explain()
    return lambda: gradient(x), lambda: count.value, tick


@pytest.mark.parametrize("make", [nnx_step, eager_gradient])
def test_other_state_is_updated_while_a_thread_compiles(make, monkeypatch):
    parameter, counter = ag.Parameter(0), Counter()
    with_parameter = ag.compile(lambda: parameter.assign_add(1))
    with_module = ag.compile(lambda counter: counter())
    steps = lambda: (with_parameter(), with_module(counter))
    steps()
    (slow, count, _), gate = make(), Gate()
    monkeypatch.setattr(jax.stages.Lowered, "compile", gate.before(jax.stages.Lowered.compile))
    with gate.holding(slow) as pool:
        pool.submit(steps).result(PATIENCE)
    assert (parameter.value, counter.count[...], count()) == (2, 2, 1)


@pytest.mark.parametrize("make", [nnx_step, eager_gradient])
def test_the_same_state_waits_for_a_thread_that_compiles(make, monkeypatch):
    (slow, count, other), gate, waits = make(), Gate(), signal_on_wait(monkeypatch)
    monkeypatch.setattr(jax.stages.Lowered, "compile", gate.before(jax.stages.Lowered.compile))
    with gate.holding(slow) as pool:
        waiting = pool.submit(other)
        assert waits.acquire(timeout=PATIENCE)
    waiting.result()
    assert count() == 2


def test_an_eager_optimizer_holds_only_its_own_parameters(monkeypatch):
    weight, other, gate = ag.Parameter(1.0), ag.Parameter(0), Gate()
    waits = signal_on_wait(monkeypatch)
    optimizer = ag.Optimizer(optax.stateless(gate.before(lambda grads, _: grads)), weight)
    with gate.holding(lambda: optimizer.update(jnp.float32(1))) as pool:
        pool.submit(other.assign_add, 1).result(PATIENCE)
        pool.submit(weight.assign, 7.0)
        assert waits.acquire(timeout=PATIENCE)
    assert (weight.value, other.value) == (7, 1)


def test_an_interpreted_step_holds_only_its_own_parameters():
    count, other, gate = ag.Parameter(0), ag.Parameter(0), Gate()
    step = ag.compile(lambda: (count.assign_add(1), jax.debug.callback(gate.stop)), interpret=True)
    with gate.holding(step) as pool:
        pool.submit(other.assign_add, 1).result(PATIENCE)
    assert (count.value, other.value) == (1, 1)


def test_a_function_is_converted_while_another_thread_converts_it(monkeypatch):
    def fold(x):
        return x if x > 0 else -x

    own, gate = fold.__code__, Gate()
    monkeypatch.setattr(recompile, "find_definition", gate.before(recompile.find_definition))
    trace = lambda: jax.make_jaxpr(convert(fold))(1.0)
    with gate.holding(trace) as pool:
        assert "cond" in str(pool.submit(trace).result(PATIENCE))
    assert fold.__code__ is own


def test_a_thread_that_claims_again_goes_behind_one_that_waits(monkeypatch):
    shared, order, gate, waits = [object()], [], Gate(), signal_on_wait(monkeypatch)

    def take_turn(name):
        with locks.Claim(lambda: shared):
            gate.stop()
            with locks.Claim(lambda: shared):
                order.append(name)

    with gate.holding(lambda: (take_turn("loop"), take_turn("loop"))) as pool:
        pool.submit(take_turn, "other")
        assert waits.acquire(timeout=PATIENCE)
    assert order == ["loop", "other", "loop"]


def test_a_call_that_fails_gives_up_its_claim():
    counter = Counter()
    with pytest.raises(TypeError):
        ag.compile(lambda counter: counter.count + "text")(counter)
    counter.tags = {"unhashable"}
    with pytest.raises(ag.CompileError):
        ag.compile(lambda counter: counter())(counter)
    assert not locks._claims


@pytest.mark.parametrize("count", [2, 3])
def test_threads_trace_functions_that_call_each_other_in_a_ring(count):
    all_tracing, results = threading.Barrier(count), []

    def calling(other):
        def fn(x, depth):
            if depth == count:
                all_tracing.wait(PATIENCE)
            return steps[other](x, depth - 1) + 1 if depth else x

        return ag.compile(fn, static_argnums=1)

    def run(step):
        results.append(step(0.0, count))

    steps = [calling((i + 1) % count) for i in range(count)]
    threads = [threading.Thread(target=run, args=(step,), daemon=True) for step in steps]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE)
    assert results == [count] * count


def test_a_known_signature_runs_while_a_thread_traces_another():
    gate = Gate()
    step = ag.compile(lambda x, waits: gate.stop() if waits else x, static_argnums=1)
    step(1.0, False), step(1, False)
    with gate.holding(lambda: step(1.0, True)) as pool:
        assert pool.submit(step, 2.0, False).result(PATIENCE) == 2
