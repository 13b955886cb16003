"""What anfgrad leans on in JAX's symbolic dimensions."""

import jax
import jax.numpy as jnp
import pytest
from jax import core, lax

from anfgrad.ir.lengths import Bucket, Length, Lengths, Range, UnmaskableError, value_of

EXPRESSIONS = [
    lambda n, m, *_: 2 * n - 1,
    lambda n, m, *_: 40 - n,
    lambda n, m, *_: -n * m + n**2 + 7,
    lambda n, m, *_: (n + 1) // 2 + 100 // m,
    lambda n, m, *_: n % 3 + 50 % m + divmod(n, 4)[0],
    lambda n, m, least, most: least(n, 11) + most(5, m),
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_arithmetic_gives_lengths_that_can_be_evaluated_and_bounded(expression):
    found = expression(*Lengths([Range(1, None)] * 2).dimensions, core.min_dim, core.max_dim)
    assert type(found) is Length
    values = {(n, m): expression(n, m, min, max) for n in range(9, 17) for m in range(3, 9)}
    assert {pair: value_of(found, pair) for pair in values} == values
    assert Bucket([(9, 16), (3, 8)]).bounds(found) == (min(values.values()), max(values.values()))
    assert jax.jit(lambda *lengths: value_of(found, lengths))(10, 7) == values[10, 7]


def test_a_length_is_a_weak_integer_to_jax():
    def numbers(x):
        (n,) = x.shape
        return (
            x * n,
            jnp.asarray(n),
            jnp.full((2,), n),
            n**0.5,
            lax.fori_loop(0, n, lambda i, c: c, 0),
        )

    (n,) = Lengths([Range(1, None)]).dimensions
    symbolic, exact = (
        jax.eval_shape(numbers, jax.ShapeDtypeStruct((k,), "bfloat16")) for k in (n, 3)
    )
    assert [(x.dtype, x.weak_type) for x in symbolic] == [(x.dtype, x.weak_type) for x in exact]


@pytest.mark.parametrize(
    "test",
    [lambda n: n == 6, lambda n: (2, n) != (2, 6), lambda n: n in [6.0], lambda n: bool(n % 6)],
)
def test_an_answer_that_may_be_wrong_is_checked(test):
    lengths = Lengths([Range(1, None)])
    assert test(*lengths.dimensions) == test(5)
    lengths.check([5])
    with pytest.raises(UnmaskableError, match="test_lengths.py"):
        lengths.check([6])


def test_jax_s_own_comparisons_are_not():
    lengths = Lengths([Range(1, None)])
    jax.eval_shape(lambda x: x[:, None] + x, jax.ShapeDtypeStruct(lengths.dimensions, "float32"))
    assert lengths.nonzero == {}
