"""A small stack of layers, and ways to hold a step to a budget."""

from unittest import mock

import jax
import jax.numpy as jnp

import anfgrad as ag
from anfgrad.ir.types import nbytes
from tests.support.layers import assert_close, normal

ROWS, WIDTH, HIDDEN = 256, 8, 32


def layer(w, x):
    return x + 0.3 * jnp.tanh(jnp.sin(x @ w["up"]) @ w["down"])


def stack(weights, x, layer=layer):
    for w in weights:
        x = layer(w, x)
    return (x**2).mean()


def layers(depth):
    return [
        {"up": normal(i, WIDTH, HIDDEN), "down": normal(100 + i, HIDDEN, WIDTH)}
        for i in range(depth)
    ]


def rows(*leading):
    return normal(7, 1, *leading, ROWS, WIDTH)[0]


@jax.custom_vjp
def printing_rule(x):
    return x


printing_rule.defvjp(lambda x: (x, None), lambda _, ct: (jax.debug.print("{}", ct) or ct,))


def bytes_of(*trees):
    return sum(nbytes(jax.typeof(leaf)) for leaf in jax.tree.leaves(trees))


def observed_peak(step, *args):
    """The results, and the most bytes held during any launch, read without asking the compiler.

    Those are the arguments, the arrays that JAX has made since the call began and still holds, and
    the running executable's scratch space by XLA's analysis. The step must donate nothing.
    """
    step.explain(*args)
    before, launch, held = jax.live_arrays(), jax.stages.Compiled.__call__, [0]
    known = set(map(id, before))

    def measured(executable, *operands):
        results = launch(executable, *operands)
        made = [x for x in jax.live_arrays() if id(x) not in known]
        held.append(bytes_of(made) + executable.memory_analysis().temp_size_in_bytes)
        return results

    with mock.patch.object(jax.stages.Compiled, "__call__", measured):
        return step(*args), bytes_of(args) + max(held)


def assert_fits(step_of, args, share, tolerance=1e-4, **options):
    """`step_of(ag)` gives what `step_of(jax)` gives, in `share` of the working memory it takes."""
    reference = jax.jit(step_of(jax)).lower(*args).compile()
    expected = reference(*args)
    budget = bytes_of(args, expected) + int(share * reference.memory_analysis().temp_size_in_bytes)
    step = ag.compile(step_of(ag), memory_budget=budget, **options)
    found, peak = observed_peak(step, *args)
    assert_close(found, expected, tolerance)
    assert bytes_of(args, expected) < peak <= budget
    return step.explain(*args)
