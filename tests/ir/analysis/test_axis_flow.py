"""What the table says of each axis, against the primitive itself on reordered operands."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from anfgrad.ir.analysis.axis_flow import Kind, axis_flows
from anfgrad.ir.evaluator import Interpreter, bind
from tests.support.graphs import graph_of

RNG = np.random.default_rng(0)
X, W = (RNG.normal(size=shape).astype(np.float32) for shape in [(4, 6, 8), (2, 6, 2)])
ROWS, EACH = np.array([3, 0, 0, 2]), RNG.integers(0, 8, (4, 6, 2))

# A function of one primitive, its operands, and the first letter of each flow's kind.
CASES = {
    "mul": (lax.mul, [X, X[:1]], "CCC"),
    "sum": (lambda x: lax.reduce_sum(x, [1]), [X], "CCS"),
    "max": (lambda x: lax.reduce_max(x, [1]), [X], "CC"),
    "cumsum": (lambda x: lax.cumsum(x, 1), [X], "CC"),
    "broadcast": (lambda x: lax.broadcast_in_dim(x, (6, 1, 8), (0, 2)), [X[0]], "CCC"),
    "transpose": (lambda x: lax.transpose(x, (2, 0, 1)), [X], "CCC"),
    "reshape": (lambda x: lax.reshape(x, (24, 8)), [X], "RC"),
    "squeeze": (lambda x: lax.squeeze(x, [1]), [X[:, :1]], "CC"),
    "bitcast": (lambda x: lax.bitcast_convert_type(x, np.uint8), [X], "CCC"),
    "concatenate": (lambda x, y: lax.concatenate([x, y], 1), [X, -X], "CCM"),
    "split": (lambda x: lax.split(x, [2, 4], 1), [X], "CCM"),
    "slice": (lambda x: lax.slice_in_dim(x, 0, 6, 2, 1), [X], "CC"),
    "pad": (lambda x: lax.pad(x, 0.0, [(0, 0, 0), (1, -1, 0), (0, 0, 0)]), [X], "CC"),
    "rev": (lambda x: lax.rev(x, [2]), [X], "CC"),
    "dynamic_slice": (lambda x, i: lax.dynamic_slice_in_dim(x, i, 2, 1), [X, np.uint32(1)], "CC"),
    "sort": (lambda x: lax.sort(x, 1), [X], "CMC"),
    "top_k": (lambda x: lax.top_k(x, 8), [X], "CCM"),
    "window": (lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 3), (1, 1), "SAME"), [X[0]], "CM"),
    "dot": (lambda x, y: lax.dot_general(x, y, (([2], [2]), ([0], [0]))), [X, -X], "CCCS"),
    "convolution": (lambda x, w: lax.conv(x, w, (1,), "SAME"), [X, W], "CSC"),
    "batch groups": (
        lambda x, w: lax.conv_general_dilated(x, w, (1,), "SAME", batch_group_count=2),
        [X, W],
        "S",
    ),
    "gather": (lambda x, i: x.at[i].get(mode="clip"), [X, ROWS], "CCC"),
    "batched gather": (lambda x, i: jnp.take_along_axis(x, i, 2, "clip"), [X, EACH], "CCC"),
    "scatter": (lambda x, i, y: x.at[i].add(y), [0 * X, ROWS, X], "CCS"),
}


def along(x, axis, change):
    return x if axis is None else change(np.asarray(x), axis)


def swapped(x, axis):
    return np.roll(x, x.shape[axis] // 2, axis)


def shuffled(x, axis):
    return np.take(x, np.random.default_rng(1).permutation(x.shape[axis]), axis)


@pytest.mark.parametrize(("fn", "args", "kinds"), CASES.values(), ids=CASES)
def test_moving_the_operands_along_a_flow_moves_the_results_alike(fn, args, kinds):
    graph = graph_of(fn, *args)
    node = graph.nodes[-1]
    operands = Interpreter().run(graph.with_outputs(node.inputs), args)
    flows = axis_flows(node)
    assert "".join(flow.kind.name[0] for flow in flows) == kinds
    for flow in flows:
        change = swapped if flow.kind is Kind.RESHAPED else shuffled
        found = bind(node.op, [along(x, at, change) for x, at in zip(operands, flow.inputs)])
        expected = [along(y, flow.output, change) for y in bind(node.op, operands)]
        agree = jax.tree.map(lambda a, b: np.allclose(a, b, atol=1e-5), found, expected)
        assert all(agree) == (flow.kind is not Kind.MIXED), flow
