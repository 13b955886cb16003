"""Pickles that release 0.1.0 wrote, with JAX 0.10.2, still open and work. Do not write them again.

They hold `ag.Parameter(jnp.arange(3.0), "w")`, `ag.Rng(7)` after one `next()`, and
`ag.Pad({"x": 0}, [4, 8], mask="real", results=0)`.
"""

import pickle
from pathlib import Path

import jax
import numpy as np

import anfgrad as ag


def opened(name):
    return pickle.loads((Path(__file__).parent / "pickles" / f"{name}.pickle").read_bytes())


def test_a_parameter():
    weight = opened("parameter")
    ag.compile(lambda: weight.assign_add(1))()
    assert (type(weight), weight.name, weight.value.tolist()) == (ag.Parameter, "w", [1, 2, 3])


def test_an_rng_goes_on_from_where_it_was():
    rng, fresh = opened("rng"), ag.Rng(7)
    fresh.next()
    for draw in (rng.next, ag.compile(rng.next)):
        assert jax.random.key_data(draw()).tolist() == jax.random.key_data(fresh.next()).tolist()


def test_a_pad():
    step = ag.compile(lambda x, *, real: x * real.sum() + len(real), pad=opened("pad"))
    assert step(np.ones(5)).tolist() == [5 + 8] * 5
