"""NNX's prefixes as `in_shardings` and `out_shardings`, against `nnx.jit`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import anfgrad as ag
from tests.support.meshes import mesh_of

MESH = mesh_of(2)
ROWS, COLUMNS, WHOLE = (jax.NamedSharding(MESH, jax.P(*s)) for s in (["a"], [None, "a"], []))
FILTERS = {nnx.PathContains("inner"): COLUMNS, nnx.Param: ROWS, ...: WHOLE}
X = np.float32([[1, 2], [3, 4]])


class Net(nnx.Module):
    def __init__(self):
        self.w, self.total = nnx.Param(jnp.asarray(X)), nnx.BatchStat(jnp.asarray(X))
        self.inner = nnx.List([nnx.Param(jnp.asarray(X))])


def step(net, scale, x):
    for variable in (net.w, net.total, net.inner[0]):
        variable[...] += scale * x
    return x @ net.w[...]


def assert_alike(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(a, b)
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim)


def by_path():
    layout = nnx.StateSharding(FILTERS)
    return nnx.map_state(lambda path, v: v.replace(layout.map_prefix(path, v)), nnx.state(Net()))


PREFIXES = {
    "one sharding": lambda: COLUMNS,
    "filters": lambda: nnx.StateSharding(FILTERS),
    "state": lambda: nnx.StateSharding(by_path()),
    "graph": lambda: nnx.prefix(Net(), FILTERS, graph=True),
    "tree": lambda: nnx.prefix(Net(), FILTERS, graph=False),
    "module": lambda: nnx.merge(nnx.graphdef(Net()), by_path()),
}


@functools.cache
def by_filters():
    net, shardings = Net(), (nnx.StateSharding(FILTERS), ROWS)
    jitted = nnx.jit(step, static_argnums=1, in_shardings=shardings, out_shardings=WHOLE)
    return net, jitted(net, 2, X)


@pytest.mark.parametrize("name", PREFIXES)
def test_written_variables_follow_in_shardings(name):
    prefix = PREFIXES[name]
    options = {"static_argnums": 1, "in_shardings": (prefix(), ROWS), "out_shardings": WHOLE}
    ours, theirs = Net(), Net()
    if name == "one sharding":
        expected = theirs, nnx.jit(step, **options)(theirs, 2, X)
    else:
        expected = by_filters()
    assert_alike((ours, ag.compile(step, **options)(ours, 2, X)), expected)


def test_a_new_module_follows_out_shardings():
    def create():
        net = Net()
        net.tied, net.table = net.inner[0], jnp.ones(2)
        return net, jnp.ones(2)

    layout = nnx.StateSharding({nnx.PathContains("table"): ROWS, ...: COLUMNS}), WHOLE
    found = ag.compile(create, out_shardings=layout)()
    assert_alike(found, nnx.jit(create, out_shardings=layout)())
    assert found[0].tied is found[0].inner[0]


def test_within_a_trace_the_prefix_is_a_constraint():
    inner = ag.compile(step, static_argnums=1, in_shardings=(nnx.StateSharding(FILTERS), ROWS))
    net = Net()
    ag.compile(lambda net, x: inner(net, 2, x))(net, X)
    assert_alike(net, by_filters()[0])


def test_a_joint_prefix_lists_a_shared_variable_once():
    net = Net()
    prefixes = nnx.prefix((net, net), {...: COLUMNS}, graph=True)
    ag.compile(lambda _, net: step(net, 2, X), in_shardings=prefixes)(net, net)
    assert net.w[...].sharding == COLUMNS


@pytest.mark.parametrize(
    ("prefix", "message"),
    [
        ((nnx.StateSharding({nnx.Param: ROWS}), None, None), "no entry for `Net.total`"),
        ((ROWS, COLUMNS, None), "`Net.inner.0` is shared"),
        ((None, None, nnx.StateSharding(FILTERS)), "no NNX object"),
    ],
)
def test_a_prefix_that_does_not_fit_is_refused(prefix, message):
    net = Net()
    with pytest.raises(ag.CompileError, match=message):
        ag.compile(lambda a, b, x: x, in_shardings=prefix)(net, net, X)
