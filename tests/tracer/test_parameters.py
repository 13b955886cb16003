"""Parameters have the effects that they have in plain Python."""

import copy
import functools
import inspect
import re
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from numpy.testing import assert_allclose, assert_array_equal

import anfgrad as ag
from anfgrad.backend_xla.schedule import Schedule

X = np.array([2.0, 6.0], np.float32)
RUNNERS = {
    "eager": lambda fn: fn,
    "compiled": ag.compile,
    "interpreted": ag.compile(interpret=True),
    "min": ag.compile(memory_budget="min"),
    "1MiB": ag.compile(memory_budget="1MiB"),
}
MARKS = {
    "plain": lambda fn: fn,
    "cell": ag.cell,
    "recompute": ag.recompute,
    "outputs": ag.recompute(outputs=True),
    "checkpoint": jax.checkpoint,
}


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("mark", MARKS)
def test_running_statistic_is_updated_once(runner, mark):
    stat = ag.Parameter(0.0)

    def f(x):
        old = stat.value
        stat.assign(0.5 * old + 0.5 * x.mean())
        return ((x - old) ** 2).sum()

    step = RUNNERS[runner](ag.value_and_grad(MARKS[mark](f)))
    value, gradient = step(X)
    assert (value, gradient.tolist(), stat.value) == (40, [4, 12], 2)
    value, gradient = step(X)
    assert (value, gradient.tolist(), stat.value) == (16, [0, 8], 3)


@pytest.mark.parametrize("mark", ["plain", "cell"])
def test_a_read_sees_a_write_through_an_alias(mark):
    p, q, r = ag.Parameter(1.0), ag.Parameter(10.0), ag.Parameter(100.0)

    @ag.compile
    @MARKS[mark]
    def f(a, b):
        a.assign_add(1)
        r.assign_add(1)
        return b.value

    assert [f(p, q), f(p, p), f(q, p), f(p, r), f(r, r), f(p, q)] == [10, 3, 3, 104, 106, 11]


def test_an_assignment_between_calls_needs_no_new_trace():
    scale, traces = ag.Parameter(2.0), []
    f = ag.compile(lambda x: traces.append(1) or x * scale)
    assert f(3.0) == 6
    scale.assign(5)
    assert (f(3.0), traces) == (15, [1])


def test_gradients_flow_through_writes_and_start_from_the_value_on_entry():
    p, unused = ag.Parameter(3.0), ag.Parameter(X)

    def f(x):
        p.assign(p * p * x)
        return p * x

    of_x, of_weights = ag.compile(ag.grad(f, weights={"p": p, "unused": unused}))(2.0)
    assert (of_x, of_weights["p"], p.value) == (36, 24, 18)
    assert_array_equal(of_weights["unused"], [0, 0])
    p.assign(3.0)
    assert ag.compile(ag.grad(ag.grad(f)))(2.0) == 18 == p.value


def test_passed_weights_get_their_own_gradients():
    step = ag.compile(lambda w: ag.grad(lambda: w[0] * w[1] ** 2, None, weights=w)())
    a, b = ag.Parameter(2.0), ag.Parameter(3.0)
    assert [step([a, b]), step([b, a]), step([a, a])] == [[9, 12], [4, 12], [12, 12]]


def _in_cond(action, x):
    for limit in (0, 9, 0, 0):
        lax.cond(x > limit, action, lambda: None)


LOOPS = {
    "cond": _in_cond,
    "scan": lambda action, x: lax.scan(lambda *_: (None, action()), None, length=3),
    "while": lambda action, x: lax.while_loop(lambda i: i <= x, lambda i: action() or i + 1, 0),
}


@pytest.mark.parametrize("loop", LOOPS)
def test_writes_in_branches_and_loops_are_differentiated(loop):
    p, rate = ag.Parameter(5.0), ag.Parameter(1.0)

    def f(x):
        LOOPS[loop](ag.recompute(lambda: p.assign(p * x * rate)), x)
        return p.value

    value, gradients = ag.compile(ag.value_and_grad(f, weights=[p, rate]))(2.0)
    assert (value, gradients, p.value) == (40, (60, [8, 120]), 40)


def test_a_loop_test_reads_and_writes():
    p, tests = ag.Parameter(1.0), ag.Parameter(0)

    def is_small():
        tests.assign_add(1)
        return p < 20

    @ag.compile
    @ag.grad
    def f(x):
        while is_small():
            p.assign(p * x)
        return p.value

    assert (f(3.0), p.value, tests.value) == (27, 27, 4)


def test_dead_writes_and_ordering_leave_nothing_in_the_program():
    p, q = ag.Parameter(1.0), ag.Parameter(1.0)

    @ag.compile
    def f(x):
        p.assign(jnp.sin(x))
        q.assign(jnp.cos(x))
        p.assign(q * 2)

    report = f.explain(1.0)
    assert "UpdateState" in report.ir("capture")
    assert not re.search(r"\bsin\b|UpdateState|token|Load|Assign", report.ir())
    assert p.value == 1


def test_updates_are_in_place_yet_earlier_values_stay_valid():
    start = jnp.zeros(1024)
    p = ag.Parameter(start)
    step = ag.compile(lambda: p.assign_add(1))
    step()
    address = p.storage.array.unsafe_buffer_pointer()
    p.storage.array.block_until_ready()
    step()
    assert p.storage.array.unsafe_buffer_pointer() == address
    assert step.explain().peak_bytes < 1.5 * start.nbytes
    earlier = p.value
    step(), step()
    assert (start[0], earlier[0], p.value[0]) == (0, 2, 4)


@pytest.mark.parametrize("interpret", [False, True])
def test_an_array_with_two_holders_is_never_overwritten(interpret):
    ps = a, b, c, d, e = [ag.Parameter(X * i) for i in range(5)]
    constant, argument = jnp.array([7.0, 7.0]), jnp.array([8.0, 8.0])
    bump = ag.compile(lambda: [p.assign_add(1) for p in ps])

    @ag.compile(interpret=interpret)
    def share(x):
        a.assign(x * 2), b.assign(a), c.assign(constant), d.assign(x)
        return a.value, e.value

    bump()
    results = share(argument)
    bump()
    assert [x[0] for x in (*results, constant, argument)] == [16, 9, 7, 8]
    assert [p.value[0] for p in ps] == [17, 17, 8, 9, 10]
    share(argument)
    assert c.value[0] == 7


def test_swapping_and_passing_its_own_value():
    a, b = ag.Parameter(X), ag.Parameter(-X)

    @ag.compile
    def swap(x):
        old = a.value
        a.assign(b + x), b.assign(old)

    swap(a.value), swap(a.value), swap(b.value)
    assert_array_equal([a.value, b.value], [0 * X, X])


def test_a_numpy_array_is_copied():
    source = np.zeros(4096, np.float32)
    p = ag.Parameter(source)
    source += 1
    assert not p.value.any()


def test_operators_read_and_augmented_assignment_writes():
    holder = {"p": (p := ag.Parameter(X))}

    @ag.compile
    def f():
        holder["p"] += 1
        holder["p"] *= 2
        return p == 6, X - p, sum(p)

    equal, difference, total = f()
    assert holder["p"] is p
    assert (equal.tolist(), difference.tolist(), total) == ([True, False], [-4, -8], 20)


@pytest.mark.parametrize("runner", ["eager", "compiled"])
@pytest.mark.parametrize(
    "use",
    [jnp.sin, jnp.sum, jnp.asarray, np.asarray, jax.nn.relu, lax.exp, bool, float]
    + [lambda p: jnp.dot(X, p), lambda p: jnp.stack([p, p]), lambda p: jnp.where(X > 3, p, 0)],
)
def test_a_parameter_in_place_of_an_array_points_at_value(runner, use):
    p = ag.Parameter(X)
    with pytest.raises(TypeError, match=r"\.value"):
        RUNNERS[runner](lambda: use(p))()


@pytest.mark.parametrize("bad", [jnp.zeros(3, int), jnp.zeros(2), 1.5])
def test_a_bad_assignment_names_the_parameter_and_the_line_and_changes_nothing(bad):
    first, count = ag.Parameter(0.0), ag.Parameter(jnp.zeros(2, int), "count")
    line = inspect.currentframe().f_lineno + 1
    f = lambda: (first.assign(1.0), count.assign(bad))
    with pytest.raises(ag.CompileError, match=f"test_parameters.py:{line}: .*'count'"):
        ag.compile(f)()
    assert first.value == 0


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, jax.vmap])
def test_a_write_under_a_jax_transform_is_refused(transform):
    p = ag.Parameter(0.0)
    step = ag.compile(lambda x: p.assign(x) or x)
    with pytest.raises(ag.CompileError, match="Parameter"):
        transform(step)(X if transform is jax.vmap else 1.0)
    assert p.value == 0


def test_ctrl_c_waits_until_the_step_has_finished(monkeypatch, request):
    a, b = ag.Parameter(X), ag.Parameter(X)
    step = ag.compile(lambda: (a.assign_add(1), b.assign_sub(1)))
    step()
    launch, handler = Schedule.__call__, signal.default_int_handler
    # A process that was started in the background ignores Ctrl-C.
    request.addfinalizer(
        functools.partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, handler))
    )

    def interrupted(schedule, arrays):
        outputs = launch(schedule, arrays)
        signal.raise_signal(signal.SIGINT)
        return outputs

    monkeypatch.setattr(Schedule, "__call__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        step()
    assert_array_equal([a.value, b.value], [X + 2, X - 2])
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize("size", [2, 500])
def test_a_failure_at_run_time_says_what_is_lost(size):
    a, b = ag.Parameter(jnp.eye(size)), ag.Parameter(0.0)

    def check(x):
        if x < 0:
            raise ValueError("negative")
        return x

    @ag.compile
    def step(x):
        a.assign(a @ a + 0)
        b.assign_add(io_callback(check, jax.ShapeDtypeStruct((), "float32"), x, ordered=False))

    step(1.0), step(1.0)
    with pytest.raises(Exception, match="(?s)negative.*lost their values"):
        step(-1.0)
    with pytest.raises(RuntimeError, match="Assign it again"):
        _ = b.value
    a.assign(jnp.eye(size)), b.assign(2.0)
    step(1.0)
    assert b.value == 3


def test_threads_lose_no_update():
    count = ag.Parameter(0)
    step = ag.compile(lambda: count.assign_add(1))

    def work():
        for _ in range(100):
            step()
            count.assign_add(1)

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert count.value == 600


def test_sink_and_vjp_write_once():
    total = ag.Parameter(1.0)
    _, outs = ag.sink(lambda c, x: (c, total.assign_add(x) or total.value), 0, X)
    assert outs.tolist() == [3, 9]
    value, pullback = ag.vjp(lambda x: total.assign(total * x) or total * x, 2.0)
    assert_allclose([value, *pullback(1.0), *pullback(2.0), total.value], [36, 36, 72, 18])


def test_a_passed_parameter_keeps_its_name_and_identity():
    w, bias, held = ag.Parameter(1.0, "w"), ag.Parameter(1.0, "bias"), ag.Parameter(1.0, "w")
    frozen = {held}
    for is_decayed in (lambda p: p.name != "bias", lambda p: p not in frozen, lambda p: p is w):
        decay = ag.compile(lambda p, test=is_decayed: p * test(p), interpret=True)
        assert [decay(p) for p in (w, bias, held)] == [is_decayed(p) for p in (w, bias, held)]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_is_a_parameter_of_its_own(duplicate):
    p = ag.Parameter(jax.device_put(1.0, jax.devices()[0]))
    step = ag.compile(lambda: p.assign_add(1))
    step()
    twin = duplicate(p)
    step()
    assert (p.value, twin.value) == (3, 2)


def test_a_parameter_is_never_a_compile_time_constant():
    p = ag.Parameter(1.0)

    def f():
        with jax.ensure_compile_time_eval():
            return p.value

    with pytest.raises(ag.CompileError, match="runs only once"):
        ag.compile(f)()


def test_threads_lose_no_update_in_a_gradient_outside_compile():
    count, together = ag.Parameter(0.0), threading.Barrier(4)

    def f(x):
        count.assign_add(1)
        together.wait()
        return x * x

    threads = [threading.Thread(target=ag.grad(f), args=[1.0]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert count.value == 4
