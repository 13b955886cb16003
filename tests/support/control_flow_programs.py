"""Generate a function with nested control flow from a seed.

Every loop counts its trips, so it ends. Conditions compare with thresholds that are not round, and
arithmetic is bounded and smooth, so rounding seldom flips a branch.
"""

import random

FLOATS = ("a", "b", "c")


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.loops = 0
        self.budget = self.random.randint(2, 6)  # Compound statements left.

    def pick(self, *options):
        return self.random.choice(options)

    def number(self):
        return f"{self.random.uniform(-1.2, 1.2):.4f}"

    def value(self, ints):
        u, v = self.pick(*FLOATS), self.pick(*FLOATS, "x", "pair[0]", "pair[1]")
        return self.pick(
            lambda: f"jnp.sin({u} + {self.number()}) + 0.5 * {v}",
            lambda: f"{self.number()} * {u} + {self.number()}",
            lambda: f"jnp.tanh({u} * {v}) + 0.37 * x",
            lambda: f"0.4 * {u} + 0.11 * {self.pick(*ints)}",
            lambda: f"({u} * 0.7 if {self.test(ints, 0)} else {v} - 0.31)",
            lambda: f"fold({u}, {self.number()})",
            lambda: f"0.5 * {self.pick('min', 'max')}({u}, {v} + {self.number()})",
            lambda: self.pick("1", "0.25"),
        )()

    def test(self, ints, depth=1):
        u = self.pick(*FLOATS, "x")
        simple = [
            lambda: f"{u} {self.pick('<', '>')} {self.number()}",
            lambda: f"{u} {self.pick('<', '>')} {self.number()}",
            lambda: f"-0.6137 < {u} <= 0.8291",
            lambda: f"{self.pick(*ints)} % 2 == {self.pick(0, 1)}",
            lambda: self.pick("flag", "flag", "True", "False"),
        ]
        compound = [
            lambda: f"({self.test(ints, 0)} {self.pick('and', 'or')} {self.test(ints, 0)})",
            lambda: f"(not {self.test(ints, 0)})",
        ]
        return self.pick(*simple, *(compound if depth else ()))()

    def block(self, ints, in_loop, may_jump=True):
        lines = [
            line for _ in range(self.random.randint(1, 3)) for line in self.statement(ints, in_loop)
        ]
        if may_jump and self.random.random() < 0.3:
            lines.append(self.jump(ints, in_loop))
        return [f"    {line}" for line in lines]

    def jump(self, ints, in_loop):
        return self.pick(f"return {self.value(ints)} + x", *(("break", "continue") * 2 * in_loop))

    def statement(self, ints, in_loop):
        if self.budget and self.random.random() < 0.6:
            self.budget -= 1
            return self.pick(self.branch, self.branch, self.exit, self.loop, self.loop)(
                ints, in_loop
            )
        return self.pick(
            lambda: [f"{self.pick(*FLOATS)} = {self.value(ints)}"],
            lambda: [f"{self.pick(*FLOATS)} = {self.value(ints)}"],
            lambda: [f"t = {self.value(ints)}", f"{self.pick(*FLOATS)} += 0.3 * t"],
            lambda: [f"pair = ({self.value(ints)}, pair[0])"],
            lambda: [f"flag = {self.test(ints)}"],
            lambda: ["count += 1"],
        )()

    def exit(self, ints, in_loop):
        return [f"if {self.test(ints)}:", f"    {self.jump(ints, in_loop)}"]

    def branch(self, ints, in_loop):
        lines = [f"if {self.test(ints)}:", *self.block(ints, in_loop)]
        if self.random.random() < 0.25:
            lines += [f"elif {self.test(ints)}:", *self.block(ints, in_loop)]
        if self.random.random() < 0.5:
            lines += ["else:", *self.block(ints, in_loop)]
        return lines

    def loop(self, ints, in_loop):
        self.loops += 1
        i = f"i{self.loops}"
        head = self.pick(
            lambda: [f"for {i} in range({self.pick('2', 'n', 'n', '1, n + 1', 'n, 0, -2')}):"],
            lambda: [f"for {i} in (1, 2):"],
            lambda: [f"{i} = 0", f"while {self.test(ints)} and {i} < 3:", f"    {i} += 1"],
            lambda: [f"{i} = 0", f"while ({i} := {i} + 1) < n:"],
            lambda: [f"{i} = 0", "while True:", f"    {i} += 1", f"    if {i} > n: break"],
        )()
        lines = head + self.block((*ints, i), True)
        if self.random.random() < 0.3:
            lines += ["else:", *self.block(ints, in_loop)]
        return lines


def program(seed):
    """The source of a module that defines `f(x, y, n)`, for floats x and y and a small int n."""
    writer = Writer(seed)
    body = []
    while writer.budget:
        body += writer.block(("n", "count"), False, may_jump=False)
    return "\n".join(
        [
            "import jax.numpy as jnp",
            "def fold(v, limit):",
            "    if v > limit:",
            "        return limit - 0.5 * v",
            "    return v",
            "def f(x, y, n):",
            "    a, b, c, pair, flag, count = x, y, 0, (y, 1), False, 0",
            *body,
            "    return a + 2 * b + 3 * c + pair[0] * x + pair[1] + count + flag + x * y",
            "",
        ]
    )
