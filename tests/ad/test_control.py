"""Reverse mode through calls, branches and loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import anfgrad as ag
from tests.support.gradient_check import check_gradient, check_gradients, random_array

X, W, ROWS = random_array(3), random_array(3, 3), random_array(4, 3)


def layer(x, w):
    return jnp.tanh(w @ x)


def test_calls():
    cell = ag.cell(layer)
    several = ag.cell(lambda x, w: (x, x, jnp.ones(3), layer(x, w), jnp.argmax(x)))
    replayed = ag.recompute(layer, outputs=True)
    kept = ag.recompute(lambda x, w: jnp.sin(ag.no_recompute(layer)(jnp.cos(x), w)))
    cases = {
        "jit": (jax.jit(layer), X, W),
        "one cell, three activities": (lambda x, w: cell(cell(x, W), w) + cell(X, w), X, W),
        "outputs that are inputs, repeats, constants and integers": (several, X, W),
        "one operand twice": (lambda x: ag.cell(lambda a, b: a * jnp.sin(b))(x, x), X),
        "chain of replays": (lambda x, w: replayed(replayed(x, w), w) ** 2, X, W),
        "kept within recomputed": (kept, X, W),
    }
    check_gradients(cases, against_jax=False)


def test_branches():
    def either(x, w, sign):
        return lax.cond(sign * x[0] > 0, layer, lambda x, w: x * x, x, w)

    def one_of_three(x, w, index):
        branches = [lambda: (x, x), lambda: (layer(x, w), jnp.ones(3)), lambda: (w[0] ** 3, x * x)]
        return lax.switch(index + (x[0] > 9), branches)

    def by_platform(x):
        return lax.platform_dependent(x, cpu=jnp.sin, default=jnp.exp)

    cases = {f"cond {s}": (lambda x, w, s=s: either(x, w, s), X, W) for s in (1, -1)}
    cases |= {f"switch {i}": (lambda x, w, i=i: one_of_three(x, w, i), X, W) for i in (-1, 1, 7)}
    check_gradients({**cases, "platform": (by_platform, X)})


def rnn(x, w, rows, **options):
    def step(h, row):
        h = layer(h + row, w)
        return h, (h, row, h.sum())

    return lax.scan(step, x, rows, **options)


def rotating(x):
    """Activity reaches `c`, and a cotangent reaches `a`, only after two trips."""
    step = lambda carry, _: ((carry[2] * 0.9, jnp.sin(carry[0]), carry[1] ** 2), None)
    return lax.scan(step, (x, jnp.ones(3), jnp.zeros(3)), length=5)[0][2]


def with_keys(x):
    def step(carry, _):
        x, key, count = carry
        key, used = jax.random.split(key)
        return (jnp.sin(x) * jax.random.uniform(used, (3,)) + count, key, count + 1), count

    return lax.scan(step, (x, jax.random.key(0), 0), length=3)[0][0]


def nested_scans(x, w, rows):
    return lax.scan(lambda h, row: (rnn(h, w * row, rows)[0], h), x, rows)


SCANS = {
    "forward": (rnn, X, W, ROWS),
    "reversed and unrolled": (lambda *args: rnn(*args, reverse=True, unroll=2), X, W, ROWS),
    "empty": (lambda x, w: rnn(x, w, ROWS[:0]), X, W),
    "only xs": (lambda rows: lax.map(jnp.sin, rows), ROWS),
    "only a constant": (lambda w: rnn(X, w, ROWS)[1][2], W),
    "overwritten carry": (lambda x, r: lax.scan(lambda c, row: (row * x, c), x, r), X, ROWS),
    "rotating": (rotating, X),
    "keys and counters": (with_keys, X),
    "nested": (nested_scans, X, W, ROWS),
}


@pytest.mark.parametrize("name", SCANS)
def test_scan(name):
    check_gradient(*SCANS[name])


def power(x, n):
    return lax.fori_loop(0, n, lambda _, y: y * x, jnp.ones_like(x))


def drift(x, n):
    """Each trip has its own slope, so one that is skipped or misplaced shows."""
    return lax.fori_loop(0, n, lambda i, y: y + 0.01 * jnp.sin(y * x + i), x)


def drift_slope(x, n):
    y, slope = x, 1.0
    for i in range(n):
        y, slope = y + 0.01 * np.sin(y * x + i), slope + 0.01 * np.cos(y * x + i) * (slope * x + y)
    return y, slope


def test_while_of_any_length_from_one_executable():
    with jax.enable_x64(True):
        compiled = ag.compile(ag.value_and_grad(drift))
        for n in [*range(70), 127, 128, 129, 1000, 4097, 20_000]:
            assert_allclose(compiled(0.7, n), drift_slope(0.7, n), rtol=1e-8, err_msg=f"{n} trips")


def test_while_memory_does_not_depend_on_the_trip_count():
    loss = lambda x, n: drift(x, n).sum()
    assert ag.compile(ag.grad(loss)).explain(jnp.ones(1024), 10**6).peak_bytes < 200 * 4096


def test_second_derivative_of_while():
    compiled = ag.compile(ag.grad(ag.grad(power)))
    for n in (0, 1, 2, 5, 100):
        assert_allclose(compiled(1.01, n), n * (n - 1) * 1.01 ** (n - 2), rtol=1e-4)


def test_nested_while():
    def triangle(x, n):
        return lax.fori_loop(0, n, lambda i, y: y * power(x, i), 1.0)

    compiled = ag.compile(ag.grad(triangle))
    for n in (0, 1, 4, 40):
        exponent = n * (n - 1) // 2
        assert_allclose(compiled(1.001, n), exponent * 1.001 ** (exponent - 1), rtol=1e-3)


def test_while_under_vmap_in_either_order():
    x, n = jnp.array([1.1, 0.9, 1.01, 2.0]), jnp.array([0, 3, 70, 1])
    expected = n * x ** (n - 1.0)
    outside = jax.vmap(ag.grad(power))
    assert_allclose(ag.compile(outside)(x, n), expected, rtol=1e-4)
    inside = ag.grad(lambda x: jax.vmap(power)(x, n).sum())
    assert_allclose(ag.compile(inside)(x), expected, rtol=1e-4)


def test_finished_lane_leaks_no_nan():
    def shrink(x, step):
        return lax.while_loop(lambda y: y > 0, lambda y: jnp.sqrt(y) - step, x)

    loss = lambda x, step: jax.vmap(shrink, (0, None))(x, step).sum()
    of_x, of_step = ag.compile(ag.grad(loss, (0, 1)))(jnp.array([-1.0, 1.0, 36.0]), 2.0)
    assert_allclose(of_x, [1, 0.5, 1 / 48], rtol=1e-6)
    assert_allclose(of_step, -2.25)


def spend(w, y, left):
    """Once `left` is used up, one more trip would take the root of zero, or of less."""
    while left > 0:
        y = y + 0.1 * jnp.tanh(w @ jnp.sqrt(left * (1 + y * y)))
        left = left - jnp.minimum(left, 1 + y[0] ** 2)
    return y.sum()


def spend_with_lax(w, y, end):
    def trip(carry):
        i, y = carry
        return i + 1, y + 0.1 * jnp.tanh(w @ jnp.sqrt((end - i) * (1 + y * y)))

    return lax.while_loop(lambda carry: carry[0] < end, trip, (0, y))[1].sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("solve", "limits"), [(spend, [0.5, 4.0, 0.0, -1.0]), (spend_with_lax, [1.0, 4.0, 2.0, 3.0])]
)
def test_finished_lane_leaks_no_nan_through_a_shared_matrix(solve, limits):
    # JAX keeps an array in 64 bits once it has been traced so, as `W` is by other tests.
    w, rows, limits = (jnp.asarray(np.float32(x)) for x in (W, ROWS, limits))
    together = lambda w, rows: jax.vmap(solve, (None, 0, 0))(w, rows, limits).sum()
    apart = lambda w, rows: sum(solve(w, *lane) for lane in zip(rows, limits))
    curvature = lambda grad, f: grad(lambda w: (grad(f)(w, rows) ** 2).sum())(w)
    with jax.disable_jit():
        expected = *jax.grad(apart, (0, 1))(w, rows), curvature(jax.grad, apart)
    found = ag.compile(lambda: (*ag.grad(together, (0, 1))(w, rows), curvature(ag.grad, together)))
    for ours, theirs in zip(found(), expected, strict=True):
        assert np.isfinite(theirs).all()
        assert_allclose(ours, theirs, rtol=1e-3, atol=1e-5)


def test_a_lane_s_clock_stays_out_of_the_derivative():
    def grow(w, trips):
        trip = lambda c: (jnp.nextafter(c[0] + 1, 9), c[1] * w * jnp.sqrt(c[0]) + w)
        return lax.while_loop(lambda c: c[0] < trips, trip, (0.0, 1.0))[1]

    total = lambda w: jax.vmap(grow, (None, 0))(w, jnp.array([2, 3])).sum()
    expected = jax.jacfwd(total)(0.5)
    assert_allclose([jax.jacfwd(ag.compile(total))(0.5), ag.grad(total)(0.5)], expected, rtol=1e-5)


def test_a_lane_with_no_trip_borrows_no_carry_that_its_own_constants_refuse():
    def climb(w, y, floor, trips):
        return lax.fori_loop(0, trips, lambda _, y: y + 0.1 * w @ jnp.log(y - floor), y).sum()

    ys, floors = jnp.array([[1.0] * 3, [9.0] * 3]), jnp.array([0.0, 8.0])
    total = lambda w: jax.vmap(climb, (None, 0, 0, 0))(w, ys, floors, jnp.array([2, 0])).sum()
    assert_allclose(ag.grad(total)(W), jax.grad(climb)(W, ys[0], 0.0, 2), rtol=1e-4, atol=1e-6)


def test_lanes_may_be_split_over_an_explicit_axis():
    with jax.set_mesh(jax.make_mesh((2,), ("d",))):
        x = jax.device_put(np.array([3.0, 20.0], np.float32), jax.P("d"))
        halve = lambda x: lax.while_loop(lambda y: y > 1, lambda y: y / 2, x)
        assert np.asarray(ag.compile(jax.vmap(halve))(x)).tolist() == [0.75, 0.625]


def test_lanes_carry_nothing_more_where_no_gradient_is_taken():
    step = ag.compile(jax.vmap(spend_with_lax, (None, 0, 0)))
    graph = step.explain(W, ROWS, jnp.arange(4)).stages[-1].graph
    (loop,) = (node for node in graph.nodes if node.op.name == "While")
    assert len(loop.outputs) == 3  # The lanes' flags, `i` and `y`.


def test_while_with_keys_an_inactive_carry_and_a_test_on_the_argument():
    def noisy(x, loop):
        def step(carry):
            i, key, y, z = carry
            key, used = jax.random.split(key)
            return i + 1, key, z * jax.random.uniform(used), y + x * z

        return loop(lambda carry: carry[0] < 2 * x, step, (0, jax.random.key(1), 1.0, 2.0))[2]

    def python_loop(test, step, carry):
        while test(carry):
            carry = step(carry)
        return carry

    expected = jax.grad(noisy)(2.2, python_loop)
    assert_allclose(
        ag.compile(ag.grad(lambda x: noisy(x, lax.while_loop)))(2.2), expected, rtol=1e-5
    )


def test_while_within_scan_cond_and_recompute():
    def f(x, counts):
        guarded = ag.recompute(lambda y, n: lax.cond(n > 1, power, lambda y, n: y, y, n))
        return lax.scan(lambda y, n: (guarded(y, n), None), x, counts)[0]

    assert_allclose(ag.compile(ag.grad(f))(1.1, jnp.array([2, 0, 3])), 6 * 1.1**5, rtol=1e-5)


def test_print_in_a_loop_runs_once_for_each_trip():
    seen = []

    def step(i, y):
        jax.debug.callback(lambda i: seen.append(int(i)), i, ordered=True)
        return y * y

    slope = ag.compile(ag.grad(lambda x, n: lax.fori_loop(0, n, step, x)))(1.0, 3)
    jax.effects_barrier()
    assert (slope, seen) == (8.0, [0, 1, 2])


def test_effect_in_a_loops_test_runs_once_for_each_test():
    seen = []

    def test(y):
        jax.debug.callback(lambda y: seen.append(float(y)), y, ordered=True)
        return y < 10

    slope = ag.compile(ag.grad(lambda x: lax.while_loop(test, lambda y: y * x, x)))(2.0)
    jax.effects_barrier()
    assert (slope, seen) == (32.0, [2, 4, 8, 16])


def test_gradient_within_scan_and_vmap():
    def accumulated(system, w):
        of_row = system.grad(lambda w, row: layer(row, w).sum())
        total = lax.scan(lambda total, row: (total + of_row(w, row), None), 0 * w, ROWS)[0]
        return jnp.sum(total * jax.vmap(of_row, (None, 0))(w, ROWS))

    found = ag.compile(ag.grad(lambda w: accumulated(ag, w)))(W)
    assert_allclose(found, jax.jit(jax.grad(lambda w: accumulated(jax, w)))(W), atol=1e-4)
