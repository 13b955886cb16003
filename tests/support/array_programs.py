"""Seeded random array programs, each a smooth function of two arrays almost everywhere.

A program is a list of steps. Each reads two earlier values and adds one of the same shape, so any
steps compose, and blocks nest within branches, loops and marks.
"""

import random
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import anfgrad as ag

SHAPE = (3, 3)
_WEIGHTS = np.linspace(-1.0, 1.3, 9).reshape(SHAPE)
_POLICIES = [
    None,
    jax.checkpoint_policies.dots_saveable,
    jax.checkpoint_policies.everything_saveable,
    jax.checkpoint_policies.save_only_these_names("kept"),
]


@jax.custom_jvp
def _softsign(x):
    return x * lax.rsqrt(1 + x * x)


_softsign.defjvps(lambda t, out, x: t * (1 + x * x) ** -1.5)


@jax.custom_vjp
def _gate(x, y):
    return jnp.sin(x) * y


_gate.defvjp(
    lambda x, y: (jnp.sin(x) * y, (x, y)),
    lambda kept, ct: (ct * jnp.cos(kept[0]) * kept[1], ct * jnp.sin(kept[0])),
)

LEAVES = {
    "add": lambda a, b: 0.5 * (a + b),
    "identities": lambda a, b: -lax.neg(a * 1.0 - 0.0) / 1.0 - b**1 * 0.3,
    "mul": lambda a, b: jnp.tanh(a * b),
    "div": lambda a, b: a / (2 + jnp.cos(b)),
    "exp": lambda a, b: jnp.exp(-a * a) + 0.1 * b,
    "first": lambda a, b: a,
    "constant": lambda a, b: jnp.asarray(_WEIGHTS),
    "captured": lambda a, b: a * _WEIGHTS,
    "transpose": lambda a, b: 0.7 * a.T.T.T - 0.2 * b,
    "reshape": lambda a, b: a.reshape(9)[::-1].reshape(1, 9).reshape(SHAPE),
    "permuting_broadcast": lambda a, b: lax.broadcast_in_dim(a, SHAPE, (1, 0)),
    "broadcast": lambda a, b: jnp.broadcast_to(a[0], SHAPE) * jnp.sin(b[:, 1:2]),
    "concatenate": lambda a, b: jnp.concatenate([a[1:], jnp.split(b, 3)[1]]),
    "gather": lambda a, b: a[np.array([2, 0, 2])].at[1].add(0.5 * b[0]),
    "label": lambda a, b: b * jnp.take_along_axis(a, np.array([[2], [0], [2]]), 1),
    "sum": lambda a, b: jnp.sin(a.sum(0).sum() + b),
    "mean": lambda a, b: a - b.mean(1, keepdims=True),
    "cumsum": lambda a, b: jnp.sin(jnp.cumsum(a, 1)),
    "softmax": lambda a, b: jax.nn.softmax(a) * b,
    "dot": lambda a, b: jnp.tanh(a @ b),
    "named": lambda a, b: jnp.sin(checkpoint_name(a * b, "kept")),
    "where": lambda a, b: jnp.where(a > 0.123, jnp.sin(a), b * b / (1 + b * b)),
    "where_row": lambda a, b: jnp.where(_WEIGHTS > 0, jnp.exp(-(a[1] ** 2)), b),
    "relu": lambda a, b: jax.nn.relu(a + 0.0321) - 0.5 * b,
    "custom_jvp": lambda a, b: _softsign(a + b),
    "custom_vjp": _gate,
}
LOOPS = ("scan", "while")
NESTS = ("cond", "switch", "cell", "recompute", "outputs", "keep", "checkpoint", "vmap", *LOOPS)


@dataclass(frozen=True)
class Step:
    kind: str
    operands: tuple[int, int]
    blocks: tuple = ()
    choice: int = 0


def random_block(rng, depth, may_while=True):
    steps = []
    for count in range(2, 2 + rng.randint(2, 3 + depth)):
        operands = (rng.choice([count - 1, rng.randrange(count)]), rng.randrange(count))
        if not depth or rng.random() < 0.55:
            steps.append(Step(rng.choice(list(LEAVES)), operands))
            continue
        kind = rng.choice([kind for kind in NESTS if may_while or kind != "while"])
        blocks = tuple(
            # The second derivative of a `while` within a `while` takes too long to compile.
            random_block(rng, rng.randrange(depth), may_while and kind != "while")
            for _ in range({"cond": 2, "switch": 3}.get(kind, 1))
        )
        steps.append(Step(kind, operands, blocks, rng.randrange(12)))
    return tuple(steps)


class Program:
    """`ours` uses our marks and `lax.while_loop`; `plain` is the same function for `jax.grad`."""

    def __init__(self, seed):
        self.block = random_block(random.Random(seed), depth=2)
        self.point = tuple(np.random.default_rng(seed).uniform(-1, 1, (2, *SHAPE)))

    def ours(self, point):
        return _loss(_run(self.block, True, *point))

    def plain(self, point):
        return _loss(_run(self.block, False, *point))


def _loss(results):
    return jnp.sum(jnp.sin(results[0]) * _WEIGHTS + results[0] * results[1])


def _run(block, is_ours, a, b):
    values = [a, b]
    for step in block:
        operands = [values[i] for i in step.operands]
        if step.blocks:
            first, second = _nest(step, is_ours, *operands)
            values.append(first if step.choice % 3 == 0 else 0.6 * first + 0.3 * second)
        else:
            values.append(LEAVES[step.kind](*operands))
    return values[-1], values[-2]


def _nest(step, is_ours, a, b):
    blocks = [lambda a, b, block=block: _run(block, is_ours, a, b) for block in step.blocks]
    body, choice = blocks[0], step.choice
    match step.kind:
        case "cond":
            return lax.cond(choice == 0 or a[0, 0] > 0.0123, *blocks, a, b)
        case "switch":
            return lax.switch(_count(a, 3), blocks, a, b)
        case "vmap":
            first, second = jax.vmap(body, (0, None))(jnp.stack([a, -b]), b)
            return first.mean(0), second[1]
        case "checkpoint":
            return jax.checkpoint(body, policy=_POLICIES[choice % 4])(a, b)
        case "scan":

            def trip(carry, row):
                first, second = body(carry[0] + 0.2 * row, b if choice % 2 else carry[1])
                return (second, first), first[0]

            last, rows = lax.scan(trip, (a, jnp.ones(SHAPE)), b, reverse=choice > 5)
            return last[0], rows
        case "while":
            trips = _count(a, 4)
            trip = lambda i, carry: body(carry[0], b if choice % 2 else carry[1])
            if is_ours:
                return lax.fori_loop(0, trips, trip, (a, b))
            bounded = lambda i, carry: lax.cond(i < trips, trip, lambda i, c: c, i, carry)
            return lax.fori_loop(0, 3, bounded, (a, b))
    marks = {
        "cell": ag.cell,
        "recompute": ag.recompute,
        "outputs": ag.recompute(outputs=True),
        "keep": ag.no_recompute,
    }
    marked = marks[step.kind](body) if is_ours else body
    return marked(*marked(a, b)) if choice % 2 else marked(a, b)


def _count(x, limit):
    return jnp.floor(7.3 * x[1, 1] + 0.417).astype(int) % limit
