"""Casts of weights and gradients stay in their layers, and products' transposes are written out."""

import jax
import jax.numpy as jnp
import optax
import pytest

import anfgrad as ag
from anfgrad.ir import ops
from anfgrad.passes.outline.weights import sink_weight_maps
from anfgrad.passes.products import put_batch_axes_first
from tests.support.budgets import layers, rows, stack
from tests.support.graphs import after, op_names
from tests.support.layers import accelerator, assert_close, executed, final_graph, normal


def narrowed(tree):
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16), tree)


@pytest.mark.parametrize(("count", "leading"), [(8, 2), (3, 3)])
def test_only_a_map_over_many_weights_moves_to_their_readers(count, leading):
    def product(*weights):
        first, *rest = narrowed(weights)
        for w in rest:
            first = first @ w
        return first

    graph = after(sink_weight_maps, product, *(normal(i, 4, 4) for i in range(count)))
    assert op_names(graph).index("dot_general") == leading


def test_weights_are_never_stacked_and_gradients_wait_in_16_bits():
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1.0))

    def step(system):
        def updates(weights, x):
            grads = system.grad(lambda w: stack(*narrowed((w, x))))(weights)
            return optimizer.update(grads, optimizer.init(weights))[0]

        return updates

    args, compiled = (layers(12), rows()), ag.compile(step(ag))
    with accelerator(launch_seconds=1e-6):
        assert_close(compiled(*args), jax.jit(step(jax))(*args), 0.1)
    graph = final_graph(compiled.explain(*args))
    assert not {"Scan", "stack", "concatenate"} & executed(graph).keys()
    calls = [node for node in graph.nodes if isinstance(node.op, ops.Call)]
    backward = [call for call in calls if call.op.graph.name.endswith("backward")]
    assert len(backward) >= 11
    assert {str(v.type.dtype) for call in backward for v in call.outputs} == {"bfloat16"}


@pytest.mark.parametrize("batch", [((1,), (1,)), ((1,), (0,)), ((0,), (0,))])
def test_batch_axes_come_first(batch):
    x = jnp.arange(27.0).reshape(3, 3, 3)
    product = lambda x, y: jax.lax.dot_general(x, y, (((2,), (2,)), batch))
    graph = after(put_batch_axes_first, product, x, x[::-1] ** 2)
    assert graph.nodes[-1].op.params["dimension_numbers"][1] == ((0,), (0,))
