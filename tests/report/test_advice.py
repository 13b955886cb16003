"""A refusal accounts for the smallest peak, says why each part stays, and names what would help."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import anfgrad as ag
from anfgrad.report.floor import Floor
from tests.support.budgets import bytes_of, layers, printing_rule, rows, stack
from tests.support.layers import cheap_launches

UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20}


def refusal(step, *args, **options):
    with pytest.raises(ag.MemoryBudgetError) as raised:
        ag.compile(step, memory_budget=100, **options).explain(*args)
    return raised.value


def descent(weights, x, optimizer=optax.sgd(0.1)):  # noqa: B008
    updates, _ = optimizer.update(ag.grad(stack)(weights, x), optimizer.init(weights))
    return optax.apply_updates(weights, updates)


def accumulation(weights, x):
    add = lambda total, x: (jax.tree.map(jnp.add, total, ag.grad(stack)(weights, x)), None)
    return lax.scan(add, jax.tree.map(jnp.zeros_like, weights), jnp.stack([x, -x]))[0]


@pytest.mark.parametrize("donated", [(), (0,)])
@pytest.mark.parametrize("step", [descent, accumulation])
def test_the_rows_add_up_to_the_peak(step, donated):
    args = layers(8), rows()
    with cheap_launches():
        error = refusal(step, *args, donate_argnums=donated)
        program = (
            ag.compile(step, memory_budget="min", donate_argnums=donated).explain(*args)._program
        )
    holdings = Floor(program).holdings
    captured = 4 * len(program.schedule.constants)
    assert min(each.size for each in holdings) >= 0
    assert bytes_of(args) + captured + sum(each.size for each in holdings) == error.minimum_bytes
    shown = re.findall(r"^ +([\d.]+) (\w+)  (.*)", str(error), re.MULTILINE)
    total = sum(float(number) * UNITS[unit] for number, unit, _ in shown)
    assert total == pytest.approx(error.minimum_bytes, rel=0.01)
    working = [text for _, _, text in shown if ": " in text]
    assert working and all(re.search(r"\w+\.py:\d+: ", text) for text in working)
    assert not re.search("Scan|Fence|Call", str(error))


def test_donating_is_advised_only_where_it_would_help():
    args = layers(8), rows()[:4]
    assert "donate_argnums" in str(refusal(descent, *args))
    assert "donate_argnums" not in str(refusal(descent, *args, donate_argnums=0))


def test_gradients_that_wait_for_a_global_norm_are_named():
    clipped = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1))
    args = layers(12), rows()[:2]
    with cheap_launches():
        waiting = refusal(lambda *args: descent(*args, clipped), *args, donate_argnums=0)
        prompt = refusal(descent, *args, donate_argnums=0)
    assert "waits for the others" in str(waiting) and "its own norm" in str(waiting)
    assert "its own norm" not in str(prompt)


def experts(w, x):
    return jnp.tanh(lax.ragged_dot(x, w, jnp.full(4, len(x) // 4))).sum()


def test_an_operation_that_cannot_be_sliced_is_named_with_its_line():
    message = str(refusal(ag.grad(experts), jnp.ones((4, 8, 64)), jnp.ones((1024, 8))))
    line = f"test_advice.py:{experts.__code__.co_firstlineno + 1}"
    assert re.search(rf"{line}: .*`ragged_dot\w*`, which cannot run in slices", message)
    assert re.search(rf"Give `ragged_dot\w*` at \S*{line} fewer rows", message)


@pytest.mark.parametrize(
    ("grad", "inner", "is_blamed"),
    [
        (jax.grad, printing_rule, True),
        (lambda f: lambda x: lax.map(jax.jit(jax.grad(f)), x), printing_rule, True),
        (jax.grad, jax.nn.relu, False),
        (ag.grad, printing_rule, False),
    ],
)
def test_only_a_gradient_that_cannot_be_planned_is_blamed(grad, inner, is_blamed):
    error = refusal(grad(lambda x: (inner(x) ** 3).sum()), jnp.ones((8, 8)))
    assert ("Use ag.grad" in str(error)) == is_blamed
    assert f"{error.minimum_bytes} bytes" in str(error)
