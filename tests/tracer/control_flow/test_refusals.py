"""What cannot be staged is refused, with the variable's name and the user's line."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import random
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from anfgrad.ir.errors import CompileError
from anfgrad.tracer.control_flow.conversion import convert
from tests.support.control_flow import failure_at_run_time, marked_line, refused, staged

CALLS = 0
HISTORY = []


@dataclasses.dataclass
class Box:
    value: object = 0
    shared = []  # noqa: RUF012


@dataclasses.dataclass(slots=True)
class Slotted:
    value: int = 0


def count_call(_):
    global CALLS
    CALLS += 1


def counter():
    calls = 0

    def bump():
        nonlocal calls
        calls += 1

    return bump


registry = functools.cache(list)
registry()

CHANGES = [
    ([], lambda o: o.append(1), "`thing`"),
    ([0], lambda o: o.__setitem__(0, 1), r"`thing\[0\]`"),
    ({"a": {"b": 0}}, lambda o: o["a"].update(b=1), r"`thing\['a'\]\['b'\]`"),
    (set(), lambda o: o.add(1), "`thing`"),
    (collections.deque(), lambda o: o.append(1), "`thing`"),
    (Box(), lambda o: setattr(o, "value", 1), "`thing.value`"),
    (Box(), lambda o: setattr(o, "other", 1), "`thing.other`"),
    (Box(), lambda o: o.shared.append(1), "`thing.shared`"),
    (Slotted(), lambda o: setattr(o, "value", 1), "`thing.value`"),
    (Box(np.zeros(3)), lambda o: o.value[1:].fill(1), "`thing.value`"),
    (iter([1, 2]), next, "`thing`"),
    (enumerate([1, 2]), next, "`thing`"),
    (itertools.count(), next, "`thing`"),
    (itertools.cycle([1, 2]), next, "`thing`"),
    ((k for k in range(9)), next, "`thing`"),
    (np.random.default_rng(0), lambda o: o.normal(), "`thing`"),
    (random.Random(0), lambda o: o.random(), "`thing`"),
    (None, lambda _: np.random.rand(), "`np.random`"),
    (registry, lambda o: o().append(1), "`thing.*`"),
    (threading.local(), lambda o: setattr(o, "value", 1), "`thing.value`"),
    ({"a": []}.values(), lambda o: next(iter(o)).append(1), "`thing.*`"),
    (jax.tree_util.Partial([].append), lambda o: o(1), "`thing`"),
    (None, lambda _: globals().update(CALLS=CALLS + 1), "`CALLS`"),
    (None, count_call, "`CALLS`"),
    (None, lambda _: HISTORY.append(1), "`HISTORY`"),
    (counter(), lambda bump: bump(), "`calls`"),
]


@pytest.mark.parametrize(("thing", "change", "name"), CHANGES)
def test_a_change_by_a_helper(thing, change, name):
    def f(x):
        if x > 0:  # here
            change(thing)
        return x

    refused(f, 1.0, match=f"{name} is changed in place")


def append_in_loop(x):
    terms = []
    for i in range(x.astype(int)):  # here
        terms.append(x * x * (i + 1))
    return sum(terms)


def append_after_a_traced_exit(x):
    terms = []
    for k in range(3):
        if x > k:  # here
            break
        terms.append(x)
    return sum(terms)


def pop_in_an_expression(x):
    terms = [1.0, 2.0]
    return (x > 0 and terms.pop()) + terms[-1]  # here


def change_of_a_carried_dict(x):
    state = {"x": x}
    while state["x"] < 3:  # here
        state["x"] += 1
    return state["x"]


def change_through_an_alias(x):
    a, b = [1.0], [2.0]
    chosen = a
    if x > 0:  # here
        chosen = b
    chosen[0] = 5.0
    return a[0]


def change_of_a_chosen_array(x):
    a, b = np.zeros(2), np.ones(2)
    chosen = a if x > 0 else b  # here
    a[0] = 5.0
    return chosen


def numpy_alias_updated_in_a_loop(x):
    total = alias = np.zeros(())
    while total < x:
        total += 1  # here
    return alias


def order_of_keys(x):
    table = {"b": x, "a": 2 * x}
    if x > 0:
        table = {"a": x, "b": 2 * x}
    return next(iter(table.values()))  # here


def shapes_disagree(x):
    y = jnp.ones(2)
    if x > 0:
        y = jnp.ones(3)
    return y  # here


def structures_disagree(x):
    best = None
    while x < 3:
        x = x + 1
        if best is None:  # here
            best = x
    return x


def results_disagree(x):
    if x > 0:  # here
        return x, x
    return x


def falls_off_the_end(x):
    if x > 0:  # here
        return x


def read_before_the_first_trip_binds_it(x):
    while x < 3:
        if x > 1:
            x = x + previous  # here  # noqa: F821
        previous = x  # noqa: F841
    return x


def identity_of_a_flag(x):
    flag = False
    if x > 0:
        flag = True
    return 1.0 if flag is True else 2.0  # here


def match_on_a_flag(x):
    match not x:  # here
        case True:
            return 1.0
    return 2.0


def type_of_a_counter(x):
    k = 1 if x > 0 else 2
    return 1.0 if isinstance(k, int) else 2.0  # here


def key_from_a_counter(x):
    k = 1 if x > 0 else 2
    return {"w1": 1.0}.get(f"w{k}", 0.0)  # here


def list_indexed_by_a_counter(x):
    k = 0
    while k < x:
        x = x - [1.0, 2.0][k]  # here
        k += 1
    return x


def caught_outside(x):
    try:
        if x > 0:  # here
            x = {}["missing"]
    except KeyError:
        x = 0.0
    return x


def suppressed_outside(x):
    with contextlib.suppress(Exception):
        if x > 0:  # here
            x = {}["missing"]
    return x


def raises(x):
    if x < 0:
        raise ValueError("negative")  # here
    return x


def return_before_try_else(x):
    try:
        if x > 0:  # here
            return x
    except KeyError:
        pass
    else:
        x = 2 * x
    return x


def yields(x):
    def values():
        if x > 0:  # here
            yield x

    return sum(values())


def leaves_a_generator(x):
    for k in (k for k in range(3)):  # here
        if x > k:
            break
    return x


def leaves_a_shared_iterator(x):
    items = iter([1.0, 2.0, 3.0])
    for _, k in enumerate(items):  # here
        if x > k:
            break
    return sum(items)


def recursion(x):
    if x < 1:  # here
        return x
    return x * recursion(x - 1)


def array_condition(x):
    if jnp.ones(3) > x:  # here
        return x
    return -x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (append_in_loop, "`terms` is changed"),
        (append_after_a_traced_exit, "`terms` is changed"),
        (pop_in_an_expression, "`terms` is changed"),
        (change_of_a_carried_dict, r"`state\['x'\]` is changed"),
        (change_through_an_alias, "which list `chosen` refers to"),
        (change_of_a_chosen_array, "which ndarray"),
        (numpy_alias_updated_in_a_loop, "`total` is a NumPy array"),
        (order_of_keys, "order of the keys in `table`"),
        (shapes_disagree, r"`y` holds float32\[3\] on one side .* float32\[2\]"),
        (structures_disagree, "`best` holds None before a trip"),
        (results_disagree, r"the result holds \(\*, \*\)"),
        (falls_off_the_end, "and None"),
        (read_before_the_first_trip_binds_it, "`previous` is not bound"),
        (identity_of_a_flag, "`flag is True`"),
        (match_on_a_flag, "This match"),
        (type_of_a_counter, "isinstance"),
        (key_from_a_counter, "Formatting"),
        (list_indexed_by_a_counter, "needs a Python int"),
        (caught_outside, "KeyError.* caught outside"),
        (suppressed_outside, "KeyError.* caught outside"),
        (raises, "ValueError.*Use assert"),
        (return_before_try_else, "that has an `else`"),
        (yields, "around a yield"),
        (leaves_a_generator, "a generator"),
        (leaves_a_shared_iterator, "use up `items`"),
        (recursion, "recursion"),
        (array_condition, r"shape \(3,\)"),
    ],
)
def test_refused(function, message):
    refused(function, 2.0, match=message)


def test_a_name_that_the_path_taken_left_unbound_fails_at_run_time():
    def f(x, n):
        for k in range(n):  # noqa: B007
            x = x + 1.0
        return x * k  # here

    compiled = staged(f)
    assert compiled(2.0, 4) == 18.0
    assert f"{marked_line(f)}: `k` is not bound" in failure_at_run_time(compiled, 2.0, 0)


def test_an_int_to_a_negative_traced_power_fails_at_run_time():
    def f(n):
        total = 0
        for k in range(n):
            total += 2 ** (1 - k)  # here
        return total

    compiled = staged(f)
    assert compiled(2) == 3
    assert f"{marked_line(f)}: A traced int" in failure_at_run_time(compiled, 3)


def test_a_function_without_source():
    namespace = {}
    exec("def f(x):\n    return x if x > 0 else -x", namespace)
    assert convert(namespace["f"])(-2.0) == 2.0
    with pytest.raises(CompileError, match="<string>:2: `f` .* no source"):
        jax.make_jaxpr(convert(namespace["f"]))(1.0)
