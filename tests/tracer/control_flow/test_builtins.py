"""A builtin on a traced count gives Python's result, or an error with the user's line."""

import math

import jax
import jax.numpy as jnp
import pytest

import anfgrad as ag
from anfgrad.tracer.control_flow.conversion import convert
from tests.support.control_flow import agrees, failure_at_run_time, staged


def count(x):
    n = 0
    while x > 0:
        x, n = x - 1, n + 5
    return n


@pytest.mark.parametrize(
    "use",
    [
        lambda n: (round(n, -1), round(-n, -1), round(n + 1, ndigits=-1), round(10 * n, -2)),
        lambda n: (round(n), round(n, 2), round(n, -12), round(n / 4), round(n / 2, -1)),
        lambda n: (round(n > 5), round(n > 5, -1), divmod(n > 5, True)),
        lambda n: (divmod(n, -4), divmod(99, n + 1), abs(-n), sum([n > 5, n > 9])),
        lambda n: (pow(n, 2), pow(2, n // 5), pow(base=2.0, exp=-n // 5), pow(3, 4, 5)),
    ],
)
def test_gives_what_python_does(use):
    agrees(lambda x: use(count(x)), *map(float, range(8)))


@pytest.mark.parametrize(
    "use",
    [
        lambda n: pow(n, 2, 7),
        lambda n: round(1.25, n),
        lambda n: hash(n),
        lambda n: {n: 1},
        lambda n: math.trunc(n),
        lambda n: math.floor(n),
        lambda n: int(n),
        lambda n: hex(n),
        lambda n: ascii(n),
        lambda n: n.bit_length(),
        lambda n: jnp.round(n, -1),
    ],
)
def test_is_refused_at_the_users_line(use):
    with pytest.raises((TypeError, NotImplementedError)) as caught:
        ag.compile(lambda x: use(count(x)))(3.0)
    assert str(caught.value).startswith(f"{__file__}:{use.__code__.co_firstlineno}: ")


@pytest.mark.parametrize("sign", [1, -1])
def test_power_that_is_no_int32_fails(sign):
    compiled = staged(lambda x: pow(2, sign * count(x)))
    assert "A traced" in failure_at_run_time(compiled, 8.0)


def test_misspelt_attribute_keeps_its_own_error():
    with pytest.raises(AttributeError):
        jax.make_jaxpr(convert(lambda x: count(x).shaep))(3.0)
