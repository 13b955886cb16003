import functools

import jax
import numpy as np
import optax
from jax.sharding import AxisType

import anfgrad as ag
from benchmarks import workloads

OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, momentum=0.9))
MODELS = {
    "gpt": lambda: workloads.gpt(layers=3, width=32, heads=4, length=6, batch=8, vocab=40),
    "resnet": lambda: workloads.resnet(blocks=1, widths=(8,), batch=8),
    "lstm": lambda: workloads.lstm(length=5, width=16, batch=8, features=8),
    "mlp": lambda: workloads.mlp((16, 32, 8)),
}


def mesh_of(*shape, explicit=False):
    types = (AxisType.Explicit if explicit else AxisType.Auto,) * len(shape)
    return jax.make_mesh(shape, ("a", "b")[: len(shape)], types)


def training_step(loss_fn, optimizer=OPTIMIZER, grad=ag.value_and_grad):
    def step(params, state, batch):
        loss, grads = grad(loss_fn)(params, batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    return step


def on_mesh(loss_fn, mesh, strategy, optimizer=OPTIMIZER, parallel=None, **options):
    parallel = ag.Parallel(mesh, strategy, batch_argnums=2, **parallel or {})
    return ag.compile(training_step(loss_fn, optimizer), parallel=parallel, **options)


def train(step, workload, steps=10):
    params, state, losses = workload.params, OPTIMIZER.init(workload.params), []
    for _ in range(steps):
        params, state, loss = jax.block_until_ready(step(params, state, workload.batch))
        losses.append(loss)
    return params, losses


def train_with_jax(workload, steps=10):
    return train(jax.jit(training_step(workload.loss, grad=jax.value_and_grad)), workload, steps)


@functools.cache
def model_and_reference(name):
    model = MODELS[name]()
    return model, train_with_jax(model)


def assert_close(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=2e-4, atol=2e-5)


def bytes_on_one_device(tree):
    return sum(x.addressable_data(0).nbytes for x in jax.tree.leaves(tree))
