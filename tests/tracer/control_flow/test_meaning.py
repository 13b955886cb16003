"""Converted code on traced values gives what plain Python gives."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from anfgrad.tracer.control_flow.conversion import convert
from tests.support.control_flow import agrees, failure_at_run_time, load, marked_line, staged


def elif_chain(x):
    if x > 2:
        y = x * x
    elif x > 0:
        y = 1
    else:
        y = -x
    return y


def expressions(x):
    inside = 0 < x <= 2 < 3
    return (x if x > 1 else -x), (x > 0 and x < 2), (x or 7.0), (x and 3), not x, inside


def python_bools_add_up(x):
    flag = False
    if x > 0:
        flag = True
    twice = flag
    twice += flag
    k = 2 if x > 1 else 1
    derived = (k > 0) + (k > 1), (flag & flag) + flag, flag * flag + flag, (0 < k < 3) + flag
    return derived, (not x) + (not x), flag + flag, -flag, twice, bool(x) + bool(x)


def extremes(x):
    return min(x, 1.0), max(0.5, x, -x), max([x, 2 * x])


def loop_else(x):
    for k in range(3):
        if x > k + 1:
            continue
        if x > k:
            break
    else:
        return -x
    return x + k


def break_in_else_leaves_the_outer_loop(x):
    total = 0
    for i in range(3):
        while x < 2:
            x += 1
            if x > 1.2:
                break
        else:
            break
        total += i + 1
    return total + x


def concrete_then_traced(x):
    error, trips = float("inf"), 0
    while error > 0.1:
        trips += 1
        error = abs(x) / 2**trips
    return trips


def do_while(x):
    while True:
        y = x * x + 1.5
        if y > 20:
            return y
        x = y


def walrus_in_test(x):
    while (y := x * x + 1.5) < 20 and x < 100:
        x = y
    return x + y


def long_range_with_break(x):
    for k in range(100_000):  # noqa: B007
        x = x + 1.0
        if x > 30:
            break
    return x + k


def long_range_that_indexes_a_list(x):
    steps = [0.5 * k for k in range(20)]
    for k in range(20):
        x = x + steps[k]
        if x > 5:
            break
    return x


def pairs_with_break(x):
    for index, (step, row) in enumerate(zip([1.0, 2.0, 3.0], jnp.arange(3.0))):
        if x + step > 2.5:
            return x * index + row
    return x


def pytree_state(x):
    state = {"z": x, "a": (0, None, "name")}
    while state["z"] < 3:
        state = {"z": state["z"] + 1, "a": (state["a"][0] + 0.5, None, "name")}
    return next(iter(state.values())), state["a"][0]


def dead_temporaries_may_disagree(x):
    t = "unused"
    if x > 0:
        t = jnp.ones(3) * x
        x = t.sum()
    while x < 4:
        t = jnp.ones(2)
        x = x + t.sum()
    return x


def constants_stay_python(x):
    size = 3
    if x > 0:
        size = 3
    while x < 2:
        size, x = 3, x + 1
    if x > 9:
        size = 5
        return x
    return x + jnp.ones(size).sum()


def bound_on_the_paths_that_read_it(x):
    if x > 0:
        y = 2 * x
    if x > 1:
        return y
    return x


def bound_in_some_trip(x):
    while x < 5:
        if x < 4:
            y = x
        x += 1
    return y


def inside_with_and_try(x):
    with jax.named_scope("scope"), contextlib.nullcontext():
        try:
            if x > 1:
                return x
            x = x * 3
        except KeyError:
            x = 0.0
        finally:
            y = 2
    return x + y


def caught_within_the_branch(x):
    if x > 0:
        try:
            x = x * {}["missing"]
        except KeyError as error:
            x = x + len(error.args)
    return x


def fresh_objects_may_change(x):
    if x > 0:
        terms = []
        for k in range(3):
            terms.append(x * k)
        x = sum(terms)
    return x


def bounded_recursion(x, depth=3):
    if depth and x < 2:
        return bounded_recursion(x + 1, depth - 1)
    return x


def closure_sees_the_joined_value(x):
    y = 0.0
    get = lambda: y
    if x > 0:
        y = x
    return get()


def generator_with_a_branch(x):
    def values():
        for k in range(2):
            y = x
            if x > k:
                y = -x
            yield y

    return sum(values())


def match_with_branches(x, mode=("scale", 2)):
    match mode:
        case ("scale", factor):
            if x > 0:
                return x * factor
        case _:
            return 0.0
    return -x


def random_keys(x):
    key = jax.random.key(0)
    while x < 2:
        key, subkey = jax.random.split(key)
        x = x + 1 + jax.random.uniform(subkey)
    return x


@pytest.mark.parametrize(
    "function",
    [
        elif_chain,
        expressions,
        python_bools_add_up,
        extremes,
        loop_else,
        break_in_else_leaves_the_outer_loop,
        concrete_then_traced,
        do_while,
        walrus_in_test,
        long_range_with_break,
        long_range_that_indexes_a_list,
        pairs_with_break,
        pytree_state,
        dead_temporaries_may_disagree,
        constants_stay_python,
        bound_on_the_paths_that_read_it,
        bound_in_some_trip,
        inside_with_and_try,
        caught_within_the_branch,
        fresh_objects_may_change,
        bounded_recursion,
        closure_sees_the_joined_value,
        generator_with_a_branch,
        match_with_branches,
        random_keys,
    ],
)
def test_agrees_with_python(function):
    agrees(function, -1.5, 0.0, 0.5, 1.5, 3.5)


def test_traced_ranges():
    def digits(start, stop, step):
        forward = backward = 0
        for k in range(start, stop, step):
            forward = 10 * forward + k
        for k in reversed(range(start, stop, step)):
            backward = 10 * backward + k
        return forward, backward

    agrees(digits, (0, 4, 1), (1, 8, 3), (7, 1, -2), (3, 3, 1), (5, 2, 1), (2, 5, -1))


def test_python_numbers_stay_weak():
    def f(x, n):
        scale = 1
        for k in range(n):
            scale = scale * 0.5 + k
        return x * scale

    result = staged(f)(jnp.ones(2, jnp.bfloat16), jnp.int32(2))
    assert result.dtype == jnp.bfloat16
    assert result[0] == 1.25


def test_an_untaken_branch_leaks_no_nan():
    def f(x):
        return jnp.sqrt(x) if x > 0 else 2 * x

    slopes = jax.vmap(jax.grad(convert(f)))(jnp.array([-1.0, 0.0, 4.0]))
    np.testing.assert_allclose(slopes, [2.0, 2.0, 0.25])


def test_under_vmap_a_lane_skips_the_loops_and_asserts_of_other_paths():
    def f(x):
        if x > 0:
            assert x > 0
            while x < 10:  # Endless for the negative lane.
                assert x < 10
                x = x * 2
        return x

    np.testing.assert_allclose(jax.jit(jax.vmap(convert(f)))(jnp.array([-1.0, 1, 7])), [-1, 16, 14])


def test_assert_fails_at_run_time_with_its_line_and_message():
    def f(x):
        assert x > 0, f"x is {x:.2f}"  # here
        return x

    compiled = staged(f)
    assert compiled(2.0) == 2.0
    assert f"{marked_line(f)}: x is -1.00" in failure_at_run_time(compiled, -1.0)


def test_a_false_assert_under_a_traced_condition_waits_for_run_time():
    def f(x):
        if x < 0:
            assert x.ndim == 5  # here
        return x

    compiled = staged(f)
    assert compiled(2.0) == 2.0
    assert f"{marked_line(f)}: x.ndim == 5" in failure_at_run_time(compiled, -1.0)


def count_equations(jaxpr):
    inner = (j for e in jaxpr.eqns for j in jax.extend.core.jaxprs_in_params(e.params))
    return len(jaxpr.eqns) + sum(map(count_equations, inner))


@pytest.mark.parametrize("action", ["x = jnp.sin(x)", "return jnp.sin(x)"])
def test_a_hundred_ifs_give_a_program_of_linear_size(tmp_path, action):
    def size(count):
        ifs = "".join(f"    if x > {k}:\n        {action}\n    x = x - 1\n" for k in range(count))
        source = f"import jax.numpy as jnp\ndef f(x):\n{ifs}    return x\n"
        f = load(tmp_path / f"ifs{count}.py", source)["f"]
        return count_equations(jax.make_jaxpr(convert(f))(1.0).jaxpr)

    assert size(100) <= 5.5 * size(20)


def factorial(n):
    product = 1
    for k in range(1, n + 1):
        product *= k  # here
    return product


def tripled(n):
    value = 1
    for _ in range(2 * n - 6):
        value = 3 * value + 1  # here
    return value


def power_of_two(n):
    return 2 ** (30 if n < 13 else 31)  # here


def shifted(n):
    return 1 << (30 if n < 13 else 31)  # here


@pytest.mark.parametrize("function", [factorial, tripled, power_of_two, shifted])
def test_a_python_int_never_wraps_around_in_a_product(function):
    compiled = staged(function)
    assert compiled(12) == function(12)
    assert f"{marked_line(function)}: A traced Python int" in failure_at_run_time(compiled, 13)
