"""Donation, shardings and compiler options."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import anfgrad as ag

MESH = jax.make_mesh((4,), ("x",), (AxisType.Auto,))
SPLIT, WHOLE = NamedSharding(MESH, PartitionSpec("x")), NamedSharding(MESH, PartitionSpec())


def new():
    return jnp.arange(4.0) + 1


@pytest.mark.parametrize("option", [{"donate_argnums": 0}, {"donate_argnames": "state"}])
def test_donated_buffer_is_reused_and_the_others_are_left(option):
    f = ag.compile(lambda state, x: {"w": state["w"] * x}, **option)
    w, x = new(), new()
    address = w.unsafe_buffer_pointer()
    found = f({"w": w}, x)["w"]
    assert (w.is_deleted(), x.is_deleted()) == (True, False)
    assert (found.unsafe_buffer_pointer(), found.tolist()) == (address, [1, 4, 9, 16])


@pytest.mark.parametrize("donated", [(0, 1), 0, 1], ids=["twice", "first", "second"])
@pytest.mark.parametrize("alias", [lambda x: x, jax.device_put], ids=["object", "buffer"])
def test_one_buffer_in_two_places(donated, alias):
    f = ag.compile(lambda a, b: (a + b[::-1], a * b), donate_argnums=donated)
    for _ in range(2):
        x = new()
        assert [y.tolist() for y in f(x, alias(x))] == [[5] * 4, [1, 4, 9, 16]]


def test_donated_and_captured():
    x = new()
    f = ag.compile(lambda a: a + x[::-1], donate_argnums=0)
    assert [f(x).tolist(), f(new()).tolist()] == [[5] * 4] * 2


def test_donated_numpy_array_is_not_overwritten():
    x = np.ones(4096, np.float32)
    assert ag.compile(lambda x: x + 1, donate_argnums=0)(x)[0] == 2
    assert (x == 1).all()


def test_results_that_are_equal_or_passed_through_can_be_donated_again():
    f = ag.compile(lambda a, b, c: (a + b, a + b, c), donate_argnums=(0, 1, 2))
    state = new(), new(), new()
    for _ in range(3):
        state = f(*state)
    assert [x.tolist() for x in state] == [[8, 16, 24, 32]] * 2 + [[1, 2, 3, 4]]


def test_returned_constant_survives_its_donation():
    table = new()
    give, take = ag.compile(lambda: table), ag.compile(lambda x: x + 1, donate_argnums=0)
    assert [take(give()).tolist() for _ in range(2)] == [[2, 3, 4, 5]] * 2


def test_in_and_out_shardings():
    f = ag.compile(
        lambda x, n, y: (x * n, {"y": y}),
        static_argnums=1,
        in_shardings=(SPLIT, WHOLE),
        out_shardings=(WHOLE, SPLIT),
    )
    doubled, rest = f(np.arange(4.0), 2, new())
    assert (doubled.sharding, rest["y"].sharding) == (WHOLE, SPLIT)
    assert (doubled.tolist(), rest["y"].tolist()) == ([0, 2, 4, 6], [1, 2, 3, 4])


@pytest.mark.parametrize("inner", [jax.jit, ag.compile])
def test_shardings_of_an_inner_function_are_honoured(inner):
    f = ag.compile(lambda x: inner(jnp.square, out_shardings=SPLIT)(x))
    found = f(jax.device_put(new(), WHOLE))
    assert found.sharding.is_equivalent_to(SPLIT, 1)
    assert found.tolist() == [1, 4, 9, 16]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_gradient_of_sharded_arguments(kind):
    loss = lambda w, x: jnp.where(x > 0, jnp.tanh(x * w), 0).sum()
    mesh = jax.make_mesh((4,), ("x",), (kind,))
    x, w = np.arange(-3.0, 5.0, dtype=np.float32).reshape(4, 2), np.ones(2, np.float32)
    expected = jax.jit(jax.grad(loss, (0, 1)))(w, x)
    with jax.set_mesh(mesh):
        x = jax.device_put(x, PartitionSpec("x"))
        found = ag.compile(ag.grad(loss, (0, 1)))(w, x)
    assert found[1].sharding.is_equivalent_to(x.sharding, 2)
    for pair in zip(found, expected):
        assert_allclose(*pair, rtol=1e-5)


def test_results_follow_a_committed_argument():
    f, device = ag.compile(lambda x, y: x + y), jax.devices()[3]
    assert f(new(), new()).devices() == {jax.devices()[0]}
    assert f(jax.device_put(new(), device), new()).devices() == {device}
    with jax.default_device(device):
        assert f(1.0, 2.0).devices() == {device}


def test_committed_argument_outranks_the_default_device():
    f, free = ag.compile(lambda x: x + 1), new()
    first, other = jax.devices()[:2]
    with jax.default_device(other):
        f(free)
        assert f(jax.device_put(free, first)).devices() == {first}


def test_compiler_options_reach_xla():
    assert ag.compile(jnp.square, compiler_options={"xla_backend_optimization_level": 0})(3.0) == 9
    with pytest.raises(Exception, match="no_such_option"):
        ag.compile(jnp.square, compiler_options={"no_such_option": 1})(3.0)


def test_the_gradient_of_a_product_that_names_its_result_s_sharding():
    def loss(w, x):
        return jnp.sin(jnp.einsum("bi,ij->bj", x, w, out_sharding=PartitionSpec("x"))).sum()

    args = np.eye(6, dtype=np.float32), np.arange(48, dtype=np.float32).reshape(8, 6)
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (AxisType.Explicit,))):
        assert_allclose(ag.compile(ag.grad(loss))(*args), jax.grad(loss)(*args), 1e-4, 1e-4)
