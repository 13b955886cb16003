"""The planner's two solvers, against trying every choice."""

import itertools
import math
import random

import jax
import jax.numpy as jnp
import pytest

from anfgrad.ad.kgraph import Flow
from anfgrad.backend_xla.targets import target_of
from anfgrad.compiler.pipeline import Config
from anfgrad.ir import ops
from anfgrad.ir.analysis.cost import total_bytes
from anfgrad.ir.graph import free_vars
from anfgrad.ir.importer import trace
from anfgrad.passes.recompute.chain import Chain, Option, Segment, peak_of, seconds_of
from anfgrad.passes.recompute.min_cut import ResidualChooser

WIDTHS = [32, 128, 512]
STEPS = [
    lambda a, b: jnp.tanh(a),
    lambda a, b: jnp.sin(a),
    lambda a, b: a * b if a.shape == b.shape else jnp.exp(a),
]


def small_function(rng, length):
    steps = [(rng.choice([*STEPS, *WIDTHS]), rng.randrange(i + 1)) for i in range(length)]

    def run(x, w):
        values = [x]
        for step, other in steps:
            a = values[-1]
            values.append(step(a, values[other]) if callable(step) else a @ w[a.shape[1], step])
        return values[-1]

    types = {
        pair: jax.ShapeDtypeStruct(pair, "float32") for pair in itertools.product(WIDTHS, WIDTHS)
    }
    leaves, structure = jax.tree.flatten((jax.ShapeDtypeStruct((512, 32), "float32"), types))
    return trace(lambda *args: [run(*structure.unflatten(args))], list(map(jax.typeof, leaves)))


@pytest.mark.parametrize("seed", range(12))
def test_a_cut_costs_within_a_tenth_of_the_best_set_of_nodes_to_recompute(seed):
    rng, config = random.Random(seed), Config.of(target_of(jax.devices()[0]))
    graph, mark = small_function(rng, 8), ops.Cell(10 ** rng.uniform(-10.5, -8.5))
    joint = config.planner.differentiator.joint(
        graph, (True,) * len(graph.params), (Flow.FULL,), mark
    )

    def cost(positions):
        again = [joint.forward[i] for i in sorted(positions)]
        kept = set(free_vars([*again, *joint.backward])) - {*joint.params, *joint.cotangents}
        shared = kept.intersection(joint.outputs)  # Whatever comes next may keep these too.
        return config.costs.seconds(again) + mark.price * (
            total_bytes(kept) - total_bytes(shared) / 2
        )

    every = range(len(joint.forward))
    best = min(
        cost(some) for n in range(len(every) + 1) for some in itertools.combinations(every, n)
    )
    assert best <= cost(ResidualChooser(config.costs)(joint, mark, None)) <= 1.1 * best


def random_segment(rng, i):
    entry, made, seconds = rng.uniform(1, 3), rng.uniform(2, 12), rng.uniform(1, 4)
    menu = [
        Option(i, i + 1, entry + share * made, entry + made, seconds * (3 + extra), 0)
        for share, extra in [(1, 0), (rng.uniform(0.2, 0.8), rng.uniform(0, 0.5)), (0, 1)]
    ]
    return Segment(menu, entry, seconds, 0)


def every_plan(segments, start, stop):
    """The (peak, seconds) of each choice of options and of nests, to any depth."""
    if start == stop:
        return [(0, 0)]
    moves = [(o.kept, o.peak, o.seconds, start + 1) for o in segments[start].menu]
    for end in range(start + 2, stop):
        forward = sum(segment.forward_seconds for segment in segments[start:end])
        inside = every_plan(segments, start, end)
        moves += [(segments[start].entry_bytes, p, s + forward, end) for p, s in inside]
    rests = {end: every_plan(segments, end, stop) for end in {move[3] for move in moves}}
    plans = sorted(
        (max(peak, kept + later), seconds + more)
        for kept, peak, seconds, end in moves
        for later, more in rests[end]
    )
    fastest = itertools.accumulate((seconds for _, seconds in plans), min, initial=math.inf)
    return [plan for plan, so_far in zip(plans, fastest) if plan[1] < so_far]


@pytest.mark.parametrize("seed", range(20))
def test_a_plan_takes_within_a_tenth_of_the_best_at_every_limit(seed):
    rng = random.Random(seed)
    segments = [random_segment(rng, i) for i in range(rng.randint(3, 7))]
    chain, exact = Chain(segments), every_plan(segments, 0, len(segments))
    assert chain.fastest_within(0.99 * exact[0][0]) is None
    for peak, seconds in exact:
        plan = chain.fastest_within(peak + 1e-9)
        assert plan is not None and peak_of(plan) <= peak + 1e-9
        assert seconds - 1e-9 <= seconds_of(plan) <= 1.1 * seconds
