"""Each local rewrite, before and after, and the near misses that it must leave alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core.primitives import add_jaxvals_p

import anfgrad as ag
from anfgrad.ir import ops
from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import START, fresh
from anfgrad.ir.types import TOKEN
from anfgrad.passes.simplify import REWRITES, simplify
from tests.support.graphs import after, graph_of, op_names

ODD = jnp.array([[1.001, -0.0, np.inf], [np.nan, 0.0, -3e38]])
SQUARE = jnp.arange(4.0).reshape(2, 2)
CUBE = jnp.arange(24.0).reshape(2, 3, 4)
INTS = jnp.arange(3)
HALF = SQUARE.astype(jnp.bfloat16)
COMPLEX = jnp.array([complex(np.inf, 1)])
F32, F16, BF16 = np.float32, np.float16, jnp.bfloat16
cast, broadcast = lax.convert_element_type, lax.broadcast_in_dim


def twice(fn, x):
    return fn(x), fn(x)


# The function, its argument, and the operations that are left.
FIRES = {
    "fold arithmetic": (lambda x: x * lax.sub(lax.mul(2.0, 3.0), lax.neg(1.0)), ODD, ["mul"]),
    "fold wraps around": (lambda x: lax.add(np.int8(127), np.int8(1)), ODD, []),
    "fold logic": (lambda x: lax.bitwise_not(lax.lt(1, 2)) | lax.ge(2.0, 2.0), ODD, []),
    "fold clamp": (lambda x: lax.clamp(0, 5, 2), ODD, []),
    "fold cast": (lambda x: cast(lax.add(1, 2), F32), ODD, []),
    "times one": (lambda x: 1 * (x * 1) / 1, ODD, []),
    "times ones": (lambda x: x * jnp.ones_like(x), ODD, []),
    "neutral zeros": (lambda x: -0.0 + (x - 0.0) + -0.0, ODD, []),
    "integer zeros": (lambda x: 0 + (x - 0), INTS, []),
    "zero cotangent": (lambda x: add_jaxvals_p.bind(jnp.zeros_like(x), x), SQUARE, []),
    "negations": (lambda x: lax.neg(-x), ODD, []),
    "nots": (lambda x: ~~x, INTS, []),
    "is the maximum": (lambda x: x == lax.max(x, -x), ODD, ["neg", "ge"]),
    "is the minimum": (lambda x: x == lax.min(-x, x), ODD, ["neg", "le"]),
    "first power": (lambda x: lax.integer_pow_p.bind(x, y=1), ODD, []),
    "known select": (lambda x: jnp.where(False, jnp.exp(x), x), ODD, []),
    "equal cases": (lambda x: lax.select(x > 0, x, x), ODD, []),
    "cast there and back": (lambda x: cast(cast(x, F32), BF16), HALF, []),
    "cast by way of wider": (lambda x: cast(cast(x, F32), F16), HALF, ["convert_element_type"]),
    "reshapes": (lambda x: x.reshape(6)[None].squeeze(0).reshape(3, 2), ODD, ["reshape"]),
    "reshapes cancel": (lambda x: x.reshape(6).reshape(2, 3), ODD, []),
    "transposes": (lambda x: x.transpose(1, 0, 2).transpose(0, 2, 1), CUBE, ["transpose"]),
    "transposes cancel": (lambda x: x.T.T, ODD, []),
    "broadcasts": (
        lambda x: broadcast(broadcast(x, (3, 2), (0,)), (3, 4, 2), (0, 2)),
        INTS,
        ["broadcast_in_dim"],
    ),
    "tiles": (lambda x: lax.tile(lax.tile(x, (2, 1)), (1, 3)), ODD, ["tile"]),
    "one tile": (lambda x: lax.tile_p.bind(x, reps=(1, 1)), ODD, []),
    "trivial reduction": (lambda x: x[None].max(0), ODD, []),
    "sums": (lambda x: x.sum(0).sum(1), CUBE, ["reduce_sum"]),
    "anys": (lambda x: (x > 5).any(1).any(1), CUBE, ["gt", "reduce_or"]),
    "whole slice": (lambda x: lax.slice(x, (0, 0), (2, 3)), ODD, []),
    "lone concatenate": (lambda x: lax.concatenate([x, x[:0]], 0), ODD, []),
    "plain call": (ag.compile(jnp.sin), SQUARE, ["sin"]),
    "known branch": (lambda x: lax.switch(7, [jnp.cos, jnp.sin], x), SQUARE, ["sin"]),
    "common subexpression": (lambda x: twice(lambda x: jnp.sin(x) * 2, x), SQUARE, ["sin", "mul"]),
    "common cell": (lambda x: twice(ag.cell(jnp.sin), x), SQUARE, ["Call"]),
}

MISSES = {
    "overflow": (lambda x: lax.mul(F32(3e38), F32(2)), ODD),
    "is another's maximum": (lambda x: x == lax.max(-x, 1.0), ODD),
    "denormal": (lambda x: lax.mul(F32(1e-30), F32(1e-10)), ODD),
    "times zero": (lambda x: x * 0, ODD),
    "minus itself": (lambda x: x - x, ODD),
    "one over": (lambda x: 1 / x, ODD),
    "plus zero": (lambda x: x + 0.0, ODD[:, 2]),
    "minus negative zero": (lambda x: x - -0.0, ODD[:, 2]),
    "zero minus": (lambda x: 0 - x, INTS),
    "complex times one": (lambda x: x * np.complex64(1), COMPLEX),
    "ones that broadcast": (lambda x: lax.mul(x, jnp.ones(3)), jnp.float32(2)),
    "narrowing cast": (lambda x: cast(cast(x, BF16), F32), ODD),
    "cast by way of an integer": (lambda x: cast(cast(x / 2, np.int32), F32), SQUARE),
    "cast by way of a float": (lambda x: cast(cast(x + 2**24, F32), np.int32), INTS),
    "reshape that transposes": (lambda x: lax.reshape(x, (2, 2), (1, 0)), SQUARE),
    "broadcast that transposes": (lambda x: broadcast(x, (3, 2), (1, 0)), ODD),
    "the same, then a reshape": (lambda x: broadcast(x, (3, 1, 2), (2, 0)).reshape(6), ODD),
    "true broadcast, then a reshape": (lambda x: broadcast(x, (2, 3), (1,)).reshape(6), INTS),
    "maxima": (lambda x: x.max(0).max(0), CUBE),
    "16-bit sums": (lambda x: lax.reduce_sum(lax.reduce_sum(x, [0]), [0]), HALF),
    "sum that is read twice": (lambda x: (y := x.sum(0), y.sum(0)), CUBE),
    "strided slice": (lambda x: lax.slice(x, (0,), (3,), (2,)), INTS),
    "marked calls": (lambda x: ag.cell(jnp.sin)(ag.recompute(jnp.cos)(x)), SQUARE),
    "stop_gradient": (lax.stop_gradient, ODD),
    "custom rule": (jax.nn.relu, SQUARE),
    "signed zeros": (lambda x: (x * 0.0, x * -0.0), SQUARE),
    "effects": (lambda x: twice(lambda x: jax.debug.callback(lambda _: None, x), x), SQUARE),
}


@pytest.mark.parametrize("name", FIRES)
def test_rewrite_fires(name):
    fn, x, left = FIRES[name]
    assert op_names(graph_of(fn, x)) != left
    assert op_names(after(simplify, fn, x)) == left


@pytest.mark.parametrize("name", MISSES)
def test_near_miss_is_left_alone(name):
    fn, x = MISSES[name]
    assert op_names(after(simplify, fn, x)) == op_names(graph_of(fn, x)) != []


def test_rewrites_reach_into_loops():
    loop = lambda x: lax.scan(lambda c, row: (-(-c) + row * 1, None), x[0], x)[0]  # noqa: B002
    assert op_names(after(simplify, loop, SQUARE).nodes[-1].op.graph) == ["add"]


def test_random_draws_and_fences_are_not_shared():
    draws = graph_of(lambda x: twice(lambda x: lax.rng_uniform(x, x + 1, (2,)), x), 0.0)
    assert op_names(simplify(draws)).count("rng_uniform") == 2
    builder, (x,) = Builder(REWRITES), fresh([jax.typeof(ODD)])
    first, second = (builder.emit(ops.Fence(), [x], [x.type], None) for _ in range(2))
    assert first != second


def test_joins_of_tokens_are_flattened():
    builder, (a, b, c) = Builder(REWRITES), fresh([TOKEN] * 3)
    join = lambda *tokens: builder.emit(ops.UpdateState(), tokens, [TOKEN], None)[0]
    assert join(START, a, a) is a
    assert join(START, START) is START
    graph = builder.finish([a, b, c], [join(join(a, b), START, c, a)], "joins")
    assert [node.inputs for node in graph.nodes] == [(a, b, c)]
