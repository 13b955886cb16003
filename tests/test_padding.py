"""Padded calls give the unpadded results, from a few compilations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anfgrad as ag
from tests.support.api import counted

RANDOM = np.random.default_rng(0)
W = jnp.array([0.5, 1.5])


def loss(w, batch, *, mask):
    # With zeros for padding, the logarithm would put NaNs into the gradient.
    errors = (jnp.log(batch["x"] @ w) - batch["y"]) ** 2 * batch["scale"]
    return (errors * mask).sum() / mask.sum()


def batch_of(rows):
    x, y = RANDOM.uniform(1, 2, (rows, 2)), RANDOM.normal(size=rows)
    return {"x": x.astype(np.float32), "y": y.astype(np.float32), "scale": 2.0}


@pytest.mark.parametrize(("sizes", "count"), [([9, 4], 2), (3, 3), (None, 5)])
def test_ragged_batches(sizes, count):
    step, traces = counted(ag.value_and_grad(loss), pad=ag.Pad({"batch": 0}, sizes))
    for rows in range(1, 10):
        batch = batch_of(rows)
        x, y = batch["x"], batch["y"]
        errors = np.log(x @ np.asarray(W)) - y
        value, gradient = step(W, batch)
        assert_allclose(value, 2 * np.mean(errors**2), rtol=1e-5)
        assert_allclose(gradient, 4 * (errors / (x @ np.asarray(W))) @ x / rows, rtol=1e-4)
    assert len(traces) == count


def test_two_axes_and_results_cut_back():
    pads = [
        ag.Pad({"x": 0, "labels": 0}, [4], mask="rows", results=0),
        ag.Pad({"x": -1}, 8, mask="steps", results=(1, None, None)),
    ]

    def f(x, labels, rows, steps):
        return jax.nn.softmax(x, where=steps), x.sum(1, where=steps) + labels, rows.sum()

    step, traces = counted(f, pad=pads)
    for shape in [(1, 3), (4, 8), (3, 5)]:
        x, labels = RANDOM.normal(size=shape).astype(np.float32), np.arange(shape[0])
        weights, sums, count = step(jax.device_put(x), labels=labels)
        assert_allclose(weights, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)
        assert_allclose(sums, x.sum(1) + labels, atol=1e-5)
        assert count == shape[0] and isinstance(weights, jax.Array)
    assert len(traces) == 1


def test_new_length_compiles_nothing_at_all(caplog):
    step = ag.compile(lambda x, mask: x * 2, pad=ag.Pad({"x": 0}, [64], results=0))
    first, second = (jax.device_put(np.ones(n, np.float32)) for n in (37, 41))
    step(first)
    with jax.log_compiles():
        assert step(second).shape == (41,)
    assert "Compiling" not in caplog.text


def test_empty_keys_explain_and_outer_transforms():
    total = ag.compile(lambda x, mask: x.sum(where=mask), pad=ag.Pad({"x": 0}, [4]))
    assert total(np.ones(0)) == 0
    assert_array_equal(jax.grad(total)(jnp.ones(3)), np.ones(3))
    assert total.explain(jax.ShapeDtypeStruct((3,), "float32")).peak_bytes >= 16
    keys = jax.random.split(jax.random.key(0), 3)
    draw = ag.compile(lambda keys, mask: keys, pad=ag.Pad({"keys": 0}, results=0))
    assert (draw(keys) == keys).all()


def padded(*args, **options):
    return ag.compile(lambda x, y, mask: x.T, pad=ag.Pad(*args, **options))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: padded({"z": 0}), "names `z`, but the function has no such"),
        (lambda: padded({"x": 0}, mask="valid"), "Add `\\*, valid`"),
        (lambda: padded(["x"]), "Write them as in"),
        (lambda: padded({"x": 0}, [0, 4]), "positive whole numbers"),
        (lambda: ag.compile(loss, pad={"x": 0}), "Give an ag.Pad"),
        (lambda: padded({"x": 0}, [1])(W, W), "length 2, and the largest size is 1"),
        (lambda: padded({"x": 0, "y": 0})(W, W[:1]), "2 in `x` and 1 in `y`"),
        (lambda: padded({"x": 1})(W, W), "with no axis 1"),
        (lambda: padded({"x": 0})(W, W, W), "`mask` is passed"),
        (lambda: padded({"x": 0}, 4, results=0)(np.ones((2, 3)), W), "padded length 4"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ag.CompileError, match=message):
        mistake()
