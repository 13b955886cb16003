"""Random programs of reads, writes, prints, control flow, marks and gradients, against Python.

ANFGRAD_STATE_PROGRAMS sets how many. The model uses no JAX: its derivatives are dual numbers.
"""

import io
import itertools
import math
import os
import random
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from numpy.testing import assert_allclose

import anfgrad as ag

PROGRAMS = int(os.environ.get("ANFGRAD_STATE_PROGRAMS", 12))
SLOTS = 3
MARKS = [ag.cell, ag.recompute, ag.recompute(outputs=True), ag.no_recompute]


def random_block(rng, depth, gradients):
    """Statements that each map x to x. Branches and trip counts follow a run-time integer."""

    def statement():
        kinds = ["read", "write", "write", "print"]
        if depth:
            kinds += ["if", "scan", "while", "mark", "mark"] + ["grad"] * gradients
        kind = rng.choice(kinds)
        count = {"if": 2, "read": 0, "write": 0, "print": 0}.get(kind, 1)
        blocks = [random_block(rng, depth - 1, gradients - (kind == "grad")) for _ in range(count)]
        return kind, rng.randrange(12), *blocks

    return [statement() for _ in range(rng.randint(1, 3) + depth // 2)]


class Staged:
    def __init__(self, slots, n, out):
        self.slots, self.n, self.out = slots, n, out

    def run(self, block, x):
        for kind, k, *blocks in block:
            x = self.statement(kind, k, blocks, x)
        return x

    def statement(self, kind, k, blocks, x):
        p = self.slots[k % SLOTS]
        bodies = [lambda x, block=block: self.run(block, x) for block in blocks]
        match kind:
            case "read":
                return jnp.sin(x * p.value + 0.5)
            case "write":
                p.assign(jnp.sin(0.5 * p + x))
                return x
            case "print":
                ag.print(k, x, p, file=self.out)
                return x
            case "if":
                return lax.cond((self.n + k) % 2 == 0, *bodies, x)
            case "scan":
                return lax.scan(lambda x, _: (bodies[0](x), None), x, length=k % 3)[0]
            case "while":
                step = lambda c: (c[0] + 1, bodies[0](c[1]))
                return lax.while_loop(lambda c: c[0] < (self.n + k) % 3, step, (0, x))[1]
            case "mark":
                return MARKS[k % len(MARKS)](bodies[0])(x)
        value, (of_x, of_p) = ag.value_and_grad(bodies[0], weights=p)(x)
        return jnp.sin(value + 0.25 * of_x + 0.125 * of_p)


@dataclass
class Dual:
    """`value + sum(slope[i] * e_i)`. The parts may be duals of an earlier gradient."""

    level: int
    value: object
    slopes: tuple


def parts(x, level):
    return (x.value, x.slopes) if getattr(x, "level", -1) == level else (x, (0.0, 0.0))


def top(*xs):
    return max(getattr(x, "level", -1) for x in xs)


def add(a, b):
    if (level := top(a, b)) < 0:
        return a + b
    (a, da), (b, db) = parts(a, level), parts(b, level)
    return Dual(level, add(a, b), tuple(map(add, da, db)))


def mul(a, b):
    if (level := top(a, b)) < 0:
        return a * b
    (a, da), (b, db) = parts(a, level), parts(b, level)
    return Dual(level, mul(a, b), tuple(add(mul(a, v), mul(u, b)) for u, v in zip(da, db)))


def sin(x):
    if top(x) < 0:
        return math.sin(x)
    cos = sin(add(x.value, math.pi / 2))
    return Dual(x.level, sin(x.value), tuple(mul(cos, slope) for slope in x.slopes))


def number(x):
    return x if top(x) < 0 else number(x.value)


class Model:
    def __init__(self, state, places):
        self.state, self.places, self.lines, self.levels = state, places, [], itertools.count()

    def run(self, block, x, n):
        for kind, k, *blocks in block:
            i = self.places[k % SLOTS]
            match kind:
                case "read":
                    x = sin(add(mul(x, self.state[i]), 0.5))
                case "write":
                    self.state[i] = sin(add(mul(0.5, self.state[i]), x))
                case "print":
                    self.lines += [k, number(x), number(self.state[i])]
                case "if":
                    x = self.run(blocks[(n + k) % 2], x, n)
                case "scan" | "while" | "mark":
                    for _ in range({"scan": k % 3, "while": (n + k) % 3, "mark": 1}[kind]):
                        x = self.run(blocks[0], x, n)
                case "grad":
                    level = next(self.levels)
                    self.state[i] = Dual(level, self.state[i], (0.0, 1.0))
                    y = self.run(blocks[0], Dual(level, x, (1.0, 0.0)), n)
                    self.state = [parts(value, level)[0] for value in self.state]
                    value, (of_x, of_p) = parts(y, level)
                    x = sin(add(value, add(mul(0.25, of_x), mul(0.125, of_p))))
        return x


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_random_program_matches_plain_python(seed):
    rng = random.Random(seed)
    program = [("grad", seed, random_block(rng, 2, seed % 2)), *random_block(rng, 1, 0)]
    state = [rng.uniform(-1, 1) for _ in range(SLOTS)]
    places = [rng.randrange(SLOTS), rng.randrange(SLOTS), 0]  # Some of them are aliases.
    model, out = Model(list(state), places), io.StringIO()
    with jax.enable_x64(True):
        parameters = [ag.Parameter(value) for value in state]

        @ag.compile(memory_budget="min" if seed % 3 == 0 else None)
        def step(x, n, a, b):
            return Staged([a, b, parameters[0]], n, out).run(program, x)

        for n in range(3):
            x = rng.uniform(-1, 1)
            result = step(jnp.float64(x), n, parameters[places[0]], parameters[places[1]])
            assert_allclose(result, model.run(program, x, n), atol=1e-7)
            assert_allclose([p.value for p in parameters], model.state, atol=1e-7)
        jax.effects_barrier()
    assert_allclose([float(word) for word in out.getvalue().split()], model.lines, atol=1e-5)
