"""Seeded programs that mix every feature, and a plain Python model of the library to run them on.

A program is source text, so that its control flow is converted as a user's is. It reaches the
library through `lib`, which is `Compiled` or `Plain`. Arithmetic is bounded and smooth, and
thresholds are not round, so rounding does not flip a branch.
"""

import functools
import random
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import anfgrad as ag

ROWS, WIDTH, LAYERS = 32, 4, 3
MARKS = ("cell", "cell", "recompute", "recompute_outputs", "no_recompute", "checkpoint")


class Scope(NamedTuple):
    """What a block may use."""

    arrays: tuple = ("a", "b")
    weight: str = "ws[0]"
    in_loop: bool = False
    may_return: bool = False
    may_while: bool = True
    may_differentiate: bool = True
    may_have_effects: bool = True


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.left = self.pick(1, 2, 2, 3)  # Compound statements.
        self.names = 0

    def pick(self, *options):
        return self.random.choice(options)

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def value(self, scope):
        u, v = self.pick("a", "b"), self.pick(*scope.arrays)
        return self.pick(
            f"jnp.tanh({u} @ {scope.weight}) + 0.5 * {v}",
            f"jnp.sin({u} @ {scope.weight} + {v})",
            f"jnp.sin({u} * {v} + 0.3)",
            f"jnp.sin({u} * p.value + 0.5)",
            f"0.5 * {u} + 0.3 * q.value * {v}",
            f"jax.nn.relu({u} + 0.0321) * 0.6 - 0.3 * {v}",
            f"jax.nn.softmax({u} @ {v}.T) @ {v}",
            f"0.7 * {u} - {v}.mean(0)",
        )

    def test(self):
        threshold = f"{self.random.uniform(-0.4, 0.4):.4f}1"
        return self.pick(
            f"a[0, 1] > {threshold}",
            f"b[2, 0] < {threshold}",
            f"q.value > {threshold}",
            f"n % 2 == {self.pick(0, 1)}",
            f"n > 1 or a[1, 1] > {threshold}",
        )

    def simple(self, scope):
        if not scope.may_have_effects or self.random.random() < 0.6:
            return [f"{self.pick('a', 'b')} = {self.value(scope)}"]
        u = self.pick(*scope.arrays)
        return self.pick(
            [f"p.assign(0.5 * p.value + jnp.sin({u}).mean(0))"],
            [f"q.assign(jnp.sin(q.value + {u}[0, 0]))"],
            [f"lib.print({self.random.randrange(100)}, {u}[1, 2], q.value, file=out)"],
        )

    def statement(self, scope):
        if not self.left or self.random.random() < 0.35:
            return self.simple(scope)
        self.left -= 1
        kinds = [self.branch, self.layers, self.marked, self.marked, self.scan]
        kinds += [self.loop] * scope.may_while + [self.gradient] * scope.may_differentiate
        return self.pick(*kinds, *kinds, self.mapped)(scope)

    def block(self, scope):
        lines = [line for _ in range(self.random.randint(1, 2)) for line in self.statement(scope)]
        jumps = ["break", "continue"] * scope.in_loop + ["return b, a"] * scope.may_return
        if jumps and self.random.random() < 0.25:
            lines.append(f"if {self.test()}: {self.pick(*jumps)}")
        return [f"    {line}" for line in lines]

    def function(self, scope, **changes):
        """The name and lines of a function of `(a, b)`, which may also close over an array."""
        name, captured = self.name("f"), self.name("c")
        inner = scope._replace(arrays=(*scope.arrays, captured), in_loop=False, may_return=True)
        body = self.block(inner._replace(**changes))
        return name, [f"{captured} = a", f"def {name}(a, b):", *body, "    return a, b"]

    def branch(self, scope):
        lines = [f"if {self.test()}:", *self.block(scope)]
        return lines + (["else:", *self.block(scope)] if self.pick(True, False) else [])

    def loop(self, scope):
        i = self.name("i")
        head = self.pick(
            [f"for {i} in range(n):"],
            [f"{i} = 0", f"while ({self.test()}) and {i} < 3:", f"    {i} += 1"],
        )
        return head + self.block(scope._replace(in_loop=True, may_while=False))

    def layers(self, scope):
        """Python repeats the body, so the compiler may share it."""
        w, self.left = self.name("w"), min(self.left, 1)
        inner = scope._replace(weight=w, in_loop=False, may_return=False, may_while=False)
        return [f"for {w} in ws:", f"    a = 0.5 * a + jnp.tanh(a @ {w})", *self.block(inner)]

    def marked(self, scope):
        name, lines = self.function(scope)
        return lines + [f"a, b = lib.{self.pick(*MARKS)}({name})(a, b)"] * self.pick(1, 1, 2)

    def scan(self, scope):
        name, lines = self.function(scope)
        trip = f"lambda carry, x: ({name}(carry[0] + x, carry[1]), carry[0][0, 0])"
        xs = f"b[:{self.pick(1, 3, 5)}, 0]"
        return [*lines, f"(a, b), ys = lib.scan({trip}, (a, b), {xs})", "b = jnp.sin(b + ys.sum())"]

    def mapped(self, scope):
        name, lines = self.function(scope, may_have_effects=False)
        both = f"lib.vmap(lambda a: {name}(a, b)[0])(jnp.stack([a, -b]))"
        return [*lines, f"a = {both}.mean(0)"]

    def gradient(self, scope):
        name, lines = self.function(scope, may_differentiate=False, may_while=False)
        derive = f"lib.value_and_grad(lambda a: score(*{name}(a, b)), 0, weights=[p])(a)"
        return [
            *lines,
            f"found, (of_a, [of_p]) = {derive}",
            "a = jnp.sin(a + 0.1 * found + 0.5 * of_a + 0.05 * of_p)",
        ]


def program(seed):
    """The source of a module whose `build(lib, p, q, out)` gives `step(a, b, ws, n)`."""
    writer, body = Writer(seed), []
    while writer.left:
        body += writer.block(Scope())
    return "\n".join(
        [
            "import jax",
            "import jax.numpy as jnp",
            "def score(a, b):",
            "    return 0.1 * jnp.sum(jnp.sin(a) + a * b)",
            "def build(lib, p, q, out):",
            "    def loss(a, b, ws, n):",
            *(f"    {line}" for line in body),
            "        return score(a, b)",
            "    def step(a, b, ws, n):",
            "        derive = lib.value_and_grad(loss, (0, 2), weights=[p, q])",
            "        value, (of_arguments, [of_p, of_q]) = derive(a, b, ws, n)",
            "        p.assign(p.value - 0.1 * jnp.tanh(of_p))",
            "        return value, of_arguments, of_p, of_q",
            "    return step",
            "",
        ]
    )


class Compiled:
    def __init__(self):
        self.Parameter, self.print, self.value_and_grad = ag.Parameter, ag.print, ag.value_and_grad
        self.cell, self.recompute, self.no_recompute = ag.cell, ag.recompute, ag.no_recompute
        self.recompute_outputs = functools.partial(ag.recompute, outputs=True)
        self.checkpoint, self.scan, self.vmap = jax.checkpoint, lax.scan, jax.vmap


class Box:
    def __init__(self, value):
        self.value = value

    def assign(self, value):
        self.value = value


class Plain:
    """The same library in Python and un-jitted `jax.grad`: marks do nothing, and loops unroll."""

    def __init__(self):
        self.boxes = []
        self.cell = self.recompute = self.no_recompute = lambda fn: fn
        self.recompute_outputs = self.checkpoint = self.cell

    def Parameter(self, value):
        self.boxes.append(Box(jnp.asarray(value)))
        return self.boxes[-1]

    def print(self, *values, file):
        print(*(float(lax.stop_gradient(value)) for value in values), file=file)

    def scan(self, trip, carry, xs):
        ys = []
        for x in xs:
            carry, y = trip(carry, x)
            ys.append(y)
        return carry, jnp.stack(ys)

    def vmap(self, fn):
        return lambda xs: jnp.stack([fn(x) for x in xs])

    def value_and_grad(self, fn, argnums, weights):
        def pure(entering, *args):
            for box, value in zip(weights, entering):
                box.assign(value)
            return fn(*args), [box.value for box in self.boxes]

        def derive(*args):
            shifted = jax.tree.map(lambda i: i + 1, argnums)
            numbers = (0, *jax.tree.leaves(shifted))
            derived = jax.value_and_grad(pure, numbers, has_aux=True)
            (value, leaving), (of_weights, *rest) = derived([box.value for box in weights], *args)
            for box, left in zip(self.boxes, leaving):
                box.assign(left)
            return value, (jax.tree.structure(argnums).unflatten(rest), of_weights)

        return derive
