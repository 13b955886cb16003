"""Other people's code, under a memory budget, against its own library's jit and gradient."""

import inspect

import diffrax
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import jax.scipy as jsp
import lineax
import numpy as np
import optax
import optimistix
import pytest
from flax import nnx
from flax.training.dynamic_scale import DynamicScale

import anfgrad as ag
from tests.support.gradient_check import random_array

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
X, MATRIX = random_array(2, 6, 4, dtype=np.float32), random_array(4, 4, dtype=np.float32)
WEIGHTS = {"matrix": jnp.asarray(MATRIX), "bias": jnp.asarray(X[0, 0])}

smallest = ag.compile(memory_budget="min")


def score(tree):
    return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(tree))


def assert_close(found, expected, tolerance=1e-3):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert a.dtype == b.dtype
        if jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        assert np.isfinite(b).all()
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance / 10)


def assert_same_gradient(loss, point, compile=smallest, **options):
    found = compile(ag.value_and_grad(loss, **options))(point)
    assert_close(found, jax.jit(jax.value_and_grad(loss, **options))(point))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        attention = nn.MultiHeadAttention(2, dropout_rate=0.2, deterministic=False)
        return x + attention(nn.LayerNorm()(x)), None


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.BatchNorm(use_running_average=False)(nn.Conv(4, 3)(x)))
        x = nn.RNN(nn.GRUCell(4))(nn.max_pool(x, (2,)))
        split = {"params": True, "dropout": True}
        blocks = nn.scan(nn.remat(Block), variable_axes={"params": 0}, split_rngs=split, length=2)
        return blocks()(x, None)[0]


def test_linen_layers_and_lifted_transforms():
    shapes = jax.eval_shape(Linen().init, KEY, X)
    variables = jax.tree.map(lambda x: random_array(*x.shape, dtype=x.dtype), shapes)

    def loss(params):
        given = {**variables, "params": params}
        y, statistics = Linen().apply(given, X, rngs={"dropout": KEY}, mutable=["batch_stats"])
        return score(y), statistics

    assert_same_gradient(loss, variables["params"], ag.compile, has_aux=True)


def test_nnx_layers_with_their_state():
    def train(compile, value_and_grad):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(
            nnx.LoRALinear(4, 4, lora_rank=4, rngs=rngs),
            nnx.BatchNorm(4, rngs=rngs),
            nnx.Dropout(0.2, rngs=rngs),
            nnx.SpectralNorm(nnx.Linear(4, 4, rngs=rngs), rngs=rngs),
            nnx.RMSNorm(4, rngs=rngs),
        )
        optimizer = nnx.Optimizer(model, optax.sgd(0.01, 0.9), wrt=nnx.Param)

        @compile
        def step(model, optimizer):
            value, gradients = value_and_grad(lambda model: score(model(X)))(model)
            optimizer.update(model, gradients)
            return value

        return [step(model, optimizer) for _ in range(2)], nnx.state((model, optimizer))

    assert_close(train(ag.compile, ag.value_and_grad), train(nnx.jit, nnx.value_and_grad))


def test_equinox_layers_with_a_named_axis():
    model, state = eqx.nn.make_with_state(eqx.nn.Sequential)(
        [
            eqx.nn.Conv1d(6, 4, 1, key=KEY),
            eqx.nn.BatchNorm(4, "batch", mode="batch"),
            eqx.nn.Dropout(0.2),
            eqx.nn.MaxPool1d(4),
            eqx.nn.Lambda(jnp.ravel),
            eqx.nn.MLP(4, 4, 4, 2, key=KEY),
        ]
    )

    def loss(model, state):
        one = lambda x: model(eqx.error_if(x, x.max() > 9, "too large"), state, key=KEY)
        y, state = jax.vmap(one, out_axes=(0, None), axis_name="batch")(X)
        return score(y), state

    expected = eqx.filter_jit(eqx.filter_value_and_grad(loss, has_aux=True))(model, state)
    assert_close(smallest(ag.value_and_grad(loss, has_aux=True))(model, state), expected)


def regression(weights):
    x = X.astype(weights["matrix"].dtype)
    return jnp.mean((jnp.tanh(x @ weights["matrix"]) + weights["bias"]) ** 2)


OPTIMIZERS = {
    name: lambda make=make: make(0.01)
    for name, make in vars(optax).items()
    if inspect.getmodule(make) is inspect.getmodule(optax.adam)
} | {
    "lbfgs": optax.lbfgs,
    "noisy_sgd": lambda: optax.noisy_sgd(0.01, key=0),
    "MultiSteps": lambda: optax.MultiSteps(optax.adam(0.1), 2).gradient_transformation(),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optax_optimizer(name):
    transform = optax.with_extra_args_support(OPTIMIZERS[name]())
    parameters = jax.tree.map(ag.Parameter, WEIGHTS)
    values = lambda: jax.tree.map(lambda parameter: parameter.value, parameters)
    optimizer = ag.Optimizer(transform, parameters)

    @ag.compile
    def step():
        value, grad = ag.value_and_grad(regression)(values())
        optimizer.update(grad, value=value, grad=grad, value_fn=regression)

    def plain_step(weights, state):
        value, grad = jax.value_and_grad(regression)(weights)
        extra = {"value": value, "grad": grad, "value_fn": regression}
        updates, state = transform.update(grad, state, weights, **extra)
        return optax.apply_updates(weights, updates), state

    expected = WEIGHTS, transform.init(WEIGHTS)
    plain_step = jax.jit(plain_step) if name in ("lbfgs", "MultiSteps") else plain_step
    for _ in range(2):
        step()
        expected = plain_step(*expected)
    assert_close(values(), expected[0])
    assert not np.array_equal(values()["bias"], WEIGHTS["bias"])


def linear_algebra(a):
    positive = a @ a.T + jnp.eye(4)
    return (
        jsp.linalg.cho_solve(jsp.linalg.cho_factor(positive), a[0]),
        jnp.linalg.slogdet(a)[1],
        jnp.linalg.eigvalsh(positive),
        jnp.linalg.svd(a, compute_uv=False),
        jsp.sparse.linalg.cg(lambda x: positive @ x, a[1])[0],
    )


def special_functions(a):
    return (
        jsp.special.logsumexp(a, 0, b=a * a),
        jsp.special.xlogy(a, a * a),
        jsp.stats.norm.logcdf(a),
        jsp.signal.fftconvolve(a, a),
        jsp.ndimage.map_coordinates(a, [a[0] + 1, a[1] + 1], 1),
    )


@pytest.mark.parametrize("fn", [linear_algebra, special_functions])
def test_scientific_functions(fn):
    assert_same_gradient(lambda a: score(fn(a)), MATRIX)


def test_adaptive_diffrax_solve():
    def loss(rate):
        term = diffrax.ODETerm(lambda t, y, rate: -rate * y)
        controller = diffrax.PIDController(1e-5, 1e-7)
        solution = diffrax.diffeqsolve(
            term, diffrax.Bosh3(), 0, 1, 0.1, 1.0, rate, stepsize_controller=controller
        )
        return solution.ys[0]

    exact = jnp.exp(-0.7)
    assert_close(ag.compile(ag.value_and_grad(loss))(0.7), (exact, -exact))


def residual(y, weights):
    return jnp.tanh(y) + 2 * y - weights["bias"]


SOLVES = {
    "root": lambda w: optimistix.root_find(
        residual, optimistix.Newton(1e-5, 1e-5), w["matrix"][0], w
    ),
    "fixed point": lambda w: optimistix.fixed_point(
        lambda y, w: y - residual(y, w) / 4, optimistix.FixedPointIteration(1e-5, 1e-5), X[0, 1], w
    ),
    "least squares": lambda w: optimistix.least_squares(
        residual, optimistix.LevenbergMarquardt(1e-5, 1e-5), X[0, 1], w
    ),
    "minimum": lambda w: optimistix.minimise(
        lambda y, w: (residual(y, w) ** 2).sum(), optimistix.BFGS(1e-5, 1e-5), X[0, 1], w
    ),
    "dense": lambda w: lineax.linear_solve(lineax.MatrixLinearOperator(w["matrix"]), w["bias"]),
    "iterative": lambda w: lineax.linear_solve(
        lineax.MatrixLinearOperator(w["matrix"] + 4 * jnp.eye(4)),
        w["bias"],
        lineax.GMRES(1e-5, 1e-5),
    ),
}


@pytest.mark.parametrize("name", SOLVES)
def test_implicit_solvers(name):
    assert_same_gradient(lambda weights: score(SOLVES[name](weights).value), WEIGHTS, ag.compile)


def test_half_precision_with_a_loss_scale_that_overflows_and_recovers():
    def train(compile, grad):
        @compile
        def step(weights, scale):
            half = jax.tree.map(lambda w: w.astype(jnp.float16), weights)
            scaled = grad(lambda half: regression(half).astype(jnp.float32) * scale)(half)
            gradients = jax.tree.map(lambda g: g.astype(jnp.float32) / scale, scaled)
            if jnp.isfinite(optax.tree.norm(gradients)):
                return jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradients), scale
            return weights, scale / 8

        carry = WEIGHTS, jnp.float32(2.0**21)
        for _ in range(5):
            carry = step(*carry)
        return carry

    found = train(smallest, ag.grad)
    assert_close(found, train(lambda fn: fn, jax.grad), 1e-2)
    assert found[1] == 2.0**15
    assert regression(found[0]) < regression(WEIGHTS)


def test_flax_dynamic_scale():
    def step(scaler, weights):
        in_half = lambda weights: regression(jax.tree.map(jnp.float16, weights))
        return scaler.value_and_grad(in_half)(weights)

    scaler = DynamicScale(scale=1024.0)
    assert_close(ag.compile(step)(scaler, WEIGHTS), jax.jit(step)(scaler, WEIGHTS), 1e-2)
