"""The facts about Flax that the tracer leans on. A new Flax may fail here first."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import errors, nnx

from anfgrad.tracer.control_flow.object_state import first_change
from anfgrad.tracer.nnx import flax_compat as compat


class Settings(nnx.Module):
    def __init__(self):
        self.width, self.scale = 3, jnp.ones(2)


def copied(module):
    """As `Heap` copies one: each attribute is flattened and unflattened."""
    copy = compat.empty_module(type(module))
    for name, value in compat.namespace(module).items():
        compat.namespace(copy)[name] = jax.tree.map(lambda leaf: leaf, value)
    return copy


def in_a_trace(function):
    jax.make_jaxpr(function)()


def test_the_namespace_is_all_of_a_module():
    module = Settings()
    copy = copied(module)
    assert nnx.graphdef(copy) == nnx.graphdef(module)
    assert jax.tree.leaves(copy) == [module.scale]


def test_a_graph_prefix_nests_its_values_by_path():
    module = nnx.Dict(inner=Settings())
    prefix = nnx.prefix(module, {...: "all"}, graph=True)
    assert compat.is_graph_prefix(prefix) and prefix.state["inner"]["scale"] == "all"
    assert not compat.is_graph_prefix(nnx.prefix(module, {...: "all"}, graph=False))


def test_a_copy_belongs_to_the_trace_that_made_it():
    module = Settings()
    before = jax.tree.structure(compat.namespace(module))
    compat.require_mutable(module)
    assert jax.tree.structure(compat.namespace(module)) == before
    assert nnx.graphdef(module) == nnx.graphdef(Settings())
    in_a_trace(lambda: compat.require_mutable(copied(module)))
    with pytest.raises(errors.TraceContextError):
        in_a_trace(lambda: compat.require_mutable(module))


def test_an_empty_variable_keeps_its_metadata_and_runs_no_hook():
    class Doubled(nnx.Param):
        def set_value(self, value, **options):
            super().set_value(2 * value, **options)

    original = Doubled(jnp.ones(()), tag="w")

    def copy_and_fill():
        copy = compat.empty_variable(Doubled, original.get_metadata())
        copy.set_raw_value(5.0)
        assert (type(copy), copy.get_raw_value()) == (Doubled, 5.0)
        assert copy.get_metadata() == original.get_metadata()

    in_a_trace(copy_and_fill)


@pytest.mark.parametrize(
    "make, change",
    [
        (Settings, lambda module: setattr(module, "width", 4)),
        (lambda: nnx.Param(jnp.ones(())), lambda variable: variable.set_raw_value(2.0)),
    ],
)
def test_a_refused_change_gives_away_its_object(make, change):
    outer = make()
    with pytest.raises(errors.TraceContextError) as caught:
        in_a_trace(lambda: change(outer))
    assert any(owner is outer for owner in compat.refused_objects(caught.value))
    assert compat.refused_objects(ValueError()) is None


class Noisy(nn.Module):
    def __call__(self):
        return self.make_rng("noise")


@pytest.mark.parametrize(
    "action, change",
    [
        (lambda module: module.dense(jnp.ones(2)), None),
        (lambda module: module.make_rng("noise"), ".rng_counters"),
        (lambda module: module.noisy(), ".rng_counters"),
        (lambda module: module.put_variable("stats", "n", 1), ".variables['stats']['n']"),
    ],
)
def test_linen_state_changes_with_keys_and_variables_and_not_with_calls(action, change):
    class Model(nn.Module):
        def setup(self):
            self.dense, self.noisy = nn.Dense(2), Noisy()

        def __call__(self):
            before = compat.linen_state(self)
            action(self)
            return first_change(before, compat.linen_state(self))

    dense = nn.Dense(2).init(jax.random.key(0), jnp.ones(2))["params"]
    variables = {"params": {"dense": dense}, "stats": {"n": 0}}
    found, _ = Model().apply(variables, rngs={"noise": jax.random.key(0)}, mutable="stats")
    assert found == change
    assert compat.linen_state(Settings()) is None


def test_bookkeeping_is_all_that_flax_adds_to_a_namespace():
    module = nnx.Module()
    module.weight = nnx.Param(1.0)
    own = [name for name in compat.namespace(module) if not compat.is_bookkeeping(name)]
    assert own == ["weight"]
